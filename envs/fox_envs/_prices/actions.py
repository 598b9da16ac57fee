"""Columns of corporate actions: what they hold, and whether the prices are yet to be adjusted.

Vendors list dividends and splits beside raw prices and beside adjusted ones, so the gaps decide.
"""

import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Option
from fox_envs._prices.notes import columns_option
from fox_envs._prices.numbers import read_numbers
from fox_envs._prices.payments import distinct_payments, on_bars
from fox_envs._prices.splits import log_gaps
from fox_envs._prices.table import Table

# A log-likelihood ratio of this size outweighs what a vendor's column names suggest.
DECISIVE = 4.0
# A change of the adjustment factor beyond this is a split. One below the other is rounding.
SMALLEST_SPLIT, ROUNDING = math.log(1.2), 1e-4
_HIGHEST_STEADY_YIELD, _HIGHEST_USUAL_PAYMENT = 0.12, 0.03
_RATIO = r"(?i)^\s*(?P<new>[\d.,]+)\s*(?:[:/]|-?for-?)\s*(?P<old>[\d.,]+)\s*$"


def read_splits(
    table: Table, column: int, times: pd.DatetimeIndex, bars: pd.DataFrame, decimal: str
) -> np.ndarray:
    """Each bar's split ratio, or 1. All are 1 if the prices do not gap by them."""
    cells = table.columns[column]
    values = read_numbers(cells, decimal)[0]
    if pa.types.is_string(cells.type):
        parts = pc.extract_regex(cells, _RATIO)
        new, old = (read_numbers(pc.struct_field(parts, n), decimal)[0] for n in ("new", "old"))
        values = np.where(old > 0, new / np.where(old > 0, old, 1), values)
    logs = np.log(np.where((values > 0) & np.isfinite(values), values, np.nan))
    events = distinct_payments(logs, times, table.label(column))
    if len(events) > len(bars) / 2 and ((events != 0) & (events.diff() == 0)).any():
        events = events.diff().dropna()  # The factor is cumulative, or repeated through a day.
    logs, gaps = np.nan_to_num(on_bars(events, bars.index)), log_gaps(bars)
    # Some vendors write a 2-for-1 split as 0.5.
    sign = min((0, 1, -1), key=lambda sign: np.abs(gaps + sign * logs).sum())
    return np.exp(sign * logs)


def read_dividends(
    table: Table, column: int, times: pd.DatetimeIndex, bars: pd.DataFrame, decimal: str
) -> np.ndarray:
    """Each bar's dividend per share, on the first bar of its ex-date, or 0."""
    amounts, unreadable = read_numbers(table.columns[column], decimal)
    if (bad := unreadable | (amounts < 0) | np.isinf(amounts)).any():
        raise not_dividends(table, column, f"has no amount on {table.where(bad)}")
    paid = distinct_payments(amounts, times, table.label(column))
    paid = paid[paid > 0]
    # A merge by date repeats a dividend on each of that day's bars.
    paid = paid[~pd.MultiIndex.from_arrays([paid.index.date, paid]).duplicated()]
    return np.nan_to_num(on_bars(paid, bars.index))


def steps_of_factor(factors: pd.Series, bars: pd.DataFrame) -> np.ndarray:
    """The log of what an adjustment factor adds to each bar's return."""
    logs = np.log(factors.where(factors > 0))
    own = logs.fillna(0).to_numpy()
    # A factor is cumulative, or is 1 on all but the ex-dates. It multiplies prices, or divides.
    not_one = np.abs(own) > ROUNDING
    is_cumulative = (not_one[1:] & not_one[:-1]).any()
    steps = logs.ffill().diff().fillna(0).to_numpy() if is_cumulative else own
    splits = np.abs(steps) > SMALLEST_SPLIT
    return steps * np.sign(-log_gaps(bars)[splits] @ steps[splits] if splits.any() else steps.sum())


def steps_of_returns(returns: pd.Series, bars: pd.DataFrame) -> np.ndarray:
    """The log of what total returns add to the closes' own. CRSP's -66 to -99 mean "missing"."""
    moves = np.log(bars["close"].where(bars["close"] > 0)).diff()
    steps = (np.log1p(returns.where(returns > -1)) - moves).fillna(0).to_numpy()
    return np.where(np.abs(steps) > ROUNDING, steps, 0.0)


def are_actions(steps: np.ndarray, bars: pd.DataFrame) -> bool:
    """Whether each step is a payment or closes a split's gap, as few do in other units."""
    gaps, splits = log_gaps(bars), np.abs(steps) > SMALLEST_SPLIT
    payments = np.where(splits | (np.abs(steps) <= ROUNDING), 0, steps)
    return bool(
        (np.abs(gaps + steps) < np.abs(gaps))[splits].all()
        and (payments >= 0).all()
        and np.median(payments) < _HIGHEST_USUAL_PAYMENT
        and not is_yearly_rate(payments, bars.index)
    )


def follows_close(closes: pd.DataFrame) -> bool:
    """Whether the adjusted close moves with the raw one, as a flag or a factor does not."""
    moves = np.log(closes).diff().dropna().query("raw != 0")
    return bool(
        (moves["adjusted"] - moves["raw"]).abs().median() < 0.9 * moves["raw"].abs().median()
    )


def is_yearly_rate(yields: np.ndarray, index: pd.DatetimeIndex) -> bool:
    """Whether a column is a trailing dividend or one filled forward, and no list of payments."""
    years = (index[-1] - index[0]) / pd.Timedelta(365.25, "D")
    is_dense = np.count_nonzero(yields) > max(len(np.unique(index.date)) / 2, 3)
    return bool(is_dense and yields.sum() > _HIGHEST_STEADY_YIELD * years)


def evidence_of_drops(bars: pd.DataFrame, yields: np.ndarray) -> float:
    """The log-likelihood ratio of prices that drop by `yields` on ex-dates to adjusted ones."""
    gaps, paying = log_gaps(bars), yields > 0
    if paying.all() or not paying.any():
        return 0.0
    if not gaps[paying].any():  # The opens are copies of the closes before them.
        gaps = log_gaps(bars.assign(open=bars["close"]))
    # Student's t with 4 degrees of freedom, so that one day's news does not decide.
    scale = max(1.4826 * np.median(np.abs(gaps[~paying])), 1e-4)
    as_adjusted, as_raw = gaps[paying], gaps[paying] - np.log1p(-yields[paying])
    surprise = [np.log1p((each / scale) ** 2 / 4).sum() for each in (as_adjusted, as_raw)]
    return float(2.5 * (surprise[0] - surprise[1]))


def not_dividends(table: Table, column: int, problem: str) -> BarsError:
    return BarsError(
        f"{table.label(column)} {problem}. Give each dividend per share once, on its ex-date, or "
        "leave the column out with ",
        columns_option({"dividend": None}),
        ", or take the prices as written with ",
        Option("adjust", "False"),
    )
