import numpy as np
import pytest
from scipy import stats

from fox_agent.evaluation import aggregates
from fox_agent.evaluation.aggregates import compare_pairs, improvement, iqm, iqm_interval

SHAPES = {
    "normal": lambda random, size: random.normal(size=size),
    "skewed": lambda random, size: random.lognormal(size=size),
    "two modes": lambda random, size: random.normal(random.random(size) > 0.3, 0.05),
}


def verdict(first, second):
    return compare_pairs({"other": np.atleast_2d(second), "agent": np.atleast_2d(first)}, 0.95)[0]


def test_the_iqm_is_the_mean_of_the_middle_half_of_all_runs():
    assert iqm(np.array([[-1e9, 1, 2, 3], [0, 4, 5, 1e9]])) == 2.5


def test_improvement_counts_wins_within_each_env_and_ties_as_half():
    first, second = np.array([[1, 2], [100, 100]]), np.array([[2, 3], [0, 0]])
    assert improvement(first, second) == (0.125 + 1) / 2


@pytest.mark.parametrize("seeds", [3, 5, 8])
def test_the_p_value_is_that_of_the_exact_mann_whitney_test(seeds):
    first, second = np.random.default_rng(seeds).normal([[1.5], [0]], size=(2, seeds))
    exact = stats.mannwhitneyu(first, second, method="exact").pvalue
    assert verdict(first, second)["p_value"] == pytest.approx(exact, rel=0.1, abs=0.002)


@pytest.mark.parametrize("shape", SHAPES)
def test_equal_agents_are_seldom_told_apart_and_the_interval_covers(shape, monkeypatch):
    monkeypatch.setattr(aggregates, "_PERMUTATIONS", 1_000)
    monkeypatch.setattr(aggregates, "_RESAMPLES", 500)
    random, draw = np.random.default_rng(0), SHAPES[shape]
    for seeds in (3, 5):
        claims = [verdict(*draw(random, (2, seeds)))["verdict"] for _ in range(300)]
        assert claims.count("not distinguishable") >= 0.94 * len(claims)
        assert np.isnan(iqm_interval(draw(random, (1, seeds)), 0.95)).all()
    low, high = iqm_interval(draw(random, (1_000, 1, 10)), 0.95)
    truth = iqm(draw(random, (1, 1_000_000)))
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9


def test_a_clear_difference_needs_four_seeds_or_a_second_env():
    high, low = np.arange(10, 14), np.arange(4)
    assert (verdict(high, low)["verdict"], verdict(low, high)["verdict"]) == ("better", "worse")
    three = verdict(high[:3], low[:3])
    assert (three["verdict"], three["seeds_needed"]) == ("not distinguishable", 15)
    assert verdict([high[:3]] * 2, [low[:3]] * 2)["verdict"] == "better"


def test_more_pairs_need_more_evidence():
    scores = {name: 10 * n + np.arange(4)[None] for n, name in enumerate("abc")}
    pairs = compare_pairs(scores, 0.95)
    assert {pair["verdict"] for pair in pairs} == {"not distinguishable"}
    assert [pair["p_value"] for pair in pairs] == pytest.approx([3 * 2 / 70] * 3, rel=0.1)


def test_no_verdict_contradicts_the_iqm():
    wins_often = np.r_[np.full(69, 1.0), np.full(31, -100.0)]
    pair = verdict(wins_often, np.zeros(100))
    assert pair["p_value"] < 0.001
    assert pair["verdict"] == "not distinguishable"


def test_the_seeds_that_are_asked_for_settle_an_effect_of_that_size():
    random = np.random.default_rng(0)
    seeds = aggregates._seeds_needed(stats.norm.cdf(2**-0.5), 1, 15, 0.05)
    first, second = random.normal([[[1]], [[0]]], size=(2, 500, seeds))
    assert 0.8 <= np.mean(stats.mannwhitneyu(first, second, axis=1).pvalue < 0.05) <= 0.97


def test_identical_scores_claim_nothing():
    pair = verdict(np.full(10, 500.0), np.full(10, 500.0))
    assert (pair["verdict"], pair["seeds_needed"], pair["p_value"]) == (
        "not distinguishable",
        None,
        1,
    )
    assert np.isnan(pair["low"])
