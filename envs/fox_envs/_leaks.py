"""A check for ready-made columns that know the future.

Size alone cannot tell a leak from skill, so each test asks what the column knows that earlier
returns do not, and looks for the shape that a mistake leaves.
"""

import math
import warnings
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import fft, special

from fox_envs._errors import LeakWarning
from fox_envs._prices.cleaning import above_zero
from fox_envs._prices.vocabulary import OHLCV

HORIZONS = (1, 2, 3, 5, 10, 20, 50, 100, 200)
BARS_CHECKED, FEWEST_BARS, FARTHEST_SHIFT = 20_000, 20, 1_000
# Real signals correlate with later returns at 0.1 or less, though a slow one's sum over more than
# SHORT_HORIZON bars can reach this bound. The second bound is in standard errors, and keeps a
# short series from raising an alarm by chance.
CORRELATION, STANDARD_ERRORS, SHORT_HORIZON = 0.5, 5.5, 20
# A two-sided filter: the returns around a bar explain this share of the column, and the later
# ones add this much to the earlier.
EXPLAINED, ADDED_BY_LATER = 0.5, 0.15
# A signal is sometimes wrong, even when it is strongest.
NEVER_WRONG = 0.95
CHANCE = 1e-7
# A column that changes on at most this share of bars moves in steps. A slow real signal can
# correlate with the return over more than STEP_HORIZON bars after its steps.
STEPPING, STEP_HORIZON = 0.55, 10
# Periods that bars are resampled to, longest first: in months, and then in minutes.
MONTHS, MINUTES = (12, 3, 1), (10_080, 1_440, 720, 480, 360, 240, 120, 60, 30, 15, 10, 5, 1)
ON_THE_CLOCK = 0.8

_FINDINGS_KEPT = 4_096
_findings: dict[tuple[int, ...], str | None] = {}


def warn_of_leaks(bars: pd.DataFrame, columns: Iterable[str] | None = None) -> None:
    """Warn of each column (by default, every extra one) that seems to know the future."""
    if _is_unheard():
        return
    for name in bars.columns if columns is None else columns:
        if name not in OHLCV and (text := suspected_leak(bars, name)):
            warnings.warn(LeakWarning(text, column=name), stacklevel=3)


def _is_unheard() -> bool:
    """Whether every `LeakWarning` is ignored, as it is by a run that has checked its columns."""
    for action, message, category, module, line in warnings.filters:
        if issubclass(LeakWarning, category):
            if action != "ignore":
                return False
            if not (message or module or line):
                return True
    return False


def suspected_leak(bars: pd.DataFrame, column: str) -> str | None:
    """A message that says why `column` of the bars seems to know the future, or None."""
    if len(bars) < FEWEST_BARS:
        return None
    bars = above_zero(bars)
    values, opening, close = (
        np.ascontiguousarray(bars[name], float) for name in (column, "open", "close")
    )
    # Every env and every fold asks again.
    parts = (values, opening, close, np.ascontiguousarray(bars.index.asi8))
    key = (len(bars), *(zlib.crc32(part.data) for part in parts))
    reason = _findings.get(key, "")
    if reason == "":
        with np.errstate(all="ignore"):
            reason = _reason(np.where(np.isfinite(values), values, np.nan), opening, close, bars)
        if len(_findings) >= _FINDINGS_KEPT:
            _findings.clear()
        _findings[key] = reason
    return reason and (
        f"column {column!r} seems to know the future: {reason}. It would give a result that "
        "cannot be earned. Check how it is shifted."
    )


def _reason(
    values: np.ndarray, opening: np.ndarray, close: np.ndarray, bars: pd.DataFrame
) -> str | None:
    if reason := _steps_early(values, np.log(close), bars.index):
        return reason
    known = np.flatnonzero(~np.isnan(values))
    if len(known) < FEWEST_BARS:
        return None
    rows = slice(max(known[0], known[-1] - BARS_CHECKED), known[-1] + 2)
    values, returns = values[rows], _Returns(opening[rows], close[rows])
    # Its changes catch a later price or a centred average. Its ratio to the close would too, but
    # any slow level divided by the close tracks later returns in hindsight.
    change = np.diff(values, prepend=np.nan)
    for form in (values, change, np.diff(change, prepend=np.nan)):
        scores = _scores(form)
        if scores.any() and (reason := returns.shifted(scores) or returns.summed(scores)):
            return reason
    return returns.never_wrong(values) or returns.after_steps(change)


