"""What an order does, and what a result is compared with, through `backtest` and `predict`."""

import itertools

import numpy as np
import pandas as pd
import pytest

from fox_agent.experiment import backtest, train
from fox_envs import Ledger, TradingEnv, load_bars
from tests.envs.samples import random_walk
from tests.envs.test_instruments import (
    ES,
    assert_exactly,
    bars_of,
    level,
)
from tests.envs.test_instruments import backtest as ledger_record
from tests.envs.test_portfolio import shared
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import CLOSES_ONLY, OLD_BARS

pytestmark = OLD_BARS


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def backtested(bars, positions, **settings):
    return backtest(bars, positions, progress=False, **settings)


@pytest.mark.parametrize("portfolio", [False, True])
def test_a_target_given_again_rebalances_and_one_on_every_bar_holds(portfolio):
    bars = level(100, 100, 120, 120, 150, 150, 150, volume=[1, 1, 1, 1, 0, 1, 1])
    source = {"a": bars, "b": level(*[50] * 7)} if portfolio else bars
    every = pd.DataFrame({"a": 0.5, "b": 0.0}, bars.index).iloc[:, : 1 + portfolio]
    held, again = (
        backtested(source, each, portfolio=portfolio, fee=0) for each in (every, every[::3])
    )
    assert held.trades["time"].tolist() == [bars.index[1]]
    # The second order is decided on bar 3, and waits for a bar with volume.
    assert again.trades["time"].tolist() == [bars.index[1], bars.index[5]]
    assert again.trades["reason"].tolist() == ["signal"] * 2
    assert_exactly(again.trades["units"], [50, 50 - 6_250 / 150])
    rerun = backtest(config=again.path / "config.yaml", progress=False)
    pd.testing.assert_frame_equal(rerun.trades, again.trades)


def test_restating_a_target_that_has_not_drifted_makes_no_trade():
    bars = random_walk(60)
    assert len(backtested(bars, pd.Series(1.0, bars.index[::5])).trades) == 1


@pytest.mark.parametrize("tick", [0.01, 1 / 64])
@pytest.mark.parametrize("stored", [np.float32, lambda prices: prices.round(4)])
def test_storage_noise_moves_no_fill(tick, stored):
    exact = random_walk(200, price=90)
    exact.iloc[:, :4] = (exact.iloc[:, :4] / tick).round() / (1 / tick)
    noisy = pd.DataFrame(stored(exact.to_numpy()), exact.index, exact.columns, float)
    orders, contract = np.arange(199) % 3 - 1, {"multiplier": 10, "tick": tick}
    ours, theirs = (ledger_record(each, orders, contract=contract) for each in (noisy, exact))
    np.testing.assert_array_equal(ours["fill_price"], theirs["fill_price"])
    np.testing.assert_array_equal(ours["fill_price"], exact["open"][1:])


def test_a_low_that_is_stored_just_above_its_stop_still_touches_it():
    bars = bars_of((75.5,) * 4, (75.5, 76, float(np.float32(73.99)) + 5e-6, 75))
    assert ledger_record(bars, [[1, 0.02, 0]])["position"].tolist() == [0]


@pytest.mark.parametrize(
    ("second", "weight", "ruined"),
    [
        ((100, 110, 60, 100), -3, False),
        ((100, 140, 90, 100), 3, False),  # an inverse fund
        ((100, 110, 60, 100), 3, True),
        ((100, 101, 99, 100), -3, True),
    ],
)
def test_a_wick_ruins_only_a_book_that_is_not_hedged(second, weight, ruined):
    assets = {
        n: bars_of((100,) * 4, bar) for n, bar in {"a": (100, 110, 60, 100), "b": second}.items()
    }
    assert shared(assets, np.array([[3.0, weight]]))["equity"][-1, 0] == (0 if ruined else 10_000)


