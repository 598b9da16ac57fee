"""Signs that a file's prices could not have been traded, and the stricter test that each sets."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fox_agent.evaluation.accounts import delayed
from fox_envs import Ledger
from fox_envs._internal import above_zero

# Two prices are the same if they differ by less than this share of a bar's usual move.
_SAME = 0.01
# By chance, a coarse tick makes some opens equal the last close.
_COPIED_SHARE = 0.2
# Opens that were made from the closes in some other way are so on nearly every bar.
_ALTERED_SHARE, _DECIMALS = 0.8, 6
# A trace of a fault is tested for, but not worth a reader's attention.
_NOTED_SHARE = 0.01
# Traded prices have autocorrelations near 0. Averaging two bars gives 0.5.
_SMOOTHED, _SMOOTHED_GAPS, _PERSISTENT = 0.4, 0.25, 0.75
# Bid-ask bounce undoes at most half of a bar at the next open, and a Heikin-Ashi open all of it.
_UNDONE = -0.65
_JUMP, _JUMP_IN_MOVES = np.log(1.2), 12
# A gain from bounce that is significant needs trades that lean on it far more than this.
_FADING_ERRORS = 2.5
_FEWEST_BARS, _BARS_CORRELATED = 60, 50_000


@dataclass(frozen=True)
class Doubt:
    """What is wrong with one series. Each mask has a row for each bar after the opening one.

    Attributes:
        name: The key of its flag.
        reason: Ends the headline, if an edge does not survive the stricter test.
        note: The flag's text, or "" if it is too slight to mention by itself.
        fatal: No test can tell what could have been earned.
        late: Bars on which the order before is filled in place of their own.
        rises: (measures, bars), how far the close that decides each order has just risen. If
            given, ``late`` binds only a strategy that buys falls and sells rises.
        closed: Bars on which nothing is filled.
        informed: Bars whose orders were decided on a bar made from later ones.
        ignored: Bars whose returns do not count.
        exits_at_close: Whether stops and targets fill at the close.
    """

    name: str
    reason: str
    note: str = ""
    fatal: bool = False
    late: np.ndarray | None = None
    rises: np.ndarray | None = None
    closed: np.ndarray | None = None
    informed: np.ndarray | None = None
    ignored: np.ndarray | None = None
    exits_at_close: bool = False


def stricter(orders: np.ndarray, doubts: list[Doubt]) -> np.ndarray:
    """``orders`` as they could have been filled if all of ``doubts`` hold."""
    doubts = [each for each in doubts if each.rises is None or _fades(orders, each.rises)]

    def mask(field: str) -> np.ndarray:
        masks = [each for doubt in doubts if (each := getattr(doubt, field)) is not None]
        return np.logical_or.reduce([np.zeros(len(orders), bool), *masks])

    # Orders are counted from 1 here, and order 0 is to stay flat.
    source = np.arange(1, len(orders) + 1) - mask("late")
    source[mask("closed") | np.r_[False, mask("informed")][source]] = 0
    return np.concatenate([delayed(orders[:1]), orders])[np.maximum.accumulate(source)]


def doubts_about(bars: pd.DataFrame, ledger: Ledger, *, brackets: bool) -> Iterator[Doubt]:
    """``bars`` are those of the test, from the opening one on, and ``ledger`` holds the same."""
    bars = above_zero(bars)
    prices = [bars[name].to_numpy() for name in ("open", "high", "low", "close")]
    opening, close = np.log(prices[0]), np.log(prices[3])
    moves, gaps = np.diff(close), opening[1:] - close[:-1]
    if not (moving := np.count_nonzero(moves)):
        return
    sizes = np.abs(moves)
    usual = sizes.sum() / moving
    copied = _copied(prices[0][1:], prices[3][:-1], gaps, _SAME * usual)
    copied_share = np.count_nonzero(copied & (moves != 0)) / moving

    if _computed(moves, gaps, (close - opening)[:-1], copied_share):
        yield Doubt(
            "smoothed",
            "the prices look averaged, so they never traded",
            "The prices look averaged or computed from earlier ones, as a moving average or "
            "Heikin-Ashi bars are. Such prices are easy to predict and cannot be traded.",
            fatal=True,
        )
    if brackets:
        share = 1 - ledger.ranged[1:].mean()
        note = (
            f"On {share:.0%} of bars the high and low are just the open and close, so a stop would "
            "fill at a price that never traded. Stops and targets there are filled at the close."
        )
        reason = "the gain needs stops to fill at prices that may never have traded"
        yield Doubt("no_range", reason, note * int(share >= _NOTED_SHARE), exits_at_close=True)
    repeated, interpolated = _repeated(prices), _interpolated(prices)
    if (padded := repeated | interpolated[1:]).any():
        yield Doubt(
            "padded",
            "the gain rests on bars that were filled in",
            int(padded.mean() >= _NOTED_SHARE)
            * (
                f"{padded.mean():.0%} of bars repeat the one before or lie on a line between their "
                "neighbours, as stale, forward-filled or interpolated bars do. An edge must hold "
                "without trading on them."
            ),
            closed=padded,
            informed=interpolated[:-1],
        )
    one_price = prices[1][1:] == prices[2][1:]
    # Where most bars are so, the file just has no highs and lows.
    if (locked := one_price & ~padded).any() and one_price[moves != 0].mean() < 0.5:
        note = (
            f"{locked.mean():.0%} of bars have a single price, as when a market is locked at its "
            "limit or hardly trades. An edge must hold without trading on them."
        )
        reason = "the gain needs fills on bars that were locked at one price"
        yield Doubt("locked", reason, note * int(locked.mean() >= _NOTED_SHARE), closed=locked)
    if copied_share > _COPIED_SHARE:
        # A market that never shuts does open at about its last close, give or take the bounce.
        # Without highs and lows, nothing shows that it traded between the closes at all.
        continuous = ledger.ranged[1:][moves != 0].mean() > 0.5
        in_range = 2 * close - np.log(prices[1]) - np.log(prices[2])
        yield Doubt(
            "copied_opens",
            "each open is just the last close, and one bar's delay removes the gain",
            f"On {copied_share:.0%} of bars the open is just the last close, which is gone once it "
            "is known. Bid-ask bounce then looks like profit, so an edge "
            f"{'that buys falls and sells rises ' * int(continuous)}must hold with one bar's "
            "delay on those bars.",
            late=copied,
            rises=np.stack([np.r_[0, moves[:-1]], in_range[:-1]]) if continuous else None,
        )
    jumped = sizes > max(_JUMP, _JUMP_IN_MOVES * usual)
    if len(jumps := bars.index[1:][jumped]):
        yield Doubt(
            "jumps",
            "the gain rests on jumps that may be splits or bad prices",
            f"The price jumps by over 20% on {len(jumps):,} of the bars, first at {jumps[0]}. That "
            "may be an unadjusted split or a bad price, so an edge must hold without those bars.",
            ignored=jumped,
        )


def _copied(opens: np.ndarray, closes: np.ndarray, gaps: np.ndarray, same: float) -> np.ndarray:
    """Which ``opens`` are the ``closes`` before them: as they are, rounded, or plus a spread."""
    plain, sample = np.abs(gaps) <= same, slice(None, None, -(-len(gaps) // _BARS_CORRELATED))
    if plain.mean() > 0.5:
        return plain
    ratio, spread = np.median(gaps[sample]), np.median(opens[sample] - closes[sample])

    def altered(rows: slice) -> Iterator[np.ndarray]:
        yield closes[rows] * np.exp(ratio)
        yield closes[rows] + spread
        yield from (closes[rows].round(places) for places in range(_DECIMALS))

    def matches(rows: slice, copies: np.ndarray) -> np.ndarray:
        return np.abs(copies - opens[rows]) <= same * opens[rows]

    shares = [matches(sample, copies).mean() for copies in altered(sample)]
    if max(shares) <= _ALTERED_SHARE:
        return plain
    copies = next(itertools.islice(altered(slice(None)), int(np.argmax(shares)), None))
    return plain | matches(slice(None), copies)


def _fades(orders: np.ndarray, rises: np.ndarray) -> bool:
    """Whether the trades go against the latest move, by any measure, more than chance allows."""
    trades = np.diff(orders if orders.ndim == 1 else orders[:, 0], prepend=0.0)
    # A bracket order that repeats the last one enters afresh if that was stopped out.
    wagers = [trades, orders[:, 0]] if orders.shape[1:] == (3,) else [trades]
    along = np.concatenate([np.sign(rises) * each for each in wagers])
    return bool((along.sum(axis=1) < -_FADING_ERRORS * np.linalg.norm(along, axis=1)).any())


def _computed(moves: np.ndarray, gaps: np.ndarray, bodies: np.ndarray, copied: float) -> bool:
    """Whether the prices are averages. Momentum alone is no sign of it where opens are real."""
    if np.count_nonzero(moves) < _FEWEST_BARS:
        return False
    if copied < 0.5 and _correlation(gaps, bodies) < _UNDONE:
        return True
    first, second = (_correlation(moves[lag:], moves[:-lag]) for lag in (1, 2))
    if copied < 0.5 and np.count_nonzero(bodies) > len(bodies) / 2:
        return min(first, _correlation(gaps[1:], gaps[:-1])) > _SMOOTHED_GAPS
    # A slow drift under noise correlates as much two bars apart as one.
    return first > _PERSISTENT or (first > _SMOOTHED and second < 0.85 * first)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of ranks, or 0 if it is within four standard errors of that."""
    stride = -(-len(first) // _BARS_CORRELATED)
    ranks = [pd.Series(each[::stride]).rank() for each in (first, second)]
    if min(each.std() for each in ranks) == 0:
        return 0.0
    found = float(np.corrcoef(*ranks)[0, 1])
    return found if abs(found) * np.sqrt(len(ranks[0])) > 4 else 0.0


def _repeated(prices: list[np.ndarray]) -> np.ndarray:
    """Bars that copy the one before, or never leave its close."""
    copies = np.logical_and.reduce([each[1:] == each[:-1] for each in prices])
    return copies | np.logical_and.reduce([each[1:] == prices[3][:-1] for each in prices])


def _interpolated(prices: list[np.ndarray]) -> np.ndarray:
    """Bars whose close and either open or high lie halfway between those of their neighbours."""

    def halfway(price: np.ndarray, bars: np.ndarray) -> np.ndarray:
        before, after = price[bars] - price[bars - 1], price[bars + 1] - price[bars]
        return bars[np.abs(after - before) < 2 * _SAME * np.abs(before)]

    found = np.zeros(len(prices[3]), bool)
    bars = halfway(prices[3], np.arange(1, len(found) - 1))
    found[np.r_[halfway(prices[0], bars), halfway(prices[1], bars)]] = True
    # Where only the closes were interpolated, far more of them lie halfway than chance allows.
    if len(bars) > 3 * _SAME * len(found):
        found[bars] = True
    return found
