"""Put a run's own bars in front of newer ones of the same instrument."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError

# Shares of the price: between two copies of one feed, and from a close to the next bar's open.
_SAME_PRICES, _LARGEST_JUMP = 1e-3, 0.1
# A rescaled copy's ratio to the original varies by less than this share of what its prices do.
_ROUNDING = 0.1
_PRICES = ["open", "high", "low", "close"]

# The share of gaps that count as usual: weekends and nights do, and most holidays do not.
_USUAL = 0.95
# A gap is a hole if it is this many times the longest known, which leaves room for a holiday.
_HOLE = 2

# A column with more gaps than this share has taught the agent what a gap means.
_SPARSE = 0.05
# Values differ if they are this many of their column's standard deviations apart.
_DIFFERENT = 0.1
_FEWEST_VALUES = 20


def spacing_of(index: pd.DatetimeIndex) -> pd.Timedelta:
    return (index[1:] - index[:-1]).median()


def apart(prices: pd.Series, others: pd.Series) -> pd.Series:
    """How far they differ, as a share of the others, wherever both are known."""
    return ((prices - others) / others).abs().dropna()


def joined(own: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame | None:
    """``bars`` after the earlier ones of ``own``, or None if they do not go on from those.

    A dividend or a split rescales the whole of an adjusted history, and ``own`` then follows suit.
    """
    if own.index.tz is not None:
        own = own.tz_convert(bars.index.tz)
    own = _rescaled(own, bars)
    differences = apart(bars["close"], own["close"].reindex(bars.index))
    if len(differences):
        follows = differences.median() < _SAME_PRICES
    else:
        gap, last = bars.index[0] - own.index[-1], own["close"].iloc[-1]
        is_next = pd.Timedelta(0) < gap < 1.5 * spacing_of(own.index)
        follows = is_next and abs(bars["open"].iloc[0] - last) <= _LARGEST_JUMP * abs(last)
    if not follows:
        return None
    return pd.concat([own.loc[own.index < bars.index[0], bars.columns], bars])


def _rescaled(own: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame:
    """``own`` at the scale of ``bars``, if the bars that they share differ by one factor."""
    shared = own.index.intersection(bars.index)
    ours, theirs = (each.loc[shared, _PRICES].to_numpy() for each in (own, bars))
    if not len(shared) or (ours <= 0).any() or (theirs <= 0).any():
        return own
    factor = np.median(theirs / ours)
    noise = np.quantile(np.abs(np.log(theirs / ours / factor)), 0.75)
    if noise >= _ROUNDING * min(np.log(ours).std(), abs(np.log(factor))) or noise > _SAME_PRICES:
        return own
    volumes = (bars.loc[shared, "volume"] / own.loc[shared, "volume"]).dropna()
    shares = volumes.median() if len(volumes) and 0 < volumes.median() < np.inf else 1.0
    return own.assign(**own[_PRICES] * factor, volume=own["volume"] * shares)


def _check_spacing(name: str, index: pd.DatetimeIndex, own: Mapping[str, pd.DataFrame]) -> None:
    """Against the run's series of that name, or else the one that is most alike."""
    if len(index) < 2:
        return
    theirs = spacing_of(index)
    trained = (spacing_of(own[each].index) for each in ([name] if name in own else own))
    ours = min(trained, key=lambda each: max(each / theirs, theirs / each))
    if not 2 / 3 < theirs / ours < 3 / 2:
        raise InvalidInputError(
            f"{name} has a bar every {_in_words(theirs)}, but the run was trained on one every "
            f"{_in_words(ours)}"
        )


def _in_words(spacing: pd.Timedelta) -> str:
    seconds = spacing.total_seconds()
    units = {"day": 86_400, "hour": 3_600, "minute": 60}
    unit = next((unit for unit, length in units.items() if seconds >= length), "second")
    count = seconds / units.get(unit, 1)
    return unit if count == 1 else f"{count:g} {unit}s"


def now() -> pd.Timestamp:
    """In this machine's zone."""
    return pd.Timestamp(pd.Timestamp.now().to_pydatetime().astimezone())


def staleness_warnings(name: str, last: pd.Timestamp, history: pd.DatetimeIndex) -> list[str]:
    """A bar's time is taken as its start. ``history`` shows when the market is shut."""
    moment, length = now(), spacing_of(history)
    # A time without a zone may be this machine's or UTC.
    clocks = [moment] if last.tz else [moment.tz_localize(None), moment.tz_convert(None)]
    age = min(clock - last for clock in clocks)
    if age < length:
        return [
            f"the last bar of {name} may not have closed: it starts at {last}, and would last "
            f"until {last + length}. If it is still forming, leave it out"
        ]
    if age >= _usual_gap(last, history) + length:
        return [f"{name} is old: it ends at {last}, and a later bar should have closed by now"]
    return []


def gap_warnings(name: str, latest: pd.DatetimeIndex, history: pd.DatetimeIndex) -> list[str]:
    """Whether bars are missing among the ``latest``, as when a feed was down."""
    gaps = latest[1:] - latest[:-1]
    if not len(gaps) or gaps.max() <= _HOLE * (history[1:] - history[:-1]).max():
        return []
    row = gaps.argmax()
    return [
        f"{name} has no bars between {latest[row]} and {latest[row + 1]}, and the features take "
        "that for one bar's move: fill them in"
    ]


def _usual_gap(last: pd.Timestamp, history: pd.DatetimeIndex) -> pd.Timedelta:
    """The time to the next bar, after bars at that time of the week, or failing that of the day."""
    gaps, starts = pd.Series(history[1:] - history[:-1]), history[:-1]
    if last.tz:
        last = last.tz_convert(history.tz)
    same_time = (starts.hour == last.hour) & (starts.minute == last.minute)
    alike = (gaps[same_time & (starts.day_of_week == last.day_of_week)], gaps[same_time], gaps)
    return next(each for each in alike if len(each)).quantile(_USUAL, interpolation="higher")


def is_sparse(column: pd.Series) -> bool:
    """Whether it has many gaps after its first value."""
    known = np.isfinite(column.to_numpy())
    return bool(1 - known[known.argmax() :].mean() > _SPARSE)


def column_warnings(
    name: str, bars: pd.DataFrame, own: Collection[pd.DataFrame], columns: Sequence[str]
) -> Iterator[str]:
    """``own`` are the run's series, of which ``bars`` may go on from one."""
    if not columns:
        return
    same = next((each for each in own if joined(each, bars) is not None), None)
    history = max(own, key=len) if same is None else same
    for column in columns:
        values, trained = _finite(bars[column]), pd.concat(_finite(each[column]) for each in own)
        newer = bars[column][bars.index > history.index[-1]]
        apart = (values - history[column].reindex(values.index)).abs().dropna()
        differs = apart > _DIFFERENT * _finite(history[column]).std()
        if len(newer) and _finite(newer).empty and not is_sparse(history[column]):
            yield f"{name} has no value of {column!r} from {newer.index[0]} on"
        elif same is not None and len(apart) >= _FEWEST_VALUES and differs.mean() > 0.5:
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
