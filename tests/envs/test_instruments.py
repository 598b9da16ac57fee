"""Contracts, sessions, carry and limits, each against a ledger worked by hand."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, Features, Ledger, TradingEnv, load_bars, run_actions
from tests.envs.samples import random_walk

YEAR = pd.Timedelta(days=365.25)
ES = {"multiplier": 50, "commission": 2.25}
NEW_YORK = {"open": "09:30", "close": "16:00", "timezone": "America/New_York"}
KEYS = (
    *("equity", "position", "units", "price", "fill_price", "filled", "exit_price", "cost"),
    *("carry", "fill_cost", "exit_cost", "fill_reason", "exit_reason"),
)


def bars_of(*rows, volume=1000.0, index=None, **columns):
    """Rows are (open, high, low, close). The first only decides."""
    times = (
        pd.date_range("2020-01-01", periods=len(rows), freq=YEAR / 10) if index is None else index
    )
    table = pd.DataFrame(rows, times, ["open", "high", "low", "close"], float)
    return table.assign(volume=volume, **columns)


def level(*prices, **options):
    return bars_of(*[(price,) * 4 for price in prices], **options)


def backtest(bars, orders, capital=10_000, session=None, funding=None, **terms):
    ledger = Ledger(bars, session=session, funding=funding)
    return ledger.settle(Ledger.account(capital), np.array(orders), keys=KEYS, **terms)


def assert_exactly(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)


def test_contracts_gain_by_the_point_and_pay_by_the_contract():
    bars = bars_of(
        (100, 100, 100, 100), (101, 104, 100, 103), (102, 103, 99, 100), (98, 99, 96, 97)
    )
    record = backtest(bars, [2, -1, 0], contract=ES)
    first = 10_000 + 2 * 50 * 2 - 4.5
    second = first - 2 * 50 * 1 + 50 * 2 - 6.75
    assert_exactly(record["equity"], [first, second, second + 50 * 2 - 2.25])
    assert record["position"].tolist() == [2, -1, 0]


def test_a_fill_between_ticks_goes_against_the_trader():
    record = backtest(level(100, 100.1, 100.6, 100.5), [1, 0, -1], contract=ES | {"tick": 0.25})
    assert record["fill_price"].tolist() == [100.25, 100.5, 100.5]
    assert_exactly(record["equity"], [10_000 - 7.5 - 2.25, 10_000 + 12.5 - 4.5, 10_012.5 - 6.75])


def test_prices_cross_zero_and_a_fee_is_on_their_size():
    bars = bars_of((3, 3, 3, 3), (2, 2, -1, 0), (0, 0, -5, -4), (-3, 1, -3, 1))
    record = backtest(bars, [-2, -2, 1], cost_rate=0.01, contract={"multiplier": 100})
    assert_exactly(record["equity"], [10_396, 11_196, 11_196 - 200 - 9 + 400])
    with pytest.raises(ValueError, match="only be traded as a contract"):
        backtest(bars, [1])


def test_a_stop_under_a_negative_entry_lies_further_below_zero():
    bars = bars_of((-10,) * 4, (-10, -9, -12, -10))
    record = backtest(bars, [[1, 0.1, 0]], contract={"multiplier": 10})
    assert_exactly([record["exit_price"][0], record["equity"][0]], [-11, 9_990])


def test_margin_cuts_an_order_and_liquidates_where_equity_meets_it():
    bars = bars_of((100,) * 4, (100, 101, 95, 96), (96, 97, 70, 90), (90, 91, 89, 91))
    record = backtest(bars, [5, 5, 5], contract=ES | {"margin": 4_000})
    # Two contracts need 8,000. Equity falls to that at 100 - 1,995.5 / 100.
    assert record["position"].tolist() == [2, 0, 1]
    assert_exactly(record["exit_price"][1], 80.045)
    assert_exactly(record["equity"], [9_595.5, 8_000 - 4.5, 7_995.5 - 2.25 + 50])
    assert Ledger.REASONS[int(record["exit_reason"][1])] == "liquidation"


def test_a_gap_through_the_margin_is_liquidated_at_the_open():
    record = backtest(level(100, 100, 70), [2, 2], contract=ES | {"margin": 4_000})
    assert_exactly(record["equity"], [9_995.5, 9_995.5 - 3_000 - 4.5])
    assert Ledger.REASONS[int(record["fill_reason"][1])] == "liquidation"


@pytest.mark.parametrize("day", ["2024-03-08", "2024-07-01"])
def test_orders_wait_for_the_session_and_it_ends_flat(day):
    """The first day's next session comes after the clocks change."""
    clock = [f"{day} {time}" for time in ("08:30", "09:00", "09:30", "15:30", "16:00")]
    clock.append(f"{pd.Timestamp(day) + pd.Timedelta(days=3):%F} 09:30")
    index = pd.DatetimeIndex(clock, tz="America/New_York").tz_convert("UTC")
    rows = [(price, price + 2, price, price + 2) for price in (80, 90, 100, 110, 130, 200)]
    bars = bars_of(*rows, index=index)
    held = backtest(bars, [1] * 5, session=NEW_YORK)
    assert_exactly(held["equity"], [10_000, 10_200, 11_200, 13_200, 20_200])
    flat = backtest(bars, [1] * 5, session=NEW_YORK | {"flat": True})
    assert_exactly(flat["equity"], [10_000, 10_200, 11_200, 11_200, 11_312])
    assert flat["position"].tolist() == [0, 1, 0, 0, 1]


