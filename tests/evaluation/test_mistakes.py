"""Ordinary mistakes, each traded by a rule that takes all that the mistake offers."""

import numpy as np
import pandas as pd
import pytest

from fox_agent.evaluation import formatting
from fox_agent.evaluation.assessment import assess_orders
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.splits import Period
from tests.evaluation.prices import make_bars

COUNT = 2000
WALK, MOMENTUM = make_bars(COUNT, seed=1), make_bars(COUNT, seed=2, momentum=0.3)
COSTS = {"fee": 2e-4, "spread": 0.0, "slippage": 0.0, "borrow_rate": 0.0}
BRACKETS = {"sizes": (1.0,), "stop_losses": (0.002,), "take_profits": (0.1,)}
PRICES = ["open", "high", "low", "close"]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def few_replicates(monkeypatch):
    monkeypatch.setattr("fox_agent.evaluation.bootstrap._REPLICATES", 200)


def judged(bars, targets, fee=2e-4, confidence=0.95, **terms):
    """Each row of `targets` is decided at its bar's close."""
    orders = np.nan_to_num(np.asarray(targets, float))[:-1]
    choices = BRACKETS if orders.ndim == 2 else {"positions": (-1.0, 0.0, 1.0)}
    market = Market({"a": bars}, COSTS | {"fee": fee}, 1000.0, choices)
    period = Period(bars.index[1], bars.index[-1])
    return assess_orders(market, [period], {0: {"a": orders}}, confidence=confidence, **terms)


def verdict(*arguments, **terms):
    return judged(*arguments, **terms).metrics["verdict"]


def from_closes(close, wick=0.0):
    opening = close.shift().bfill()
    wicks = wick * np.random.default_rng(3).exponential(size=(2, len(close)))
    high, low = np.maximum(opening, close), np.minimum(opening, close)
    columns = {"open": opening, "high": high * (1 + wicks[0]), "low": low * (1 - wicks[1])}
    return pd.DataFrame(columns).assign(close=close, volume=100.0)


def bouncing(close, size=0.006):
    return close * (1 + size * np.random.default_rng(4).choice([-1, 1], len(close)))


def follow(bars):
    return np.sign(bars["close"].diff())


def tight_stops(sides):
    return np.c_[sides, np.full((len(sides), 2), [0.002, 0.1])]


@pytest.mark.parametrize("wick", [0.0, 1e-5])
def test_stops_gain_nothing_on_bars_made_from_closes(wick):
    found = judged(from_closes(WALK["close"], wick), tight_stops(np.resize([1, -1], COUNT)))
    assert not found.metrics["verdict"]["edge"]
    if wick:
        assert "may never have traded" in found.metrics["verdict"]["headline"]
    else:
        assert "never traded" in found.metrics["flags"]["no_range"]
        stops = found.trades.query("reason == 'stop or target'")
        assert stops["price"].tolist() == WALK["close"][stops["time"]].tolist()


def test_stops_gain_nothing_where_only_some_bars_lack_a_range():
    bars = from_closes(WALK["close"], 0.003)
    bare = np.arange(COUNT) % 6 == 0
    bars[bare] = from_closes(WALK["close"])[bare]
    found = verdict(bars, tight_stops(np.roll(bare, -1) * np.resize([1] * 6 + [-1] * 6, COUNT)))
    assert (found["edge"], found["unproven"]) == (False, "no_range")


@pytest.mark.parametrize("wick", [0.0, 0.003])
@pytest.mark.parametrize("span", [1, 3])
def test_bounce_between_copied_opens_is_no_edge_and_the_headline_says_why(wick, span):
    bars = from_closes(bouncing(WALK["close"]), wick)
    metrics = judged(bars, -np.sign(bars["close"].diff(span))).metrics
    assert metrics["agent"]["return"] > 5
    assert metrics["verdict"]["headline"] == (
        "No edge shown: each open is just the last close, and one bar's delay removes the gain"
    )
    assert not metrics["verdict"]["edge"]


