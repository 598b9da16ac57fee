"""Whether the last bar is, by the clock, the latest one that has closed."""

from __future__ import annotations

import pandas as pd

from fox_agent.experiment.joining import spacing_of

# The share of gaps that count as usual: weekends and nights do, and most holidays do not.
_USUAL = 0.95
# A gap is a hole if it is this many times the longest known, which leaves room for a holiday.
_HOLE = 2


def now() -> pd.Timestamp:
    """In this machine's zone."""
    return pd.Timestamp(pd.Timestamp.now().to_pydatetime().astimezone())


def doubts(name: str, last: pd.Timestamp, history: pd.DatetimeIndex) -> list[str]:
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


def holes(name: str, latest: pd.DatetimeIndex, history: pd.DatetimeIndex) -> list[str]:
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
