import numpy as np
import pytest

from fox_agent.evaluation.bootstrap import mean_interval, metric_intervals
from fox_agent.evaluation.verdict import judge


def verdict(positions, market, **options):
    positions = np.atleast_2d(positions)
    fixed = positions.mean(axis=1, keepdims=True) * market
    return judge(positions * market, market, fixed, per_year=252, confidence=0.95, **options)


def results(found):
    return [comparison["result"] for comparison in found["against"].values()]


@pytest.fixture
def market():
    return np.random.default_rng(0).normal(0, 0.01, 500)


def test_foresight_is_an_edge_and_its_opposite_is_worse(market):
    assert verdict(np.sign(market), market)["edge"]
    assert results(verdict(-np.sign(market), market)) == ["worse"] * 3


def test_copying_a_baseline_is_not_distinguishable_from_it(market):
    assert results(verdict(np.ones(500), market))[0] == "not distinguishable"
    assert results(verdict(np.zeros(500), market))[1] == "not distinguishable"


@pytest.mark.parametrize(("drift", "position"), [(0.003, 2.0), (-0.003, -1.0)])
def test_a_fixed_position_that_beats_both_baselines_is_no_edge(market, drift, position):
    found = verdict(np.full(500, position), market + drift)
    assert results(found) == ["better", "better", "not distinguishable"]
    assert not found["edge"]


def test_one_lucky_seed_in_five_is_no_edge(market):
    positions = np.zeros((5, 500))
    positions[0] = np.sign(market)
    assert not verdict(positions, market)["edge"]


def test_foresight_is_no_edge_on_too_few_bars_or_on_bars_it_was_trained_on(market):
    assert not verdict(np.sign(market[:40]), market[:40])["edge"]
    assert not verdict(np.sign(market), market, in_sample="it was trained on these bars")["edge"]


def test_repeating_a_seed_does_not_narrow_the_interval(market):
    one, ten = (mean_interval(np.tile(market, (n, 1)), 0.95) for n in (1, 10))
    assert (ten.low, ten.high) == pytest.approx((one.low, one.high))


def test_a_handful_of_winning_bars_is_not_proof():
    gains = np.zeros((1, 1000))
    gains[0, ::200] = 0.01
    assert mean_interval(gains, 0.975).low < 0


def test_the_interval_has_the_textbook_width_on_independent_bars_however_many():
    for bars in (1000, 200_000):
        noise = np.random.default_rng(1).normal(size=(1, bars))
        interval = mean_interval(noise, 0.95)
        assert interval.high - interval.low == pytest.approx(2 * 1.96 / bars**0.5, rel=0.15)


def test_dependent_heavy_tailed_noise_is_rarely_called_significant(monkeypatch):
    monkeypatch.setattr("fox_agent.evaluation.bootstrap._REPLICATES", 200)
    generator = np.random.default_rng(2)
    wrong = 0
    for _ in range(200):
        # Treating these bars as independent would be wrong about half the time.
        noise = np.convolve(generator.standard_t(4, 400), np.ones(8), "valid")
        interval = mean_interval(noise[None], 0.95)
        wrong += not interval.low < 0 < interval.high
    assert wrong <= 20


def test_the_sharpe_interval_spans_about_two_standard_errors(market):
    low, high = metric_intervals(market[None], 250, 0.95)["sharpe"]
    assert high - low == pytest.approx(2 * 1.96 / 2**0.5, rel=0.2)


def test_a_ratio_that_some_resamples_lack_has_no_interval():
    logs = np.zeros((1, 500))
    logs[0, [50, 200, 400]] = 0.02, -0.01, 0.03
    assert list(metric_intervals(logs, 250, 0.95)) == ["return", "sharpe"]
