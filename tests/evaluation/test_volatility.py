"""Volatility targeting, under a policy that is known."""

import numpy as np
import pytest

from benchmarks.shared import pair_series, regime_series
from fox_agent.evaluation.accounts import accounts_of
from fox_agent.evaluation.decisions import Segment, decide_all
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import bars_per_year, log_returns
from fox_agent.evaluation.splits import Period
from fox_envs import Features
from tests.evaluation.prices import make_bars

COSTS = {"fee": 5e-4, "spread": 0.0, "slippage": 0.0, "borrow_rate": 0.0}
FEATURES, FIRST = Features(), 300


def long(observations):
    return np.full(len(observations), 2)


def follows_the_trend(observations):
    return 2 * (observations[:, 5] > 0)


def backtested(series, policy=long, target=0.1, capital=1e4, **terms):
    """The orders as (bars, assets), and the account's volatility a year."""
    assets = len(series) * (len(series) > 1)
    choices = {"positions": (-1.0, 0.0, 1.0)}
    market = Market(series, COSTS, capital, choices, "log_return", terms, assets, target)
    period = Period(*next(iter(series.values())).index[[FIRST, -1]])
    orders = decide_all(market, [Segment(period, FEATURES, policy)]).orders
    accounts = accounts_of(market, period)
    account = accounts.total(accounts.backtest(orders))
    volatility = log_returns(account).std() * bars_per_year(account.index) ** 0.5
    return np.column_stack([*orders.values()]), volatility


def like_stocks(count, correlation):
    market, assets = make_bars(900, seed=99), {}
    for seed in range(count):
        logs = correlation**0.5 * np.log(market) + (1 - correlation) ** 0.5 * np.log(
            make_bars(900, seed)
        )
        assets[f"stock_{seed}"] = np.exp(logs)
    return assets


def test_calm_and_wild_regimes_get_the_same_risk_with_few_trades():
    series = regime_series.make("noise", 0, 3_000)
    orders, volatility = backtested({"x": series.bars}, target=0.5)
    assert volatility == pytest.approx(0.5, rel=0.1)
    is_wild = series.is_wild[FIRST - 1 : -1]
    assert np.median(orders[~is_wild]) > 2.5 * np.median(orders[is_wild])
    assert (np.diff(orders[:, 0]) != 0).mean() < 0.1


@pytest.mark.parametrize(("correlation", "leverage"), [(0.9, 0.55), (0.0, 2.34)])
def test_twenty_like_stocks_are_one_bet_and_twenty_unlike_ones_are_twenty(correlation, leverage):
    orders, volatility = backtested(like_stocks(20, correlation))
    assert volatility == pytest.approx(0.1, rel=0.1)
    assert orders.sum(1).mean() == pytest.approx(leverage, rel=0.1)


def test_no_later_bar_is_used():
    assets = pair_series.make(0, 700, others=2)
    whole = backtested(assets, follows_the_trend)[0]
    cut = backtested({name: bars[:500] for name, bars in assets.items()}, follows_the_trend)[0]
    np.testing.assert_array_equal(cut, whole[:200])
    for bars in assets.values():
        bars.iloc[499:, :4] *= 3
    np.testing.assert_array_equal(backtested(assets, follows_the_trend)[0][:200], cut)


def test_limits_hold_and_a_net_limit_still_reaches_the_target():
    orders, volatility = backtested(like_stocks(6, 0.5), follows_the_trend, max_net=0.1)
    assert np.abs(orders.sum(1)).max() < 0.1 + 1e-9
    assert 0.07 < volatility < 0.11  # with all on one side, there is nothing to hedge with
    assert np.abs(backtested(like_stocks(6, 0.5), target=1, max_gross=2)[0]).sum(1).max() < 2 + 1e-9
    assert backtested({"x": make_bars(400)}, target=1, max_leverage=1.5)[0].max() == 1.5


def test_a_price_that_all_but_stops_is_not_levered_without_bound():
    bars = make_bars(700)
    bars.iloc[:, :4] = 100 * (bars.iloc[:, :4] / 100) ** 1e-4
    assert backtested({"x": bars})[0].max() == 10
    bars.iloc[:, :4] = 100.0
    assert not backtested({"x": bars})[0].any()


def test_contracts_are_whole():
    terms = {"contract": {"multiplier": 50}}
    orders, volatility = backtested({"x": make_bars(900)}, capital=1e5, **terms)
    assert not (orders % 1).any()
    assert volatility == pytest.approx(0.1, rel=0.2)