def test_a_session_may_run_through_midnight():
    index = pd.date_range("2024-01-01 16:00", periods=27, freq="h")
    ledger = Ledger(level(*[1] * 27, index=index), session={"open": "18:00", "close": "17:00"})
    assert index[~ledger.traded].hour.tolist() == [17, 17]


def test_funding_is_paid_by_what_is_carried_into_its_bar():
    bars = level(100, 100, 110, 110, 110, rate=[0.05, 0.05, 0.01, np.nan, -0.02])
    record = backtest(bars, [1, 1, -1, -1], funding="rate")
    assert_exactly(record["carry"], [0, -110, 0, -0.02 * 10_890])
    assert_exactly(record["equity"], [10_000, 10_890, 10_890, 0.98 * 10_890])


def test_cash_earns_interest_but_a_shorts_proceeds_do_not():
    record = backtest(level(*[100] * 5), [0, 0.25, -1, 2], cash_rate=0.1, borrow_rate=0.2)
    growth = np.cumprod([1.01, 1.0075, 1 + 0.01 - 0.02, 1 - 0.02])
    assert_exactly(record["equity"], 10_000 * growth)
    contracts = backtest(
        level(100, 100), [30], cash_rate=0.1, borrow_rate=0.2, contract={"multiplier": 50}
    )
    assert_exactly(contracts["equity"], [10_100])


def test_the_cap_takes_a_drifted_short_back_to_its_target():
    record = backtest(level(100, 100, 120, 150, 150), [-1, -1, -1, -9], max_leverage=2)
    assert_exactly(record["equity"], [10_000, 8_000, 5_000, 5_000])
    assert_exactly(record["units"], [-100, -100, -5_000 / 150, -10_000 / 150])
    assert [Ledger.REASONS[int(each)] for each in record["fill_reason"][2:]] == ["limit"] * 2
    contracts = backtest(level(100, 100), [9], max_leverage=2, contract=ES)
    assert contracts["position"].tolist() == [3]  # Four would be too many after the commission.


def test_impact_goes_by_the_root_of_the_orders_share_of_the_volume():
    record = backtest(level(100, 100, volume=[1, 2_500]), [1], cost_rate=0.001, impact=0.1)
    assert_exactly(record["equity"], [10_000 / (1 + 0.001 + 0.1 * 0.2)])
    contracts = backtest(level(100, 100, volume=100), [4], impact=0.01, contract=ES)
    assert_exactly(contracts["cost"], [4 * 2.25 + 0.002 * 20_000])


def random_terms(random):
    contract = {
        "multiplier": 20,
        "tick": 0.05,
        "commission": 1.5,
        "margin": random.choice([0, 900]),
    }
    choices = {
        "contract": contract,
        "max_leverage": 1.5,
        "impact": 0.02,
        "cash_rate": 0.3,
        "borrow_rate": 0.4,
        "cost_rate": 1e-3,
        "funding": "rate",
        "session": {"open": "03:00", "close": "20:00", "flat": bool(random.integers(2))},
    }
    return {name: value for name, value in choices.items() if random.random() < 0.6}


def rough_bars(random, count=200):
    bars = random_walk(count, seed=int(random.integers(1_000)))
    bars.index = pd.date_range("2021-01-01", periods=count, freq="h")
    bars["volume"] = random.choice([0, 500.0, 5_000.0], count, p=[0.1, 0.45, 0.45])
    return bars.assign(rate=random.choice([0, 0.002, -0.001], count))


