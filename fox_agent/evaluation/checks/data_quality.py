"""Data-quality checks: signs that a file's prices could not have been traded.

Each issue comes with a conservative way to backtest again, under which an edge must still hold.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fox_agent.evaluation.accounts import delayed
from fox_envs import Ledger
from fox_envs._internal import with_positive_prices

# Two prices are equal if they differ by less than this fraction of the mean absolute return.
_PRICE_TOLERANCE = 0.01
# By chance, a coarse tick makes some opens equal the last close.
_COPIED_SHARE = 0.2
# Opens that were derived from the closes in another way match them on nearly every bar.
_ALTERED_SHARE, _DECIMALS = 0.8, 6
# An issue on fewer bars than this is still allowed for, but gets no flag.
_FLAGGED_SHARE = 0.01
# Traded prices have autocorrelations near 0. Averaging two bars gives 0.5.
_SMOOTHED, _SMOOTHED_GAPS, _PERSISTENT = 0.4, 0.25, 0.75
# Bid-ask bounce reverses at most half of a bar at the next open, and a Heikin-Ashi open all.
_REVERSAL = -0.65
_JUMP, _JUMP_IN_MOVES = np.log(1.2), 12
# In standard errors. A significant gain from bounce needs far more contrarian trades than this.
_CONTRARIAN_Z = 2.5
_MIN_BARS, _MAX_SAMPLE = 60, 50_000


@dataclass(frozen=True)
class DataIssue:
    """A data-quality issue in one series. Each mask has a row per bar after the opening one.

    Attributes:
        name: The key of its flag.
        reason: Ends the headline, if an edge does not survive the conservative backtest.
        note: The flag's text, or "" if the issue is too rare to mention.
        fatal: No backtest can tell what could have been earned.
        late: Bars on which the previous order is filled in place of their own.
        last_moves: (measures, bars), the latest price move when each order was decided. If given,
            ``late`` applies only to a contrarian strategy, which buys falls and sells rises.
        untradable: Bars on which nothing is filled.
        leaked: Bars whose orders were decided on a bar that was interpolated from later ones.
        excluded: Bars whose returns do not count.
        exits_at_close: Whether stops and take-profits fill at the close.
    """

    name: str
    reason: str
    note: str = ""
    fatal: bool = False
    late: np.ndarray | None = None
    last_moves: np.ndarray | None = None
    untradable: np.ndarray | None = None
    leaked: np.ndarray | None = None
    excluded: np.ndarray | None = None
    exits_at_close: bool = False


def conservative_orders(orders: np.ndarray, issues: list[DataIssue]) -> np.ndarray:
    """``orders`` as they could have been filled, given all of ``issues``."""
    issues = [
        each
        for each in issues
        if each.last_moves is None or _is_contrarian(orders, each.last_moves)
    ]

    def mask(field: str) -> np.ndarray:
        masks = [each for issue in issues if (each := getattr(issue, field)) is not None]
        return np.logical_or.reduce([np.zeros(len(orders), bool), *masks])

    # Orders are counted from 1 here, and order 0 is to stay flat.
    source = np.arange(1, len(orders) + 1) - mask("late")
    source[mask("untradable") | np.r_[False, mask("leaked")][source]] = 0
    return np.concatenate([delayed(orders[:1]), orders])[np.maximum.accumulate(source)]


def find_issues(bars: pd.DataFrame, ledger: Ledger, *, brackets: bool) -> Iterator[DataIssue]:
    """Check one series' test bars, from the opening one on. ``ledger`` has the same bars."""
    bars = with_positive_prices(bars)
    prices = [bars[name].to_numpy() for name in ("open", "high", "low", "close")]
    opening, close = np.log(prices[0]), np.log(prices[3])
    moves, gaps = np.diff(close), opening[1:] - close[:-1]
    if not (moving := np.count_nonzero(moves)):
        return
    sizes = np.abs(moves)
    mean_move = sizes.sum() / moving
    copied = _copied_opens(prices[0][1:], prices[3][:-1], gaps, _PRICE_TOLERANCE * mean_move)
    copied_share = np.count_nonzero(copied & (moves != 0)) / moving

    if _is_smoothed(moves, gaps, (close - opening)[:-1], copied_share):
        yield DataIssue(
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
        yield DataIssue(
            "no_range", reason, note * int(share >= _FLAGGED_SHARE), exits_at_close=True
        )
    repeated, interpolated = _repeated(prices), _interpolated(prices)
    if (padded := repeated | interpolated[1:]).any():
        yield DataIssue(
            "padded",
            "the gain rests on bars that were filled in",
            int(padded.mean() >= _FLAGGED_SHARE)
            * (
                f"{padded.mean():.0%} of bars repeat the one before or lie on a line between their "
                "neighbours, as stale, forward-filled or interpolated bars do. An edge must hold "
                "without trading on them."
            ),
            untradable=padded,
            leaked=interpolated[:-1],
        )
    one_price = prices[1][1:] == prices[2][1:]
    # Where most bars are so, the file just has no highs and lows.
    if (locked := one_price & ~padded).any() and one_price[moves != 0].mean() < 0.5:
        note = (
            f"{locked.mean():.0%} of bars have a single price, as when a market is locked at its "
            "limit or hardly trades. An edge must hold without trading on them."
        )
        reason = "the gain needs fills on bars that were locked at one price"
        yield DataIssue(
            "locked", reason, note * int(locked.mean() >= _FLAGGED_SHARE), untradable=locked
        )
    if copied_share > _COPIED_SHARE:
        # A market that never shuts does open at about its last close, give or take the bounce.
        # Without highs and lows, nothing shows that it traded between the closes at all.
        continuous = ledger.ranged[1:][moves != 0].mean() > 0.5
        in_range = 2 * close - np.log(prices[1]) - np.log(prices[2])
        yield DataIssue(
            "copied_opens",
            "each open is just the last close, and one bar's delay removes the gain",
            f"On {copied_share:.0%} of bars the open is just the last close, which is gone once it "
            "is known. Bid-ask bounce then looks like profit, so an edge "
            f"{'that buys falls and sells rises ' * int(continuous)}must hold with one bar's "
            "delay on those bars.",
            late=copied,
            last_moves=np.stack([np.r_[0, moves[:-1]], in_range[:-1]]) if continuous else None,
        )
    jumped = sizes > max(_JUMP, _JUMP_IN_MOVES * mean_move)
    if len(jumps := bars.index[1:][jumped]):
        yield DataIssue(
            "jumps",
            "the gain rests on jumps that may be splits or bad prices",
            f"The price jumps by over 20% on {len(jumps):,} of the bars, first at {jumps[0]}. That "
            "may be an unadjusted split or a bad price, so an edge must hold without those bars.",
            excluded=jumped,
        )


def _copied_opens(
    opens: np.ndarray, closes: np.ndarray, gaps: np.ndarray, same: float
) -> np.ndarray:
    """A mask of the ``opens`` that copy the previous ``closes``: exactly, rounded or offset."""
    plain, sample = np.abs(gaps) <= same, slice(None, None, -(-len(gaps) // _MAX_SAMPLE))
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


def _is_contrarian(orders: np.ndarray, last_moves: np.ndarray) -> bool:
    """Whether the trades go against the latest move significantly often, by any measure."""
    trades = np.diff(orders if orders.ndim == 1 else orders[:, 0], prepend=0.0)
    # A bracket order that repeats the last one enters afresh if that was stopped out.
    bets = [trades, orders[:, 0]] if orders.shape[1:] == (3,) else [trades]
    along = np.concatenate([np.sign(last_moves) * each for each in bets])
    return bool((along.sum(axis=1) < -_CONTRARIAN_Z * np.linalg.norm(along, axis=1)).any())


def _is_smoothed(moves: np.ndarray, gaps: np.ndarray, bodies: np.ndarray, copied: float) -> bool:
    """Whether the prices are averages. Where opens are real, momentum alone is no evidence."""
    if np.count_nonzero(moves) < _MIN_BARS:
        return False
    if copied < 0.5 and _correlation(gaps, bodies) < _REVERSAL:
        return True
    first, second = (_correlation(moves[lag:], moves[:-lag]) for lag in (1, 2))
    if copied < 0.5 and np.count_nonzero(bodies) > len(bodies) / 2:
        return min(first, _correlation(gaps[1:], gaps[:-1])) > _SMOOTHED_GAPS
    # A slow drift under noise correlates as much two bars apart as one.
    return first > _PERSISTENT or (first > _SMOOTHED and second < 0.85 * first)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's rank correlation, or 0 if it is within four standard errors of 0."""
    stride = -(-len(first) // _MAX_SAMPLE)
    ranks = [pd.Series(each[::stride]).rank() for each in (first, second)]
    if min(each.std() for each in ranks) == 0:
        return 0.0
    found = float(np.corrcoef(*ranks)[0, 1])
    return found if abs(found) * np.sqrt(len(ranks[0])) > 4 else 0.0


def _repeated(prices: list[np.ndarray]) -> np.ndarray:
    """A mask of the stale bars, which copy the previous bar or never leave its close."""
    copies = np.logical_and.reduce([each[1:] == each[:-1] for each in prices])
    return copies | np.logical_and.reduce([each[1:] == prices[3][:-1] for each in prices])


def _interpolated(prices: list[np.ndarray]) -> np.ndarray:
    """Bars whose close and either open or high lie halfway between those of their neighbours."""

    def halfway(price: np.ndarray, bars: np.ndarray) -> np.ndarray:
        before, after = price[bars] - price[bars - 1], price[bars + 1] - price[bars]
        return bars[np.abs(after - before) < 2 * _PRICE_TOLERANCE * np.abs(before)]

    found = np.zeros(len(prices[3]), bool)
    bars = halfway(prices[3], np.arange(1, len(found) - 1))
    found[np.r_[halfway(prices[0], bars), halfway(prices[1], bars)]] = True
    # Where only the closes were interpolated, far more of them lie halfway than chance allows.
    if len(bars) > 3 * _PRICE_TOLERANCE * len(found):
        found[bars] = True
    return found
