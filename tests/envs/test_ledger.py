"""Accounts worked by hand."""

import math

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from fox_envs import Ledger, load_bars, run_actions
from tests.envs.samples import bars_from, random_walk

SHORT, FLAT, LONG = 0, 1, 2
RUIN = math.log(1e-4)


def play(bars, actions, **settings):
    return run_actions(gym.make("fox_envs:FoxTrading-v0", bars=bars, **settings), actions)


def bracket(bars, directions, stop=0.05, take=0.10, size=1.0, fee=0.0):
    levels = {"sizes": [size], "stop_losses": [stop], "take_profits": [take]}
    env = gym.make("fox_envs:FoxBracketTrading-v0", bars=bars, fee=fee, **levels)
    return run_actions(env, [(direction, 0, 0, 0) for direction in directions])


def exactly(values):
    return pytest.approx(values, rel=0, abs=1e-9)


def test_a_ledger_worked_by_hand_matches():
    bars = bars_from((99, 98), (100, 110), (112, 120), (125, 100), (105, 90), (80, 85))
    costs = {"fee": 0.005, "spread": 0.003, "slippage": 0.002}  # 1% in all
    steps = play(
        bars, [LONG, LONG, SHORT, SHORT, FLAT], initial_capital=10_100, borrow_rate=0.36525, **costs
    )
    # Buy 100 units at 100 and pay 100. Hold. Sell them at 125 and pay 125, which leaves 12,375:
    # enough to sell short 12,375 / 1.01 and pay 1% of that. Borrowing costs 0.1% a day.
    short = 12_375 / 1.01
    units = short / 125
    interest = [0.001 * units * 125, 0.001 * units * 105]
    cash = 2 * short - sum(interest)
    equity = [11_000, 12_000, 2 * short - interest[0] - units * 100, cash - units * 90]
    equity.append(cash - units * 80 * 1.01)

    assert steps["equity"].tolist() == exactly(equity)
    assert steps["units"].tolist() == exactly([100, 100, -units, -units, 0])
    assert steps["filled"].tolist() == exactly([100, 0, -100 - units, 0, units])
    assert steps["fill_price"].tolist() == [100, 112, 125, 105, 80]
    paid = [100, 0, 125 + short / 100 + interest[0], interest[1], units * 0.8]
    assert steps["cost"].tolist() == exactly(paid)
    assert steps["turnover"].tolist()[:3] == exactly([1 / 1.01, 0, 1 + short / 12_500])
    assert steps["reward"].tolist() == exactly(np.diff(np.log([10_100, *equity])).tolist())
    closed = [0, 0, math.log(12_375 / 10_100), 0, math.log(equity[-1] / 12_375)]
    assert steps["closed_return"].tolist() == exactly(closed)
    assert steps["trades_closed"].tolist() == [0, 0, 1, 0, 1]
    assert steps.index.equals(bars.index[1:])


def test_an_order_is_filled_at_the_next_open_and_so_misses_the_gap():
    assert play(bars_from(100, 200), [LONG], fee=0)["equity"].tolist() == [10_000]
    assert play(bars_from(100, 100, 50), [LONG, FLAT], fee=0)["equity"].tolist() == [10_000, 5_000]


@pytest.mark.parametrize("reward", ["log_return", "shaped"])
def test_flipping_on_flat_prices_loses_exactly_its_log_return(reward):
    steps = play(bars_from(*[100] * 51), [LONG, SHORT] * 25, fee=1e-3, reward=reward, gamma=1)
    assert (steps["reward"] < 0).all()
    assert steps["equity"].iloc[-1] == exactly(10_000 / 1.001 * (0.999 / 1.001) ** 49)
    assert steps["reward"].sum() == exactly(math.log(steps["equity"].iloc[-1] / 10_000))


@pytest.mark.parametrize("reward", ["log_return", "shaped"])
def test_buy_and_hold_is_rewarded_though_no_trade_closes(reward):
    steps = play(bars_from(100, (100, 110), 120, 150), [LONG] * 3, fee=0, reward=reward, gamma=1)
    assert steps["trades_closed"].sum() == 0
    assert steps["reward"].sum() == exactly(math.log(1.5))