def test_a_position_on_all_its_margin_is_kept_down_to_the_maintenance_margin():
    bars = bars_of((100,) * 4, (100, 101, 99, 99), (98, 99, 95, 96), (96, 97, 70, 90))
    contract = {"multiplier": 50, "margin": 5_000}
    assert ledger_record(bars, [2, 2, 2], contract=contract)["position"][0] == 0
    record = ledger_record(bars, [2, 3, 2], contract=contract | {"maintenance": 4_000})
    assert record["position"].tolist() == [2, 2, 0]
    assert_exactly([record["exit_price"][2], record["equity"][2]], [80, 8_000])
    with pytest.raises(ValueError, match="at most its initial margin"):
        Ledger.check(contract=ES | {"maintenance": 4_000})


def test_a_delisted_asset_is_sold_at_its_last_close_and_frees_its_capital():
    assets = {"gone": level(10, 10, 12), "next": level(5, 5, 5, 5, 5, 6, 6)}
    weights = pd.DataFrame({"gone": [1.0] * 3 + [0] * 4, "next": [0.0] * 2 + [1] * 5})
    run = backtested(
        assets, weights.set_axis(assets["next"].index), portfolio=True, max_gross=1, fee=0
    )
    assert_exactly(run.equity["agent"].iloc[-1], 14_400)
    sale = run.trades.query("reason == 'delisting'").iloc[0]
    assert (sale["time"], sale["price"]) == (assets["gone"].index[-1], 12)


def test_nothing_is_sold_at_a_close_with_no_volume():
    times = pd.DatetimeIndex(
        [f"2024-01-0{day} {hour}:00" for day in (2, 3) for hour in (9, 10, 11)]
    )
    bars = level(100, 100, 100, 110, 110, 110, index=times, volume=[1, 1, 0, 1, 1, 1])
    session = {"open": "09:00", "close": "12:00", "flat": True}
    assert ledger_record(bars, [1] * 5, session=session)["position"].tolist() == [1, 1, 1, 1, 0]
    both = shared({"a": bars, "b": bars}, np.tile([1.0, 0], (5, 1)), session=session)
    assert both["position"][1:, 1].tolist() == [1, 1, 1, 1, 0]
    table = TradingEnv(bars, fee=0, session=session).counterfactuals()
    assert table["rewards"][:, 2].sum() == pytest.approx(np.log(1.1))


@CLOSES_ONLY
def test_a_market_neutral_book_holds_exact_zeros():
    closes = pd.DataFrame({str(seed): random_walk(300, seed)["close"] for seed in range(4)})
    weights = np.sign(closes.pct_change(10)).fillna(0) / 4
    run = backtested(closes, weights, portfolio=True, max_net=0)
    held = run.positions.xs("agent", axis=1, level=1)
    one_sided = (weights.abs().sum(axis=1) == weights.sum(axis=1).abs()).shift(fill_value=True)
    assert one_sided[20:].any()
    assert (held[one_sided.to_numpy()] == 0).all(axis=None)
    assert_exactly(held.sum(axis=1), 0)
    assert run.round_trips["profit"].sum() == pytest.approx(run.equity["agent"].iloc[-1] - 10_000)


def test_the_rounding_error_left_by_taking_out_a_mean_is_flat():
    bars = random_walk(12)
    run = backtested(bars, pd.Series([1, 1e-17, -1, -1e-300] * 3, bars.index))
    assert run.round_trips["side"].tolist() == ["long", "short"] * 3


@pytest.mark.parametrize("terms", [{}, {"portfolio": True}, {"contract": {"multiplier": 3}}])
def test_a_permanent_short_that_earns_funding_has_no_edge(terms):
    assets = {n: random_walk(600, n, freq="8h") for n in range(2)}
    for bars in assets.values():
        bars.iloc[:, :4] = 1_500 + (bars.iloc[:, :4] - 1_500) / 50
        bars["rate"] = 3e-4
    size = -0.5 if terms.get("portfolio") else -1.0
    held = dict.fromkeys(assets, pd.Series(size, assets[0].index))
    verdict = backtested(assets, held, funding="rate", **terms).metrics["verdict"]
    assert verdict["against"]["flat"]["result"] == "better"
    assert not verdict["edge"]


