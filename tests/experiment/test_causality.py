"""Across bar lengths, zones and calendars, nothing is known before it happens."""

import numpy as np
import pandas as pd
import pytest

from fox_agent.evaluation.accounts import accounts_of
from fox_agent.evaluation.fills import DETAILS, fills_of
from fox_agent.evaluation.market import COSTS, Market
from fox_agent.experiment import backtest, train
from fox_agent.experiment.config.resolution import resolve
from fox_agent.experiment.data.strategy import prepare
from fox_envs import PortfolioEnv, Timeline, load_assets, load_bars, with_standing
from fox_envs._internal import check_close_stamps, cross_sectional_names
from tests.envs.markets import Listing, cut, paths, random_listings
from tests.envs.samples import random_walk
from tests.experiment.conftest import OLD_BARS, STALE_BARS

pytestmark = OLD_BARS

KEYS = ("equity", "position", "units", "price", "fill_price", "filled", "exit_price", "exit_reason")
# Their correlation is too weak to refuse them for.
MIXES = [
    [Listing("1h"), Listing("4h", stamped_at_close=True)],
    [Listing("1h", stamped_at_close=True), Listing("4h")],
    [Listing("30min"), Listing("2h", "America/New_York", "weekdays", stamped_at_close=True)],
]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chaotic(table):
    """Weights that change entirely with any price so far."""
    seen = table[["open", "high", "low", "close"]].sum(axis=1).cumsum().to_numpy()
    names = table["close"].columns
    return pd.DataFrame(
        np.sin(np.outer(1e3 * seen, range(1, 1 + len(names)))) / 3, table.index, names
    )


def true_time(fills, bars, truth):
    """When each fill's price traded."""
    at_open = np.isclose(fills["price"], bars["open"][fills["time"]], rtol=1e-12, atol=0)
    times = truth.loc[fills["time"]]
    return times["open"].where(at_open, times["close"]).to_numpy()


def by_function(assets):
    config = resolve({"demo": True, "portfolio": True, "test_fraction": 0.6, "folds": 1})
    strategy = prepare(assets, chaotic, config)
    costs = dict.fromkeys(COSTS, 1e-4)
    market = Market(assets, costs, 1e4, {}, terms={"cash_rate": 0.1}, portfolio=len(assets))
    orders = {n: strategy.orders[n][market.filled_rows(n, strategy.period)] for n in assets}
    records = accounts_of(market, strategy.period).backtest(orders, (*KEYS, *DETAILS))
    return {name: fills_of(record) for name, record in records.items()}


def by_env(assets):
    """Each observation, by the time of the bars that it is for."""
    env = PortfolioEnv(assets, max_gross=0.9)
    (observation, _), seen, done = env.reset(seed=0), {}, False
    while not done:
        action = np.sin(observation.sum() * np.arange(1e3, 1e3 + len(assets))).round() + 1
        following, _, _, done, info = env.step(action.astype(int))
        seen[info["time"]], observation = observation, following
    return pd.DataFrame(seen.values(), pd.DatetimeIndex(list(seen)))


