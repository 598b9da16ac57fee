"""Detection of look-ahead bias (leakage) in the user's feature columns.

A high correlation with future returns may be a real signal. So each test controls for past returns,
and looks for the pattern that a specific mistake leaves: a negative shift, a centred window, a
forward-filled resample, or a label used as a feature.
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
from fox_envs._prices.cleaning import with_positive_prices
from fox_envs._prices.vocabulary import OHLCV

HORIZONS = (1, 2, 3, 5, 10, 20, 50, 100, 200)
BARS_CHECKED, MIN_BARS, MAX_SHIFT = 20_000, 20, 1_000
# Real signals correlate with future returns at 0.1 or less, though a slow one can reach CORRELATION
# over horizons beyond SHORT_HORIZON. STANDARD_ERRORS is the significance threshold, which prevents
# false alarms on short series.
CORRELATION, STANDARD_ERRORS, SHORT_HORIZON = 0.5, 5.5, 20
# A two-sided filter is flagged if past and future returns together give an R-squared above MIN_R2,
# and the future ones add more than MIN_FUTURE_R2 of it.
MIN_R2, MIN_FUTURE_R2 = 0.5, 0.15
# No real signal has this hit rate, even at its extremes.
MAX_HIT_RATE = 0.95
P_VALUE = 1e-7
# A column that changes on at most STEP_SHARE of bars is a step function. A slow real signal can
# correlate with returns over horizons beyond STEP_HORIZON after its steps.
STEP_SHARE, STEP_HORIZON = 0.55, 10
# Common resampling periods, longest first.
MONTHS, MINUTES = (12, 3, 1), (10_080, 1_440, 720, 480, 360, 240, 120, 60, 30, 15, 10, 5, 1)
ALIGNED_SHARE = 0.8  # the share of steps that must fall on period starts

_CACHE_SIZE = 4_096
_findings: dict[tuple[int, ...], str | None] = {}


def warn_of_leaks(bars: pd.DataFrame, columns: Iterable[str] | None = None) -> None:
    """Issue a `LeakWarning` for each suspect column. By default, check all extra columns."""
    if _warnings_are_ignored():
        return
    for name in bars.columns if columns is None else columns:
        if name not in OHLCV and (text := suspected_leak(bars, name)):
            warnings.warn(LeakWarning(text, column=name), stacklevel=3)


def _warnings_are_ignored() -> bool:
    """Whether all `LeakWarning`s are filtered out, as in a run that has already checked."""
    for action, message, category, module, line in warnings.filters:
        if issubclass(LeakWarning, category):
            if action != "ignore":
                return False
            if not (message or module or line):
                return True
    return False


def suspected_leak(bars: pd.DataFrame, column: str) -> str | None:
    """A message that says why `column` shows look-ahead bias, or None if it does not."""
    if len(bars) < MIN_BARS:
        return None
    bars = with_positive_prices(bars)
    values, opening, close = (
        np.ascontiguousarray(bars[name], float) for name in (column, "open", "close")
    )
    # Cached by content, since every env and every fold repeats the check.
    parts = (values, opening, close, np.ascontiguousarray(bars.index.asi8))
    key = (len(bars), *(zlib.crc32(part.data) for part in parts))
    reason = _findings.get(key, "")
    if reason == "":
        with np.errstate(all="ignore"):
            reason = _reason(np.where(np.isfinite(values), values, np.nan), opening, close, bars)
        if len(_findings) >= _CACHE_SIZE:
            _findings.clear()
        _findings[key] = reason
    return reason and (
        f"column {column!r} seems to know the future: {reason}. It would give a result that "
        "cannot be earned. Check how it is shifted."
    )


def _reason(
    values: np.ndarray, opening: np.ndarray, close: np.ndarray, bars: pd.DataFrame
) -> str | None:
    if reason := _check_resample(values, np.log(close), bars.index):
        return reason
    known = np.flatnonzero(~np.isnan(values))
    if len(known) < MIN_BARS:
        return None
    rows = slice(max(known[0], known[-1] - BARS_CHECKED), known[-1] + 2)
    values, returns = values[rows], _Returns(opening[rows], close[rows])
    # Differencing exposes a future price or a centred average. Dividing by the close would too, but
    # any slow level over the close correlates spuriously with future returns.
    change = np.diff(values, prepend=np.nan)
    for form in (values, change, np.diff(change, prepend=np.nan)):
        scores = _centred_ranks(form)
        if scores.any() and (reason := returns.check_shift(scores) or returns.check_window(scores)):
            return reason
    return returns.check_hit_rate(values) or returns.check_steps(change)


class _Returns:
    """Past and future returns at each bar, and the tests of a column against them."""

    def __init__(self, opening: np.ndarray, close: np.ndarray) -> None:
        self.count, logs = len(close), np.log(close)
        self.horizons = [h for h in HORIZONS if 20 * h <= self.count] or [1]
        self.returns = _winsorized(np.diff(logs, prepend=logs[0]))
        past = [_window_sum(self.returns, -h, 0) for h in self.horizons]
        self.past = _basis(np.column_stack([np.ones(self.count), *past]))
        # Row t is the residual of bar t + 1's return, regressed on the returns up to t.
        self.innovations = _residual(self.past, _window_sum(self.returns, 0, 1))
        self.body = _residual(self.past, _window_sum(_winsorized(logs - np.log(opening)), 0, 1))

    @cached_property
    def future(self) -> np.ndarray:
        sums = [_window_sum(self.returns, 0, h) for h in self.horizons]
        return _residual(self.past, np.column_stack(sums))

    def check_shift(self, scores: np.ndarray) -> str | None:
        """Test for a negative shift: rank cross-correlation with single future returns."""
        size, max_lag = fft.next_fast_len(2 * self.count), min(MAX_SHIFT, self.count // 4)
        spectrum = fft.rfft(scores, size).conj()
        for target, lags in ((self.innovations, max_lag), (self.body, 1)):
            target = _centred_ranks(target)
            found = fft.irfft(spectrum * fft.rfft(target, size), size)[:lags]
            found = np.nan_to_num(found / math.sqrt((scores @ scores) * (target @ target)))
            lag = int(np.abs(found).argmax())
            # Ties, as on bars that do not move, are no evidence.
            count = min(int(np.count_nonzero(np.diff(each))) for each in (scores, target))
            z_score = math.atanh(min(abs(found[lag]), 0.95)) * math.sqrt(max(count - 3, 0))
            if abs(found[lag]) > CORRELATION and z_score > STANDARD_ERRORS:
                which = f"return {lag + 1} bars later" if lag else "next bar's return"
                return f"its rank correlation with the {which} is {found[lag]:.2f}"
        return None

    def check_window(self, scores: np.ndarray) -> str | None:
        """Test for a centred window: partial correlation with multi-bar future returns."""
        own, total = _residual(self.past, scores), scores @ scores
        past_r2 = 1 - own @ own / total
        for horizon, future in zip(self.horizons, self.future.T, strict=True):
            correlation = _cosine(own, future)
            added = correlation**2 * (1 - past_r2)
            two_sided = added > MIN_FUTURE_R2 and past_r2 + added > MIN_R2
            if not two_sided and (horizon > SHORT_HORIZON or abs(correlation) <= CORRELATION):
                continue
            if self._has_significant_profit(own, horizon):
                return (
                    "beyond what earlier returns explain, its correlation with the "
                    f"{_next_return(horizon)} is {correlation:.2f}"
                )
        return None

    def check_steps(self, change: np.ndarray) -> str | None:
        """Test for a step function that changes just before the move that explains it.

        Only the bars with a step are used: a signal that is one bar early leaks on no others.
        """
        sides = np.sign(np.nan_to_num(change))
        steps = np.flatnonzero(sides)
        if not 0 < len(steps) <= STEP_SHARE * self.count:
            return None
        for horizon, future in zip(self.horizons, self.future.T, strict=True):
            if horizon > STEP_HORIZON:
                break
            correlation = _cosine(sides[steps], future[steps])
            if abs(correlation) > CORRELATION and self._has_significant_profit(sides, horizon):
                return (
                    f"on the {len(steps):,} bars where it changes, the direction's correlation "
                    f"with the {_next_return(horizon)} is {correlation:.2f}"
                )
        return None

    def _has_significant_profit(self, values: np.ndarray, horizon: int) -> bool:
        """Whether trading `values` over the horizon has a significant profit or loss.

        The t-test is on per-bar profits, which are uncorrelated, unlike overlapping returns.
        """
        gains = _window_sum(values, -horizon, 0) * self.innovations
        return bool(abs(gains.sum()) > STANDARD_ERRORS * math.sqrt(gains @ gains))

    def check_hit_rate(self, values: np.ndarray) -> str | None:
        """Test for a label: a binomial test of the hit rate at the column's extremes."""
        low, middle, high = np.nanquantile(values, [0.02, 0.5, 0.98])
        moved = _window_sum(self.returns, 0, 1) != 0
        rising = np.mean(self.innovations[moved] > 0) if moved.any() else 0.5
        for side in ((values >= high) & (values > middle), (values <= low) & (values < middle)):
            signs = self.innovations[side & moved] > 0
            for right, rate in ((signs.sum(), rising), ((~signs).sum(), 1 - rising)):
                p_value = special.bdtrc(int(right) - 1, len(signs), rate)
                if right >= MAX_HIT_RATE * len(signs) > 0 and p_value < P_VALUE:
                    return (
                        f"its extremes call the next bar's direction {right} times in {len(signs)}"
                    )
        return None