def test_the_break_even_fee_is_of_the_gain_over_cash():
    bars = random_walk(300)
    held = pd.Series(0.01 * (np.arange(300) % 2), bars.index)
    metrics = backtested(bars, held, cash_rate=0.5).metrics
    assert metrics["zero_costs"]["agent"]["return"] < metrics["flat"]["return"]
    assert metrics["break_even_fee"] is None


QUICK = {"steps": 2_000, "lookback": 16, "progress": False, "jobs": 1, "fee": 1e-3}


@pytest.mark.parametrize("limit", [{"max_net": 0.2}, {"max_gross": 0.3}])
def test_under_a_limit_predict_gives_the_tests_weights(limit):
    assets = {str(seed): make_bars(700, seed, momentum=0.3) for seed in range(4)}
    assets["gone"] = make_bars(600, 9, momentum=0.3)
    run = train(assets, portfolio=True, positions=[-1, -0.5, 0, 0.5, 1], **limit, **QUICK)
    held = run.positions.xs("agent", axis=1, level=1)[-13:]
    assert not np.isin(held.to_numpy() * 5, [-1, -0.5, 0, 0.5, 1]).all()
    for time, following in itertools.pairwise(held.index):
        answers = run.predict({n: bars[:time] for n, bars in assets.items()}, dict(held.loc[time]))
        found = [answer["target_position"] for answer in answers.values()]
        assert_exactly(found, held.loc[following])


def test_predict_sees_the_contracts_that_the_margin_left():
    bars = make_bars(400, momentum=0.3)
    run = train(bars, contract={"multiplier": 1, "margin": 4_000}, positions=[-3, 0, 3], **QUICK)
    assert set(run.positions["agent"].abs()) == {0, 2}
    assert run.predict(bars, position=2)["treated_as"] == 2


@pytest.mark.parametrize("hour", [5, 6, 7])
@pytest.mark.parametrize(("hedge", "ruined"), [(-4, False), (-0.01, True)])
def test_a_crash_ruins_only_what_a_longer_bar_does_not_hedge(hour, hedge, ruined):
    fast = level(*[100] * 40, index=pd.date_range("2024-01-01", periods=40, freq="h"))
    fast.iloc[hour, 2:4], fast.iloc[hour + 1 :, :4] = 70, 70
    assets = {"fast": fast, "slow": load_bars(fast, resample="4h")}
    targets = np.tile([4.0, hedge], (39, 1)) * (np.arange(1, 40) >= 4)[:, None]
    assert_exactly(shared(assets, targets)["equity"][-1, 0], 0 if ruined else 10_000)


@pytest.mark.parametrize("listed", [slice(400, None), slice(200)])
def test_a_permanent_short_has_no_edge_for_being_listed_only_a_while(listed):
    falling = random_walk(600, 1).mul(0.99 ** np.arange(600), axis=0)[listed]
    assets = {"a": random_walk(600), "b": falling}
    held = {"a": pd.Series(0.0, assets["a"].index), "b": pd.Series(-0.2, falling.index)}
    against = backtested(assets, held, portfolio=True).metrics["verdict"]["against"]
    gain, timing = (against[n]["annual_log_return_difference"] for n in ("flat", "fixed_exposure"))
    assert abs(timing) < 0.1 * gain


def test_the_shaped_reward_changes_no_weight_under_a_limit(tmp_path):
    assets = {name: make_bars(600, seed, momentum=0.4) for seed, name in enumerate("ab")}
    terms = {"portfolio": True, "max_gross": 0.6, "steps": 400, "progress": False}
    plain, shaped = (
        train(assets, reward=reward, out=tmp_path / reward, **terms).positions
        for reward in ("log_return", "shaped")
    )
    assert plain.to_numpy().any()
    pd.testing.assert_frame_equal(shaped, plain)