@pytest.mark.parametrize("seed", range(12))
def test_changing_the_path_after_a_moment_changes_nothing_before_it(seed):
    random = np.random.default_rng(seed)
    listings = MIXES[seed] if seed < len(MIXES) else random_listings(random, 3)
    correlation = 0.3 if seed == 0 or seed == 2 else 0.8
    returns, other = (paths(random, len(listings), 100, correlation) for _ in range(2))
    moment = returns.index[random.integers(len(returns) // 2, len(returns) - 1_000)]
    changed = pd.concat([returns[:moment], other[other.index > moment]])
    truths = {str(n): cut(returns[n], each)[1] for n, each in enumerate(listings)}
    worlds = [
        load_assets({str(n): cut(path[n], each)[0] for n, each in enumerate(listings)})
        for path in (returns, changed)
    ]

    fills, views = [by_function(each) for each in worlds], [by_env(each) for each in worlds]
    standings = [with_standing(each) for each in worlds]
    for (name, truth), listing in zip(truths.items(), listings, strict=True):
        ours, theirs = (each[name][["time", "side", "units", "price", "cost"]] for each in fills)
        before = true_time(ours, worlds[0][name], truth) <= moment
        assert 0 < before.sum() < len(ours)
        pd.testing.assert_frame_equal(ours[before], theirs[: before.sum()], check_exact=True)
        assert not ours.equals(theirs)

        filled = truth["close" if listing.stamped_at_close else "open"]
        decided = views[0].index.isin(truth.index[filled <= moment])
        np.testing.assert_array_equal(views[0][decided], views[1][decided])
        known = (filled.shift(-1) <= moment).to_numpy()
        pd.testing.assert_frame_equal(
            *(each[name][cross_sectional_names()][known] for each in standings)
        )


def backtested(assets, positions, **settings):
    return backtest(assets, positions, progress=False, **{"portfolio": True} | settings)


def test_an_agent_finds_no_edge_in_one_random_walk_at_two_bar_lengths():
    hourly = cut(paths(np.random.default_rng(0), 1, days=200)[0], Listing("1h"))[0]
    assets = {"fast": hourly, "slow": load_bars(hourly, resample="4h")}
    run = train(assets, portfolio=True, fee=1e-4, steps=8_000, progress=False, jobs=1)
    assert not run.metrics["verdict"]["edge"]
    assert run.metrics["agent"]["return"] < 0.1
    assert run.metrics["test"]["bars_per_year"] == pytest.approx(6 * 365.25, rel=0.01)


def following(leader, follower):
    def rule(bars):
        side = np.sign(bars["close"][leader] - bars["open"][leader]).ffill().fillna(0)
        return pd.DataFrame({leader: 0.0, follower: side})

    return rule


@pytest.mark.parametrize("listing", [Listing("1D", "America/New_York"), Listing("4h")])
@pytest.mark.parametrize("names", ["ab", "ba"])
def test_following_a_bar_that_is_still_open_earns_nothing(listing, names):
    returns = paths(np.random.default_rng(1), 2, days=700)
    assets = {
        "a": cut(returns[0], Listing("1D", "Europe/London"))[0],
        "b": cut(returns[1], listing)[0],
    }
    metrics = backtested(assets, following(*names), fee=1e-5, folds=1, test_fraction=0.7).metrics
    assert not metrics["verdict"]["edge"]
    assert metrics["agent"]["sharpe"] < 2.5  # three standard errors
    assert "stamped_at_close" not in metrics["flags"]


def test_what_has_closed_is_used_at_the_next_open():
    returns = paths(np.random.default_rng(2), 2, days=20)
    assets = {"fast": cut(returns[0], Listing("1h"))[0], "slow": cut(returns[1], Listing("4h"))[0]}
    side = np.sign(assets["slow"]["close"] - assets["slow"]["open"])
    given = {"fast": side.reindex(assets["fast"].index, method="ffill"), "slow": 0 * side}
    for positions in (following("slow", "fast"), given):
        run = backtested(assets, positions)
        fills = run.trades.set_index("time")
        assert len(fills) > 10
        decided = side.shift(freq="4h")[fills.index]
        assert fills["side"].tolist() == decided.map({1: "buy", -1: "sell"}).tolist()
        assert fills["price"].tolist() == assets["fast"]["open"][fills.index].tolist()
        again = backtest(config=run.path / "config.yaml", progress=False)
        np.testing.assert_array_equal(again.trades["time"], run.trades["time"])


@pytest.mark.parametrize("portfolio", [True, False])
@pytest.mark.parametrize("shift", ["1h", "-1h", "21h"])
def test_a_stamp_that_is_hours_off_changes_no_yearly_figure(shift, portfolio):
    first = random_walk(500, freq="B")
    second = first * np.exp(np.random.default_rng(0).normal(0, 0.002, (500, 1)).cumsum(axis=0))

    def figures(other):
        size = 0.5 if portfolio else 1.0
        held = {"a": pd.Series(size, first.index), "b": pd.Series(size, other.index)}
        metrics = backtested({"a": first, "b": other}, held, portfolio=portfolio).metrics
        return metrics["test"]["bars_per_year"], metrics["agent"]["volatility"]

    assert figures(second.shift(freq=shift)) == pytest.approx(figures(second), rel=0.01)


def test_no_bar_is_learned_from_that_closes_in_the_test():
    returns = paths(np.random.default_rng(3), 2, days=60)
    series = {"fast": cut(returns[0], Listing("1h"))[0], "slow": cut(returns[1], Listing("1D"))[0]}
    market = Market(series, {}, 1.0, {})
    for hour, days in ((10, 30), (23, 31)):
        closed = market.closed_by(series["fast"].index[30 * 24 + hour]).series
        assert [len(each) for each in closed.values()] == [30 * 24 + hour + 1, days]


@pytest.mark.parametrize("portfolio", [True, False])
@pytest.mark.parametrize("rule", ["W", "W-FRI", "ME", "4h"])
def test_bars_that_are_stamped_at_their_close_are_refused_until_named_so(rule, portfolio):
    hourly = cut(paths(np.random.default_rng(4), 1, days=200)[0], Listing("1h"))[0]
    joining = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}
    slow = hourly.resample(rule, label="right").agg(joining)
    assets = {
        "fast": hourly,
        "inverse": 1e4 / hourly.rename(columns={"high": "low", "low": "high"}),
    }
    with pytest.raises(ValueError, match=r"times of slow seem to be its bars' closes.*close_time"):
        train(assets | {"slow": slow}, portfolio=portfolio, progress=False)
    assert check_close_stamps(load_assets(assets | {"slow": slow.rename_axis("close_time")})) == []


def test_volume_bars_last_until_the_next():
    lasting = np.random.default_rng(5).geometric(0.45, 500)
    starts = pd.Timestamp("2021-01-01") + pd.to_timedelta(lasting.cumsum(), unit="h")
    closes = Timeline([starts]).close_times[0]
    assert (closes[20:-1] < starts.as_unit("us").asi8[21:]).mean() < 0.02


def test_ready_made_targets_that_saw_an_open_bar_show_no_edge():
    fast = cut(paths(np.random.default_rng(6), 1, days=60)[0], Listing("1h"))[0]
    slow = load_bars(fast, resample="4h")
    side = np.sign(slow["close"] - slow["open"]).reindex(fast.index, method="ffill")
    sized = side * np.random.default_rng(0).uniform(0.2, 1, len(fast))
    run = backtested({"fast": fast, "slow": slow}, {"fast": sized, "slow": 0 * sized}, fee=1e-5)
    assert run.metrics["verdict"]["unproven"] == "open_bars"


@STALE_BARS
def test_a_run_on_two_bar_lengths_predicts_and_takes_a_late_file_for_listed():
    fast = cut(paths(np.random.default_rng(7), 1, days=70)[0], Listing("1h"))[0]
    assets = {"fast": fast, "slow": load_bars(fast, resample="4h")}
    run = train(assets, portfolio=True, steps=600, lookback=16, progress=False, jobs=1)
    answers = run.predict(assets | {"fast": fast[:-30]})
    assert [answer["listed"] for answer in answers.values()] == [True, True]