def test_orders_wait_for_volume():
    idle = np.random.default_rng(5).random(COUNT) < 0.5
    bars = from_closes(bouncing(WALK["close"]).mask(idle).ffill().bfill()).assign(volume=1.0 - idle)
    found = judged(bars, -follow(bars))
    assert len(found.trades) > 300
    assert (bars["volume"][found.trades["time"]] > 0).all()
    assert not found.metrics["verdict"]["edge"]
    assert "Orders wait" in found.metrics["flags"]["no_volume"]


def heikin_ashi(bars):
    close = bars[PRICES].mean(axis=1)
    return bars.assign(close=close, open=close.shift().bfill().ewm(alpha=0.5).mean())


def gaps_in(bars):
    return bars[PRICES].mask(pd.Series(np.arange(COUNT) % 5 > 1, bars.index), axis=0)


def with_bad_ticks(bars):
    bars = bars.copy()
    bars.iloc[50::50, :4] *= 0.5
    return bars


@pytest.mark.parametrize(
    ("bars", "rule", "names"),
    [
        (WALK.rolling(3, min_periods=1).mean(), follow, {"smoothed"}),
        (from_closes(WALK["close"].ewm(span=5).mean(), 0.003), follow, {"smoothed"}),
        (heikin_ashi(WALK), lambda bars: np.sign(bars["close"] - bars["open"]), {"smoothed"}),
        (gaps_in(WALK).interpolate().assign(volume=1.0), follow, {"smoothed", "padded"}),
        (with_bad_ticks(WALK), None, {"jumps"}),
    ],
)
def test_prices_that_never_traded_give_no_edge(bars, rule, names):
    targets = rule(bars) if rule else np.arange(COUNT) % 50 == 49
    found = verdict(bars, targets)
    assert found["against"]["flat"]["result"] == "better"
    assert not found["edge"]
    assert found["unproven"] in names


def test_momentum_between_copied_opens_is_tradable_only_if_the_bars_have_ranges():
    closes = MOMENTUM["close"]
    assert verdict(from_closes(closes, 0.003), follow(MOMENTUM))["edge"]
    assert verdict(from_closes(closes), follow(MOMENTUM), fee=5e-4)["unproven"] == "copied_opens"


def test_a_reversal_is_an_edge_where_opens_are_prices_of_their_own():
    bars = make_bars(COUNT, momentum=-0.3)
    assert verdict(bars, -follow(bars))["edge"]


@pytest.mark.parametrize("size", [0.001, 0.1, 1, 3])
def test_a_real_edge_is_one_at_any_size_even_in_a_rising_market(size):
    bars = MOMENTUM.copy()
    bars[PRICES] = bars[PRICES].mul(np.exp(5e-4 * np.arange(COUNT)), axis=0)
    assert verdict(bars, size * follow(bars))["headline"] == "The agent shows an edge after costs"


def crashed(column):
    bars = WALK.copy()
    bars.iloc[700:, :4] *= 0.4
    if column == "low":
        bars.iloc[700, [0, 1]] /= 0.4
    return bars


@pytest.mark.parametrize(
    ("bars", "target"), [(crashed("open"), 3), (crashed("low"), 3), (1e4 / crashed("open"), -2)]
)
def test_a_wiped_out_account_is_worse_than_flat_and_its_fills_add_up(bars, target):
    found = judged(bars, target * (np.arange(COUNT) > 690))
    metrics, trades = found.metrics, found.trades
    assert metrics["verdict"]["statements"][1] == "Worse than staying flat"
    assert metrics["verdict"]["headline"] == "No edge: the account is wiped out"
    assert max(metrics["agent"]["intervals"]["return"]) < -0.999
    assert trades["reason"].tolist() == ["signal", "liquidation"]
    assert trades["time"].iloc[-1] == bars.index[700]
    signed = trades["units"] * np.where(trades["side"] == "buy", 1, -1)
    assert signed.sum() == pytest.approx(0)
    assert (signed * trades["price"] + trades["cost"]).sum() == pytest.approx(1000)
    assert found.round_trips["profit"].tolist() == pytest.approx([-1000])