class _Returns:
    """The returns around each bar, to set beside a column's scores."""

    def __init__(self, opening: np.ndarray, close: np.ndarray) -> None:
        self.count, logs = len(close), np.log(close)
        self.horizons = [h for h in HORIZONS if 20 * h <= self.count] or [1]
        self.returns = _tamed(np.diff(logs, prepend=logs[0]))
        earlier = [_sum(self.returns, -h, 0) for h in self.horizons]
        self.earlier = _basis(np.column_stack([np.ones(self.count), *earlier]))
        # Row t holds the part of bar t + 1's return that the returns up to t do not predict.
        self.news = _without(self.earlier, _sum(self.returns, 0, 1))
        self.body = _without(self.earlier, _sum(_tamed(logs - np.log(opening)), 0, 1))

    @cached_property
    def later(self) -> np.ndarray:
        sums = [_sum(self.returns, 0, h) for h in self.horizons]
        return _without(self.earlier, np.column_stack(sums))

    def shifted(self, scores: np.ndarray) -> str | None:
        """Whether the column is a later bar's return, or close to it."""
        size, reach = fft.next_fast_len(2 * self.count), min(FARTHEST_SHIFT, self.count // 4)
        spectrum = fft.rfft(scores, size).conj()
        for target, lags in ((self.news, reach), (self.body, 1)):
            target = _scores(target)
            found = fft.irfft(spectrum * fft.rfft(target, size), size)[:lags]
            found = np.nan_to_num(found / math.sqrt((scores @ scores) * (target @ target)))
            lag = int(np.abs(found).argmax())
            # Ties, as on bars that do not move, are no evidence.
            count = min(int(np.count_nonzero(np.diff(each))) for each in (scores, target))
            surprise = math.atanh(min(abs(found[lag]), 0.95)) * math.sqrt(max(count - 3, 0))
            if abs(found[lag]) > CORRELATION and surprise > STANDARD_ERRORS:
                which = f"return {lag + 1} bars later" if lag else "next bar's return"
                return f"its rank correlation with the {which} is {found[lag]:.2f}"
        return None

    def summed(self, scores: np.ndarray) -> str | None:
        """Whether it holds the return over the next several bars, as a centred window does."""
        own, total = _without(self.earlier, scores), scores @ scores
        by_earlier = 1 - own @ own / total
        for horizon, later in zip(self.horizons, self.later.T, strict=True):
            correlation = _cosine(own, later)
            added = correlation**2 * (1 - by_earlier)
            two_sided = added > ADDED_BY_LATER and by_earlier + added > EXPLAINED
            if not two_sided and (horizon > SHORT_HORIZON or abs(correlation) <= CORRELATION):
                continue
            if self._pays(own, horizon):
                return (
                    "beyond what earlier returns explain, its correlation with the "
                    f"{_next_return(horizon)} is {correlation:.2f}"
                )
        return None

    def after_steps(self, change: np.ndarray) -> str | None:
        """Whether a column that seldom changes does so just ahead of the move that explains it.

        A signal that is a bar early is honest on every other bar, and those hide it.
        """
        sides = np.sign(np.nan_to_num(change))
        steps = np.flatnonzero(sides)
        if not 0 < len(steps) <= STEPPING * self.count:
            return None
        for horizon, later in zip(self.horizons, self.later.T, strict=True):
            if horizon > STEP_HORIZON:
                break
            correlation = _cosine(sides[steps], later[steps])
            if abs(correlation) > CORRELATION and self._pays(sides, horizon):
                return (
                    f"on the {len(steps):,} bars where it changes, the direction's correlation "
                    f"with the {_next_return(horizon)} is {correlation:.2f}"
                )
        return None

    def _pays(self, values: np.ndarray, horizon: int) -> bool:
        """Whether holding `values` for the horizon gains or loses more than chance allows.

        Unlike overlapping sums, each bar's gains are uncorrelated, however slow an honest column.
        """
        gains = _sum(values, -horizon, 0) * self.news
        return bool(abs(gains.sum()) > STANDARD_ERRORS * math.sqrt(gains @ gains))

    def never_wrong(self, values: np.ndarray) -> str | None:
        """Whether a rare signal, which no correlation shows, always calls the next bar."""
        low, middle, high = np.nanquantile(values, [0.02, 0.5, 0.98])
        moved = _sum(self.returns, 0, 1) != 0
        rising = np.mean(self.news[moved] > 0) if moved.any() else 0.5
        for side in ((values >= high) & (values > middle), (values <= low) & (values < middle)):
            signs = self.news[side & moved] > 0
            for right, rate in ((signs.sum(), rising), ((~signs).sum(), 1 - rising)):
                chance = special.bdtrc(int(right) - 1, len(signs), rate)
                if right >= NEVER_WRONG * len(signs) > 0 and chance < CHANCE:
                    return (
                        f"its extremes call the next bar's direction {right} times in {len(signs)}"
                    )
        return None


def _steps_early(values: np.ndarray, logs: np.ndarray, index: pd.DatetimeIndex) -> str | None:
    """Whether the column steps at the start of a period whose later bars explain the step."""
    filled = pd.Series(values).ffill().to_numpy()
    steps = np.flatnonzero(np.abs(np.diff(filled)) > 0) + 1
    if not 5 <= len(steps) <= STEPPING * np.count_nonzero(~np.isnan(filled)):
        return None
    for starts in _period_starts(index, steps):
        starts = starts[(starts >= steps[0]) & (starts <= steps[-1])][-BARS_CHECKED:]
        at, ends = starts[:-1], starts[1:] - 1
        if len(at) < 5:
            continue
        own = [pd.Series(filled[at]).shift(lag).to_numpy() for lag in range(3)]
        known = [logs[at] - logs[at - 1], np.diff(logs[at - 1], prepend=np.nan)]
        # A period may be labelled by its last day, which then is all that leaks.
        length = int((ends - at).max())
        for horizon in {length, *(h for h in HORIZONS if h < length)} - {0}:
            rest = logs[np.minimum(at + horizon, ends)] - logs[at]
            for depth in (1, 2, 3):
                if correlation := _beyond_chance(rest, own[:depth], known[:depth]):
                    return (
                        "it steps at the start of a period, and its correlation with the return "
                        f"later in that period is {correlation:.2f}, as after a resample that "
                        "is filled forward"
                    )
    return None


def _period_starts(index: pd.DatetimeIndex, steps: np.ndarray) -> Iterator[np.ndarray]:
    """The first rows of the longest periods at whose starts nearly all the steps lie.

    Steps that follow the prices, as a trend follower's do, are no evidence: they end a period
    because of its return.
    """
    if (stride := int(np.gcd.reduce(np.diff(steps)))) > 1:
        yield np.arange(steps[0], len(index), stride)
    # The bars may have been resampled by their own clock or by UTC.
    for times in (index.tz_localize(None), *([index.tz_convert(None)] if index.tz else [])):
        for periods in _periods(times.to_numpy(), steps):
            is_start = np.r_[False, periods[1:] != periods[:-1]]
            if is_start[steps].mean() >= ON_THE_CLOCK:
                yield np.flatnonzero(is_start)
                return
            if is_start.mean() > 0.5:
                break


def _periods(times: np.ndarray, steps: np.ndarray) -> Iterator[np.ndarray]:
    """Each bar's period, for every length that has room for the steps."""
    minutes = times.astype("datetime64[m]").astype(np.int64)
    room = (minutes[-1] - minutes[0]) / len(steps) / ON_THE_CLOCK
    for months in MONTHS:
        for labelled_by_end in (0, 1) if room > months * 40_000 else ():
            days = times.astype("datetime64[D]") + labelled_by_end
            yield days.astype("datetime64[M]").astype(np.int64) // months
    for length in MINUTES:
        if room > length:
            yield (minutes - np.bincount(minutes[steps] % length).argmax()) // length


def _beyond_chance(target: np.ndarray, own: list[np.ndarray], known: list[np.ndarray]) -> float:
    """The correlation of `target` with `own`, given `known`, or 0 if it is small or may be luck."""
    table = np.column_stack([target, *own, *known])
    table = table[~np.isnan(table).any(axis=1)]
    freedom = len(table) - table.shape[1]
    if freedom < 2:
        return 0.0
    table = table - np.median(table, axis=0)
    # Whole rows are shrunk, so that one crash decides nothing and an exact relation stays exact.
    usual = np.abs(table).mean(axis=0)
    table = table / np.where(usual > 0, usual, 1.0)
    weights = 1 / np.maximum(np.abs(table).max(axis=1, keepdims=True) / 3, 1)
    table = np.hstack([table, np.ones_like(weights)]) * weights
    rest = _without(_basis(table[:, 1 + len(own) :]), table[:, : 1 + len(own)])
    before, after = rest[:, 0], _without(_basis(rest[:, 1:]), rest[:, 0])
    left = after @ after / (before @ before)
    unlikely = special.betainc(freedom / 2, len(own) / 2, left) < CHANCE
    return math.sqrt(1 - left) if unlikely and 1 - left > CORRELATION**2 else 0.0


def _next_return(horizon: int) -> str:
    return "next bar's return" if horizon == 1 else f"next {horizon} bars' return"


def _scores(values: np.ndarray) -> np.ndarray:
    """Ranks about their mean, and 0 where a value is missing."""
    ranks = pd.Series(values).rank()
    return (ranks - ranks.mean()).fillna(0.0).to_numpy()


def _tamed(returns: np.ndarray) -> np.ndarray:
    limit = 6 * np.abs(returns[returns != 0]).mean() if returns.any() else 0.0
    return returns.clip(-limit, limit)


def _sum(values: np.ndarray, after: int, through: int) -> np.ndarray:
    """For each row t, the sum of the rows from t + after + 1 to t + through that exist."""
    totals, ends = np.r_[0.0, values.cumsum()], np.arange(1, len(values) + 1)
    return totals.take(ends + through, mode="clip") - totals.take(ends + after, mode="clip")


def _basis(columns: np.ndarray) -> np.ndarray:
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes > 1e-10 * max(sizes[0], 1.0)]


def _without(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.nan_to_num(first @ second / np.sqrt((first @ first) * (second @ second))))