def test_the_shaped_reward_is_small_each_bar_and_large_when_a_trade_closes():
    steps = play(
        bars_from(100, (100, 110), 121, 121, 121), [LONG, LONG, FLAT, FLAT], fee=0, reward="shaped"
    )
    assert steps["reward"].tolist() == exactly([x * math.log(1.1) for x in (0.109, 0.118, 1.8, 0)])


def test_a_short_pays_to_borrow_on_every_bar_and_a_long_does_not():
    bars = bars_from(*[100] * 1001)
    steps = play(bars, [SHORT] * 1000, fee=0, borrow_rate=0.05)
    assert steps["cost"].tolist() == exactly([10_000 * 0.05 / 365.25] * 1000)
    assert (steps["reward"] < 0).all()
    assert play(bars, [LONG] * 1000, borrow_rate=0.05)["cost"].iloc[1:].sum() == 0


def test_leverage_pays_on_the_cash_borrowed_for_the_real_time_between_bars():
    bars = bars_from(100, 100, (100, 110)).set_axis(pd.bdate_range("2024-01-04", periods=3))
    steps = play(bars, [0, 0], positions=[3], fee=0, borrow_rate=0.36525)
    assert steps["cost"].tolist() == exactly([20, 2 * 20.02 + 20.06004])  # The weekend, and Monday
    assert steps["equity"].iloc[-1] == exactly(13_000 - 80.10004)


def test_a_change_of_size_trades_only_the_difference():
    steps = play(bars_from(100, 100, 100), [0, 1], positions=[1, 0.5], fee=0.01)
    sold = -steps["filled"].iloc[1] * 100
    assert steps["cost"].iloc[1] == exactly(0.01 * sold)
    assert steps["units"].iloc[1] * 100 == exactly(0.5 * steps["equity"].iloc[1])
    assert steps["trades_closed"].sum() == 0


@pytest.mark.parametrize("reward", ["log_return", "shaped"])
@pytest.mark.parametrize(
    "bar", [(100, 200), (250, 100), (100, 201, 100, 100)], ids=["close", "gap", "within the bar"]
)
def test_ruin_ends_the_episode_with_a_finite_negative_reward(bar, reward):
    env = gym.make("fox_envs:FoxTrading-v0", bars=bars_from(100, 100, bar, 1), fee=0, reward=reward)
    env.reset()
    env.step(SHORT)
    observation, paid, terminated, truncated, info = env.step(SHORT)
    assert (terminated, truncated, info["equity"], info["position"]) == (True, False, 0, 0)
    assert paid == exactly(RUIN)
    assert observation in env.observation_space
    with pytest.raises(gym.error.ResetNeeded):
        env.step(FLAT)


@pytest.mark.parametrize(
    ("direction", "bar", "exit_price"),
    [
        (LONG, (100, 101, 94, 100), 95),
        (LONG, (100, 111, 99, 100), 110),
        (LONG, (100, 120, 90, 115), 95),  # both levels touched: the stop
        (LONG, (80, 120, 80, 120), 80),  # a gap through the stop
        (LONG, (115, 115, 90, 90), 115),  # a gap through the target
        (SHORT, (100, 106, 99, 100), 105),
        (SHORT, (100, 101, 89, 100), 90),
        (SHORT, (100, 120, 80, 85), 105),
        (SHORT, (130, 130, 80, 80), 130),
        (SHORT, (100, 900, 100, 900), 105),  # the stop comes before ruin
    ],
)
def test_a_stop_or_target_fills_at_its_level_or_at_a_gapped_open(direction, bar, exit_price):
    last = bracket(bars_from(100, 100, bar), [direction] * 2).iloc[-1]
    assert (last["position"], last["trades_closed"]) == (0, 1)
    assert last["exit_price"] == exactly(exit_price)
    assert last["equity"] == exactly(10_000 + (direction - 1) * 100 * (exit_price - 100))


def test_levels_stay_at_the_entry_and_a_stopped_trade_can_be_entered_again():
    bars = bars_from(100, (100, 108), (108, 96), (96, 94), (90, 91))
    steps = bracket(bars, [LONG] * 4, size=0.5)
    assert steps["position"].tolist() == [0.5, 0.5, 0, 0.5]
    assert steps["equity"].tolist() == exactly(
        [10_400, 9_800, 9_750, 9_750 * (0.5 + 0.5 * 91 / 90)]
    )


