"""Compare newer bars with a run's own: join the two, and warn of stale or inconsistent data."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError

# Relative price differences: between two copies of one feed, and from a close to the next open.
_SAME_PRICES, _MAX_JUMP = 1e-3, 0.1
# In a rescaled copy, the noise in the price ratio is below this fraction of the prices' spread.
_ROUNDING = 0.1
_PRICES = ["open", "high", "low", "close"]

# The quantile of the gaps between bars that is usual. It covers weekends and nights, but not most
# holidays.
_USUAL_GAP_QUANTILE = 0.95
# Bars are missing if a gap is this many times the longest in the run's, which allows a holiday.
_OUTAGE_FACTOR = 2

# A column is sparse if more than this share is missing, so the agent has seen it missing.
_SPARSE = 0.05
# Values differ if they are this many of their column's standard deviations apart.
_DIFFERENT = 0.1
_MIN_VALUES = 20


class SeriesWarning(NamedTuple):
    """A warning as the text before and after its series' name, so that equal ones can merge."""

    before: str
    after: str

    def about(self, name: str) -> str:
        return f"{self.before}{name} {self.after}"


def spacing_of(index: pd.DatetimeIndex) -> pd.Timedelta:
    """The median time between bars."""
    return (index[1:] - index[:-1]).median()


def relative_difference(prices: pd.Series, others: pd.Series) -> pd.Series:
    """The absolute relative difference from ``others``, wherever both have a value."""
    return ((prices - others) / others).abs().dropna()