@pytest.mark.parametrize(
    ("terms", "named"),
    [
        ({"fee": 0.0, "confidence": 0.5}, "no costs, 50% confidence"),
        ({"fee": 1e-4, "original_costs": COSTS}, "fee 0.0001 in place of 0.0002"),
        ({"fee": 1e-12}, "next to no cost to trade"),
        ({"confidence": 0.9}, "90% confidence"),
    ],
)
def test_the_headline_says_what_was_relaxed(terms, named):
    headline = verdict(MOMENTUM, follow(MOMENTUM), **terms)["headline"]
    claim, fee = headline.split(". ")
    assert claim == f"The agent shows an edge only on relaxed terms ({named})"
    assert fee == "It breaks even at a fee of 29.4 bp"
    assert named in verdict(WALK, follow(WALK), **terms)["headline"]


def test_a_gain_that_is_enough_for_one_try_is_not_for_the_best_of_many():
    bars = make_bars(COUNT, seed=2, momentum=0.12)
    assert verdict(bars, follow(bars))["edge"]
    found = verdict(bars, follow(bars), trials=1000)
    assert found["headline"] == "No edge shown after costs, allowing for 1,000 trials"


def test_the_late_result_and_the_break_even_fee_are_those_of_trading_so():
    targets = follow(MOMENTUM)
    metrics = judged(MOMENTUM, targets).metrics
    late = judged(MOMENTUM, targets.shift()).metrics["agent"]["return"]
    assert metrics["delayed"]["agent"]["return"] == pytest.approx(late)
    even = judged(MOMENTUM, targets, fee=metrics["break_even_fee"]).metrics["agent"]["return"]
    assert even == pytest.approx(0, abs=1e-3)
    losing = judged(MOMENTUM, -targets).metrics
    assert formatting.summary_table(losing)[1][-1][:2] == ["Break-even fee", "n/a"]


@pytest.mark.parametrize("copy", [lambda c: c.round(1), lambda c: c * 1.0005, lambda c: c + 0.05])
def test_bounce_is_no_edge_where_opens_are_the_last_close_rounded_or_plus_a_spread(copy):
    bars = from_closes(bouncing(WALK["close"]), 0.003)
    bars["open"] = copy(bars["open"])
    bars["high"], bars["low"] = bars[PRICES].max(axis=1), bars[PRICES].min(axis=1)
    assert verdict(bars, -follow(bars))["unproven"] == "copied_opens"


def test_a_market_that_is_locked_at_its_limit_cannot_be_chased():
    # Each piece of news takes three bars to be priced in, and nobody will trade on the second.
    news, stage = np.resize(np.repeat([1, -1], 40), COUNT), np.arange(COUNT) % 40
    bars = WALK.copy()
    bars[PRICES] = bars[PRICES].mul(np.exp((0.1 * news * np.isin(stage, [5, 6, 7])).cumsum()), 0)
    bars.loc[stage == 6, PRICES] = bars["close"][stage == 6].to_numpy()[:, None].repeat(4, axis=1)
    metrics = judged(bars, news * (stage == 5) + news * (stage == 6)).metrics
    assert metrics["agent"]["return"] > 5
    assert (metrics["verdict"]["edge"], metrics["verdict"]["unproven"]) == (False, "locked")
    assert "single price" in metrics["flags"]["locked"]


def test_a_borrowing_rate_does_not_make_free_trading_a_test_after_costs():
    costs = COSTS | {"fee": 0.0, "borrow_rate": 0.01}
    market = Market({"a": MOMENTUM}, costs, 1000.0, {"positions": (-1.0, 0.0, 1.0)})
    orders = {0: {"a": follow(MOMENTUM).fillna(0.0).to_numpy()[:-1]}}
    period = Period(MOMENTUM.index[1], MOMENTUM.index[-1])
    metrics = assess_orders(market, [period], orders, confidence=0.95).metrics
    assert "only on relaxed terms (no cost to trade)." in metrics["verdict"]["headline"]
    assert "no_costs" in metrics["flags"]