def _check_resample(values: np.ndarray, logs: np.ndarray, index: pd.DatetimeIndex) -> str | None:
    """Test for a forward-filled resample: a step predicts the rest of its own period."""
    filled = pd.Series(values).ffill().to_numpy()
    steps = np.flatnonzero(np.abs(np.diff(filled)) > 0) + 1
    if not 5 <= len(steps) <= STEP_SHARE * np.count_nonzero(~np.isnan(filled)):
        return None
    for starts in _period_starts(index, steps):
        starts = starts[(starts >= steps[0]) & (starts <= steps[-1])][-BARS_CHECKED:]
        at, ends = starts[:-1], starts[1:] - 1
        if len(at) < 5:
            continue
        own = [pd.Series(filled[at]).shift(lag).to_numpy() for lag in range(3)]
        known = [logs[at] - logs[at - 1], np.diff(logs[at - 1], prepend=np.nan)]
        # If a period is labelled by its last day, only that day leaks, so try short horizons.
        length = int((ends - at).max())
        for horizon in {length, *(h for h in HORIZONS if h < length)} - {0}:
            rest = logs[np.minimum(at + horizon, ends)] - logs[at]
            for depth in (1, 2, 3):
                if correlation := _partial_correlation(rest, own[:depth], known[:depth]):
                    return (
                        "it steps at the start of a period, and its correlation with the return "
                        f"later in that period is {correlation:.2f}, as after a resample that "
                        "is filled forward"
                    )
    return None


