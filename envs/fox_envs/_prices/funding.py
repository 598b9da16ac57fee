"""Funding rates: assigning payments to bars, and checking their units."""

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError, Option
from fox_envs._prices.notes import Notes, counted
from fox_envs._prices.vocabulary import OHLCV

# The `attrs` key that lists the extra columns which lost values to dropped or resampled rows.
INCOMPLETE = "incomplete_columns"
LARGEST_RATE = 0.1
# The pattern checks need at least this many payments.
_MIN_PAYMENTS = 10
# Annualised limits. Exchanges' base rate is 0.01% per 8 hours, or 11% a year. A real rate is
# constant only at that level, and reaches 30 times it only in a brief squeeze. The same rate
# written in percent is 100 times as large.
_MAX_CONSTANT_RATE, _MAX_MEDIAN_RATE = 0.2, 3.0
_HOURS_PER_YEAR = 365.25 * 24

# An exchange may stamp a payment this long after the start of its bar.
_LATENESS_US = 30 * 10**6


def funding_rates(bars: pd.DataFrame, column: str) -> np.ndarray:
    """Each bar's validated rate, or 0. Pass all the bars: the checks are weaker on a slice."""
    option = Option("funding", repr(column))
    if column not in bars or column in OHLCV:
        raise BarsError(
            f"funding must name a column of rates, and the bars have {', '.join(map(str, bars))}. "
            "Load it with ",
            option,
        )
    if column in bars.attrs.get(INCOMPLETE, ()):
        raise BarsError(
            f"{column!r} was loaded as a plain extra column, and lost payments when rows were "
            "dropped or resampled: load the source again with ",
            option,
        )
    _check_units(rates := bars[column].fillna(0.0))
    return rates.to_numpy()


def funding_on_bars(
    rates: np.ndarray, times: pd.DatetimeIndex, starts: pd.DatetimeIndex, column: str, notes: Notes
) -> np.ndarray:
    """Assign the `rates` of all rows, even dropped ones, to the bars at `starts`."""
    payments = distinct_payments(rates, times, f"column {column!r}")
    _check_units(payments.reindex(times.unique().sort_values(), fill_value=0.0))
    if moved := int((payments[~payments.index.isin(starts)] != 0).sum()):
        notes.info(
            f"moved {counted(moved, 'funding payment')} to the first bar from its time on, "
            "leaving out any before the first bar or after the start of the last"
        )
    return on_bars(payments, starts)


def loses_payments(amounts: np.ndarray, times: pd.DatetimeIndex, kept: pd.Series) -> bool:
    """Whether `kept`, a column's values on the remaining bars, lacks any of `amounts`."""
    try:
        whole = on_bars(distinct_payments(amounts, times, ""), kept.index)
    except BarsError:
        return True
    return not np.array_equal(np.nan_to_num(whole), np.nan_to_num(kept))


def _check_units(column: pd.Series) -> None:
    """Raise if the rates seem to be in percent, annualised or forward-filled."""
    rates, times = column.to_numpy(), column.index
    as_shares = "give each payment as a share, such as 0.0001 for 0.01%"
    if (too_large := np.abs(rates) > LARGEST_RATE).any():
        raise BarsError(
            f"the funding rate at {times[too_large.argmax()]} is {rates[too_large][0]:g}, "
            f"beyond the limit of {LARGEST_RATE:g}: {as_shares}"
        )
    paid = np.flatnonzero(rates)
    if len(paid) < _MIN_PAYMENTS:
        return
    hours = times.as_unit("us").asi8 / 3.6e9
    median, interval = np.median(np.abs(rates[paid])), np.median(np.diff(hours[paid]))
    yearly = median * _HOURS_PER_YEAR / interval
    # Small rates of both signs cancel, and so say little of their unit.
    is_percent = yearly > _MAX_MEDIAN_RATE and (
        median > 0.0025 or abs(np.sign(rates[paid]).mean()) > 0.5
    )
    if _is_forward_filled(rates, hours, interval, yearly) and not (is_percent and median > 0.001):
        raise BarsError(
            "the funding rate repeats from bar to bar, as an 8-hour rate does when it is filled "
            f"forward, so each payment would be charged many times ({yearly:,.0%} a year): keep "
            "each on the bar where it is paid, with 0 or nothing on the others"
        )
    if is_percent:
        raise BarsError(
            f"the median funding rate is {median:g}, or {yearly:,.0%} a year, so the rates seem to "
            f"be in percent or annualised: {as_shares}. If they are shares, and these bars are "
            "all of one squeeze, give a longer history"
        )


def _is_forward_filled(
    rates: np.ndarray, hours: np.ndarray, interval: float, yearly: float
) -> bool:
    if interval > 20:  # An overnight rate is paid every day, and seldom changes.
        return False
    changes = np.flatnonzero(np.diff(rates)) + 1
    # The runs of one rate, less the first and the last, which may be cut short.
    paid = rates[changes[:-1]] != 0
    lengths, durations = np.diff(changes)[paid], np.diff(hours[changes])[paid]
    if len(lengths) >= 3 and (lengths > 1).mean() > 0.9 and durations.min() <= 24:
        return True
    repeats = np.count_nonzero(rates[1:][rates[1:] == rates[:-1]]) / np.count_nonzero(rates)
    return bool(interval < 7 and repeats > 0.5 and yearly > _MAX_CONSTANT_RATE)


def distinct_payments(amounts: np.ndarray, times: pd.DatetimeIndex, label: str) -> pd.Series:
    """The non-missing amounts sorted by time, with duplicate rows counted once."""
    payments = pd.Series(amounts, times).dropna().sort_index(kind="stable")
    if payments.index.is_unique:
        return payments
    paid = payments[payments != 0].groupby(level=0).agg(["min", "max"])
    if len(twice := paid[paid["min"] != paid["max"]]):
        time, one, other = next(twice.itertuples())
        raise BarsError(
            f"{label} has two payments at {time}, {one:g} and {other:g}: remove one, or give "
            "each its own time"
        )
    return paid["min"].reindex(payments.index.unique(), fill_value=0.0)


def on_bars(payments: pd.Series, starts: pd.DatetimeIndex) -> np.ndarray:
    """Sum each payment into the first bar that starts at or after it. NaN where there is none.

    Payments before the first bar are left out, as are those after the last has started.
    """
    times, bars = payments.index.asi8, starts.asi8
    lateness = min(_LATENESS_US, np.diff(bars).min() // 4) if len(bars) > 1 else _LATENESS_US
    rows = np.where(times < bars[0], -1, bars.searchsorted(times - lateness))
    return payments.groupby(rows).sum().reindex(range(len(bars))).to_numpy()