@pytest.mark.parametrize("seed", range(40))
def test_fills_costs_and_carry_add_up_to_the_equity(seed):
    random = np.random.default_rng(seed)
    bars, terms = rough_bars(random), random_terms(random)
    if "contract" in terms:
        bars[["open", "high", "low", "close"]] -= bars["close"].median()
    targets = np.repeat(random.choice([-12, -2, 0, 1, 10], 50), 4)[:199] * (
        4 if seed % 5 == 0 else 1
    )
    levels = random.choice([0, 0.02], (199, 2)) * (seed % 2)
    r = backtest(bars, np.c_[targets, levels], **terms)
    sold = np.where(r["exit_reason"] > 0, np.r_[0, r["units"][:-1]] + r["filled"], 0)
    flows = sold * r["exit_price"] - r["filled"] * r["fill_price"] - r["cost"] + r["carry"]
    assert r["filled"].any()
    assert_exactly(np.cumsum(r["filled"] - sold), r["units"])
    worth = 10_000 + flows.cumsum() + r["units"] * r["price"]
    np.testing.assert_allclose(worth, r["equity"], rtol=1e-9, atol=1e-6)
    assert not r["filled"][bars["volume"].to_numpy()[1:] == 0].any()


@pytest.mark.parametrize("seed", range(8))
def test_the_env_equals_the_ledger_and_its_counterfactuals_its_rewards(seed):
    random = np.random.default_rng(seed)
    bars, terms = rough_bars(random), random_terms(random)
    settings = terms | {"fee": terms.get("cost_rate", 0.0)}
    settings.pop("cost_rate", None)
    actions = np.repeat(random.integers(3, size=50), 4)[:199]
    steps = run_actions(TradingEnv(bars, **settings), actions)
    assert_exactly(steps["equity"], backtest(bars, actions - 1, **terms)["equity"])

    exact = {name: terms[name] for name in ("funding", "session") if name in terms}
    env = TradingEnv(bars, fee=0, contract={"multiplier": 0.5}, **exact)
    gained = run_actions(env, [2] * 199)["equity"].iloc[-1] / 10_000 - 1
    assert np.expm1(env.counterfactuals()["rewards"][:, 2]).sum() == pytest.approx(gained, abs=1e-9)


def test_contracts_are_seen_alike_at_any_level_of_price():
    bars = random_walk(400)
    lowered = bars.assign(
        **{name: bars[name] - bars["close"].median() for name in bars.columns[:4]}
    )
    assert (lowered["close"] < 0).any()
    features = Features.fit(lowered, extended=True, points=200)
    np.testing.assert_allclose(features.transform(lowered), features.transform(bars), atol=1e-4)
    observation, _ = gym.make("fox_envs:FoxTrading-v0", bars=lowered, contract=ES).reset(
        options={"start": 99}
    )
    np.testing.assert_allclose(
        observation[:-1], Features(points=200).transform(bars)[99], atol=1e-4
    )


def test_the_loader_takes_prices_below_zero_only_when_told():
    bars = level(3, 2, -1, -2)
    with pytest.raises(BarsError, match="negative_prices=True"):
        load_bars(bars)
    assert load_bars(bars, negative_prices=True)["close"].tolist() == [3, 2, -1, -2]
    with pytest.warns(BarsWarning, match="leaps to exactly 0"):
        load_bars(level(50, 51, 50, 51, 0, 50, 51, 50), negative_prices=True)


def test_an_env_state_of_version_1_goes_on():
    first, second = (TradingEnv(random_walk(50)) for _ in range(2))
    run_actions(first, [2, 0, 0], seed=0)
    state = first.state_dict() | {"version": 1}
    state["simulation"]["accounts"] = [row[:16] for row in state["simulation"]["accounts"]]
    second.load_state_dict(state)
    assert second.step(2)[4] == first.step(2)[4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"contract": {"size": 5}}, "takes multiplier, tick"),
        ({"contract": {"multiplier": 0}}, "multiplier must be above 0"),
        ({"contract": ES, "positions": (0, 0.5)}, "whole number of contracts"),
        ({"session": NEW_YORK}, "times have no zone"),
        ({"session": {"open": "09:30", "close": "16:00"}}, "no bar starts between"),
        ({"session": {"open": 930, "close": "16:00"}}, "time of day"),
        ({"funding": "rate"}, "no such column"),
        ({"funding": "percent"}, "such as 0.0001 for 0.01%"),
        ({"max_leverage": 0.5}, "a position on offer is 1"),
        ({"impact": 0.1}, "impact needs bars with a volume"),
    ],
)
def test_unsound_terms_are_refused(settings, message):
    bars = level(*[100] * 9, index=pd.date_range("2020-01-01", periods=9), volume=0.0, percent=0.5)
    with pytest.raises(ValueError, match=message):
        TradingEnv(bars, **settings)