def with_history(original: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame | None:
    """Prepend the run's ``original`` bars to ``bars``. None if ``bars`` do not continue them.

    A dividend or a split rescales a whole adjusted history, so ``original`` is rescaled to match.
    """
    if original.index.tz is not None:
        original = original.tz_convert(bars.index.tz)
    original = _rescaled(original, bars)
    differences = relative_difference(bars["close"], original["close"].reindex(bars.index))
    if len(differences):
        follows = differences.median() < _SAME_PRICES
    else:
        gap, last = bars.index[0] - original.index[-1], original["close"].iloc[-1]
        is_next = pd.Timedelta(0) < gap < 1.5 * spacing_of(original.index)
        follows = is_next and abs(bars["open"].iloc[0] - last) <= _MAX_JUMP * abs(last)
    if not follows:
        return None
    return pd.concat([original[original.index < bars.index[0]].reindex(columns=bars.columns), bars])


def _rescaled(original: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame:
    """``original`` at the scale of ``bars``, if the bars that they share differ by one factor."""
    shared = original.index.intersection(bars.index)
    ours, theirs = (each.loc[shared, _PRICES].to_numpy() for each in (original, bars))
    if not len(shared) or (ours <= 0).any() or (theirs <= 0).any():
        return original
    factor = np.median(theirs / ours)
    noise = np.quantile(np.abs(np.log(theirs / ours / factor)), 0.75)
    if noise >= _ROUNDING * min(np.log(ours).std(), abs(np.log(factor))) or noise > _SAME_PRICES:
        return original
    volumes = (bars.loc[shared, "volume"] / original.loc[shared, "volume"]).dropna()
    shares = volumes.median() if len(volumes) and 0 < volumes.median() < np.inf else 1.0
    return original.assign(**original[_PRICES] * factor, volume=original["volume"] * shares)


def check_spacing(name: str, index: pd.DatetimeIndex, original: Mapping[str, pd.DataFrame]) -> None:
    """Refuse a bar interval unlike that of the run's series of that name, or else its nearest."""
    if len(index) < 2:
        return
    theirs = spacing_of(index)
    trained = (
        spacing_of(original[each].index) for each in ([name] if name in original else original)
    )
    ours = min(trained, key=lambda each: max(each / theirs, theirs / each))
    if not 2 / 3 < theirs / ours < 3 / 2:
        raise InvalidInputError(
            f"{name} has a bar every {_format_interval(theirs)}, but the run was trained on "
            f"one every {_format_interval(ours)}"
        )


def _format_interval(spacing: pd.Timedelta) -> str:
    seconds = spacing.total_seconds()
    units = {"day": 86_400, "hour": 3_600, "minute": 60}
    unit = next((unit for unit, length in units.items() if seconds >= length), "second")
    count = seconds / units.get(unit, 1)
    return unit if count == 1 else f"{count:g} {unit}s"


def now() -> pd.Timestamp:
    """The current time in this machine's zone."""
    return pd.Timestamp(pd.Timestamp.now().to_pydatetime().astimezone())


def staleness_warnings(last: pd.Timestamp, history: pd.DatetimeIndex) -> list[SeriesWarning]:
    """Warn if the bar that starts at ``last`` is still open, or if a later one has closed.

    ``history`` has the run's own bar times, which show when the market is closed.
    """
    moment, length = now(), spacing_of(history)
    # A time without a zone may be this machine's or UTC.
    clocks = [moment] if last.tz else [moment.tz_localize(None), moment.tz_convert(None)]
    age = min(clock - last for clock in clocks)
    if age < length:
        text = (
            f"may not have closed: it starts at {last}, and would last until {last + length}. "
            "If it is still forming, leave it out"
        )
        return [SeriesWarning("the last bar of ", text)]
    if age >= _usual_gap(last, history) + length:
        text = f"is old: it ends at {last}, and a later bar should have closed by now"
        return [SeriesWarning("", text)]
    return []


def gap_warnings(latest: pd.DatetimeIndex, history: pd.DatetimeIndex) -> list[SeriesWarning]:
    """Warn if bars are missing among the ``latest``, as after a feed's outage."""
    gaps = latest[1:] - latest[:-1]
    if not len(gaps) or gaps.max() <= _OUTAGE_FACTOR * (history[1:] - history[:-1]).max():
        return []
    row = gaps.argmax()
    text = (
        f"has no bars between {latest[row]} and {latest[row + 1]}, and the features take that "
        "for one bar's move: fill them in"
    )
    return [SeriesWarning("", text)]


def _usual_gap(last: pd.Timestamp, history: pd.DatetimeIndex) -> pd.Timedelta:
    """The usual time to the next bar, at the same time of week as ``last`` or else of day."""
    gaps, starts = pd.Series(history[1:] - history[:-1]), history[:-1]
    if last.tz:
        last = last.tz_convert(history.tz)
    same_time = (starts.hour == last.hour) & (starts.minute == last.minute)
    alike = (gaps[same_time & (starts.day_of_week == last.day_of_week)], gaps[same_time], gaps)
    return next(each for each in alike if len(each)).quantile(
        _USUAL_GAP_QUANTILE, interpolation="higher"
    )


def is_sparse(column: pd.Series) -> bool:
    """Whether many values are missing after the first known one."""
    known = np.isfinite(column.to_numpy())
    return bool(1 - known[known.argmax() :].mean() > _SPARSE)


def column_warnings(
    name: str, bars: pd.DataFrame, original: Collection[pd.DataFrame], columns: Sequence[str]
) -> Iterator[str]:
    """Warn of extra columns that are missing, or unlike those in the run's series, ``original``."""
    if not columns:
        return
    same = next((each for each in original if with_history(each, bars) is not None), None)
    history = max(original, key=len) if same is None else same
    for column in columns:
        values, trained = (
            _finite(bars[column]),
            pd.concat(_finite(each[column]) for each in original),
        )
        newer = bars[column][bars.index > history.index[-1]]
        error = (values - history[column].reindex(values.index)).abs().dropna()
        differs = error > _DIFFERENT * _finite(history[column]).std()
        if len(newer) and _finite(newer).empty and not is_sparse(history[column]):
            yield f"{name} has no value of {column!r} from {newer.index[0]} on"
        elif same is not None and len(error) >= _MIN_VALUES and differs.mean() > 0.5:
            yield (
                f"{name} has other values of {column!r} than the run has for the same bars: "
                "compute it in the same way, with the same units and shift"
            )
        elif len(values) and not values.between(trained.min(), trained.max()).any():
            yield (
                f"every value of {column!r} in {name} lies outside the run's, which are from "
                f"{trained.min():.4g} to {trained.max():.4g}: check its units"
            )


def _finite(column: pd.Series) -> pd.Series:
    return column[np.isfinite(column)]