def _period_starts(index: pd.DatetimeIndex, steps: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the first rows of the longest periods whose starts hold nearly all the steps.

    Steps that prices trigger, as a trend follower's, are no evidence: there the return causes the
    end of the period.
    """
    if (stride := int(np.gcd.reduce(np.diff(steps)))) > 1:
        yield np.arange(steps[0], len(index), stride)
    # The resampling may have been in local time or in UTC.
    for times in (index.tz_localize(None), *([index.tz_convert(None)] if index.tz else [])):
        for periods in _periods(times.to_numpy(), steps):
            is_start = np.r_[False, periods[1:] != periods[:-1]]
            if is_start[steps].mean() >= ALIGNED_SHARE:
                yield np.flatnonzero(is_start)
                return
            if is_start.mean() > 0.5:
                break


def _periods(times: np.ndarray, steps: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each bar's period number, for each period length short enough to fit the steps."""
    minutes = times.astype("datetime64[m]").astype(np.int64)
    step_minutes = (minutes[-1] - minutes[0]) / len(steps) / ALIGNED_SHARE
    for months in MONTHS:
        for labelled_by_end in (0, 1) if step_minutes > months * 40_000 else ():
            days = times.astype("datetime64[D]") + labelled_by_end
            yield days.astype("datetime64[M]").astype(np.int64) // months
    for length in MINUTES:
        if step_minutes > length:
            yield (minutes - np.bincount(minutes[steps] % length).argmax()) // length


def _partial_correlation(
    target: np.ndarray, own: list[np.ndarray], known: list[np.ndarray]
) -> float:
    """The partial correlation of `target` with `own` given `known`. 0 unless significant."""
    table = np.column_stack([target, *own, *known])
    table = table[~np.isnan(table).any(axis=1)]
    freedom = len(table) - table.shape[1]
    if freedom < 2:
        return 0.0
    table = table - np.median(table, axis=0)
    # Outliers are downweighted by whole rows, which keeps an exact linear relation exact.
    usual = np.abs(table).mean(axis=0)
    table = table / np.where(usual > 0, usual, 1.0)
    weights = 1 / np.maximum(np.abs(table).max(axis=1, keepdims=True) / 3, 1)
    table = np.hstack([table, np.ones_like(weights)]) * weights
    rest = _residual(_basis(table[:, 1 + len(own) :]), table[:, : 1 + len(own)])
    before, after = rest[:, 0], _residual(_basis(rest[:, 1:]), rest[:, 0])
    left = after @ after / (before @ before)
    unlikely = special.betainc(freedom / 2, len(own) / 2, left) < P_VALUE
    return math.sqrt(1 - left) if unlikely and 1 - left > CORRELATION**2 else 0.0


def _next_return(horizon: int) -> str:
    return "next bar's return" if horizon == 1 else f"next {horizon} bars' return"


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Centred ranks, with 0 for a missing value."""
    ranks = pd.Series(values).rank()
    return (ranks - ranks.mean()).fillna(0.0).to_numpy()


def _winsorized(returns: np.ndarray) -> np.ndarray:
    limit = 6 * np.abs(returns[returns != 0]).mean() if returns.any() else 0.0
    return returns.clip(-limit, limit)


def _window_sum(values: np.ndarray, after: int, through: int) -> np.ndarray:
    """For each row t, the sum of the rows from t + after + 1 to t + through that exist."""
    totals, ends = np.r_[0.0, values.cumsum()], np.arange(1, len(values) + 1)
    return totals.take(ends + through, mode="clip") - totals.take(ends + after, mode="clip")


def _basis(columns: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the columns' span."""
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes > 1e-10 * max(sizes[0], 1.0)]


def _residual(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.nan_to_num(first @ second / np.sqrt((first @ first) * (second @ second))))