def test_a_stop_on_the_bar_of_entry_pays_costs_both_ways_and_none_means_no_level():
    bars = bars_from(100, (100, 50))
    assert bracket(bars, [LONG], fee=0.01)["equity"].item() == exactly(10_000 / 1.01 * 0.95 * 0.99)
    assert bracket(bars, [LONG], stop=None)["equity"].item() == exactly(5_000)


@pytest.mark.parametrize("reward", ["log_return", "shaped"])
def test_under_random_orders_the_fills_explain_the_equity_and_rewards_sum_to_its_log(reward):
    settings = {
        "sizes": (0.5, 2),
        "borrow_rate": 0.1,
        "stop_losses": (0.005, 0.02),
        "reward": reward,
        "gamma": 1,
    }
    env = gym.make("fox_envs:FoxBracketTrading-v0", bars=random_walk(2000), **settings)
    env.action_space.seed(0)
    steps = run_actions(env, (env.action_space.sample() for _ in range(2000)))
    later = steps["units"] - steps["units"].shift(fill_value=0) - steps["filled"]
    spent = steps["filled"] * steps["fill_price"] + later * steps["exit_price"] + steps["cost"]
    equity = 10_000 - spent.cumsum() + steps["units"] * steps["price"]
    assert (steps["exit_price"] > 0).sum() > 100
    np.testing.assert_allclose(steps["equity"], equity, rtol=0, atol=1e-7)
    assert steps["reward"].sum() == exactly(math.log(steps["equity"].iloc[-1] / 10_000))


def test_an_order_and_a_stop_wait_for_a_bar_with_volume():
    bars = bars_from(100, 90, 100, (100, 101, 50, 100), 110).assign(volume=[5, 0, 5, 0, 5])
    assert play(bars, [LONG, LONG, FLAT, FLAT], fee=0)["filled"].tolist() == [0, 100, 0, -100]
    assert bracket(bars, [LONG] * 3)["position"].tolist() == [0, 1, 1]


def test_bars_whose_volume_is_not_reported_are_traded():
    bars = random_walk(300)
    for volume in (0.0, np.where(np.arange(300) < 150, 0.0, 5.0)):
        assert play(bars.assign(volume=volume), [LONG])["position"].item() == 1


def test_a_stop_fills_at_the_close_where_the_bars_have_no_real_range():
    bars = bars_from(*[(100, 101)] * 40, (100, 80))
    assert bracket(bars, [FLAT] * 39 + [LONG])["exit_price"].iloc[-1] == 80


def test_a_ruined_holding_is_liquidated_at_the_price_that_leaves_nothing():
    assert play(bars_from(100, 100, (100, 300)), [SHORT] * 2, fee=0)["exit_price"].iloc[-1] == 200


def test_a_backtest_in_one_call_equals_stepping_the_env():
    bars, rng = random_walk(500), np.random.default_rng(0)
    bars["volume"] *= rng.random(500) < 0.8
    actions = rng.integers(3, size=499)
    steps = bracket(bars, actions, stop=0.01, take=0.02, fee=1e-3)
    orders = np.column_stack([actions - 1, np.full(499, 0.01), np.full(499, 0.02)])
    record = Ledger(bars).settle(Ledger.account(10_000), orders, cost_rate=1e-3)
    assert len(record) == 13
    for key, values in record.items():
        assert values.tolist() == steps[key].tolist(), key
    with pytest.raises(ValueError, match="499 orders from bar 2 do not fit"):
        Ledger(bars).settle(Ledger.account(1), orders, first=2)


@pytest.mark.parametrize("size", [0.5, 3, 60])
def test_marking_held_bars_quickly_changes_no_figure(size):
    bars = load_bars(random_walk(600))
    orders = size * np.random.default_rng(0).integers(-1, 2, 60).repeat(10)[1:]
    keys = ["equity", "position", "units", "price", "fill_price", "filled", "exit_price", "cost"]
    quick, plain = Ledger.account(100), Ledger.account(100)
    marked = Ledger(bars).settle(quick, orders, cost_rate=1e-3, keys=keys)
    traded = Ledger(bars).settle(plain, orders, cost_rate=1e-3)
    for key in keys:
        np.testing.assert_array_equal(marked[key], traded[key])
    assert (marked["equity"][-1] == 0) == (size == 60)
    assert size == 60 or Ledger.read(quick) == Ledger.read(plain)
