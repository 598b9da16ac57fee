"""Splits and dividends: parsing their columns, and finding their traces in the prices.

Vendors list them beside both raw and adjusted prices, so the close-to-open gaps decide whether to
apply them. A gap that matches a split with no record is reported.
"""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Note, Option, Part
from fox_envs._prices.columns.numbers import read_numbers
from fox_envs._prices.funding import distinct_payments, on_bars
from fox_envs._prices.notes import Notes, columns_option, counted
from fox_envs._prices.options import Options
from fox_envs._prices.table import Table
from fox_envs._prices.times.zones import first_bar_at

# A log-likelihood ratio of this size outweighs what a vendor's column names suggest.
DECISIVE = 4.0
# A log change of the adjustment factor above SMALLEST_SPLIT is a split. Below ROUNDING it is noise.
SMALLEST_SPLIT, ROUNDING = math.log(1.2), 1e-4
_MAX_YEARLY_YIELD, _MAX_MEDIAN_PAYMENT = 0.12, 0.03
_RATIO = r"(?i)^\s*(?P<new>[\d.,]+)\s*(?:[:/]|-?for-?)\s*(?P<old>[\d.,]+)\s*$"

# Price ratios that get a warning: for a gap (the smallest common split is 3-for-2), and close to
# close.
SPLIT_GAP, SPLIT_MOVE = 1.42, 1.9
_COMMON_RATIOS = np.array([*range(2, 11), 12, 15, 20, 25, 30, 40, 50, 100, 200, 500, 1000])
# The price also moves over a split: by up to 4 standard deviations of a gap, within these bounds.
_TOLERANCE = (0.06, 0.1)
# A split's gap is at least _OUTLIER times the mean move of the _NEIGHBOURS bars on each side, and
# none of them reverses it. This excludes the ticks of a penny stock.
_OUTLIER, _NEIGHBOURS = 6, 20
# With fewer bars the typical move is unknown, so a split-like gap only warns.
_MIN_BARS = 6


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
    """Each bar's log adjustment, from a column of adjustment factors."""
    logs = np.log(factors.where(factors > 0))
    own = logs.fillna(0).to_numpy()
    # A factor is cumulative, or is 1 on all but the ex-dates. It multiplies prices, or divides.
    not_one = np.abs(own) > ROUNDING
    is_cumulative = (not_one[1:] & not_one[:-1]).any()
    steps = logs.ffill().diff().fillna(0).to_numpy() if is_cumulative else own
    splits = np.abs(steps) > SMALLEST_SPLIT
    return steps * np.sign(-log_gaps(bars)[splits] @ steps[splits] if splits.any() else steps.sum())


def steps_of_returns(returns: pd.Series, bars: pd.DataFrame) -> np.ndarray:
    """Each bar's log total return less its price return. CRSP's -66 to -99 are missing."""
    moves = np.log(bars["close"].where(bars["close"] > 0)).diff()
    steps = (np.log1p(returns.where(returns > -1)) - moves).fillna(0).to_numpy()
    return np.where(np.abs(steps) > ROUNDING, steps, 0.0)


def are_actions(steps: np.ndarray, bars: pd.DataFrame) -> bool:
    """Whether every step is a plausible dividend or offsets a split's gap."""
    gaps, splits = log_gaps(bars), np.abs(steps) > SMALLEST_SPLIT
    payments = np.where(splits | (np.abs(steps) <= ROUNDING), 0, steps)
    return bool(
        (np.abs(gaps + steps) < np.abs(gaps))[splits].all()
        and (payments >= 0).all()
        and np.median(payments) < _MAX_MEDIAN_PAYMENT
        and not is_yearly_rate(payments, bars.index)
    )


def follows_close(closes: pd.DataFrame) -> bool:
    """Whether the column moves with the raw close, which a flag or a factor would not."""
    moves = np.log(closes).diff().dropna().query("raw != 0")
    return bool(
        (moves["adjusted"] - moves["raw"]).abs().median() < 0.9 * moves["raw"].abs().median()
    )


def is_yearly_rate(yields: np.ndarray, index: pd.DatetimeIndex) -> bool:
    """Whether a column is a trailing or forward-filled dividend, not single payments."""
    years = (index[-1] - index[0]) / pd.Timedelta(365.25, "D")
    is_dense = np.count_nonzero(yields) > max(len(np.unique(index.date)) / 2, 3)
    return bool(is_dense and yields.sum() > _MAX_YEARLY_YIELD * years)


def raw_price_log_odds(bars: pd.DataFrame, yields: np.ndarray) -> float:
    """The log-likelihood ratio of raw prices (dropping on ex-dates) to adjusted ones."""
    gaps, paying = log_gaps(bars), yields > 0
    if paying.all() or not paying.any():
        return 0.0
    if not gaps[paying].any():  # The opens are copies of the closes before them.
        gaps = log_gaps(bars.assign(open=bars["close"]))
    # Gaps are modelled as Student's t with 4 degrees of freedom, for robustness to outliers.
    scale = max(1.4826 * np.median(np.abs(gaps[~paying])), 1e-4)
    as_adjusted, as_raw = gaps[paying], gaps[paying] - np.log1p(-yields[paying])
    neg_log_likelihood = [np.log1p((each / scale) ** 2 / 4).sum() for each in (as_adjusted, as_raw)]
    return float(2.5 * (neg_log_likelihood[0] - neg_log_likelihood[1]))


def not_dividends(table: Table, column: int, problem: str) -> BarsError:
    return BarsError(
        f"{table.label(column)} {problem}. Give each dividend per share once, on its ex-date, or "
        "leave the column out with ",
        columns_option({"dividend": None}),
        ", or take the prices as written with ",
        Option("adjust", "False"),
    )


def log_gaps(bars: pd.DataFrame) -> np.ndarray:
    """Each bar's log return from the last close to its open. 0 where there is none."""
    with np.errstate(all="ignore"):
        gaps = np.log(bars["open"].to_numpy()[1:] / bars["close"].to_numpy()[:-1])
    return np.r_[0.0, np.nan_to_num(gaps, posinf=0.0, neginf=0.0)]


def matching_splits(bars: pd.DataFrame) -> dict[int, float]:
    """The ratio, by row, of each gap that matches a whole-number split. 1-for-10 is 0.1."""
    gaps, found = log_gaps(bars), {}
    if not len(large := np.flatnonzero(np.abs(gaps) > math.log(2) - _TOLERANCE[1])):
        return {}
    tolerance = np.clip(4 * 1.4826 * np.median(np.abs(gaps)), *_TOLERANCE)
    moves = np.abs(np.diff(np.log(bars["close"].to_numpy()), prepend=np.nan))
    for row in large.tolist():
        near, size = slice(max(row - _NEIGHBOURS, 0), row + _NEIGHBOURS + 1), abs(gaps[row])
        mean_move = (np.nansum(moves[near]) - moves[row]) / (2 * _NEIGHBOURS)
        if size < _OUTLIER * mean_move or (np.abs(gaps[near] + gaps[row]) < tolerance).any():
            continue
        usual = int(_COMMON_RATIOS[np.abs(np.log(_COMMON_RATIOS) - size).argmin()])
        for ratio in (usual, round(math.exp(size))):
            if abs(math.log(ratio) - size) <= tolerance:
                found[row] = ratio if gaps[row] < 0 else 1 / ratio
                break
    return found


def stated_splits(
    bars: pd.DataFrame, splits: Mapping[str, float], notes: Notes
) -> tuple[dict[int, float], list[int]]:
    """Resolve `splits=`: the split ratios by row, and the rows declared to be real moves.

    A ratio applies only where the prices gap by it. So one `splits=` serves all the assets of a
    portfolio, and a later download that is already adjusted is left alone.
    """
    if not splits:
        return {}, []
    gaps, ratios, real = log_gaps(bars), {}, []
    for date, ratio in splits.items():
        day = pd.Timestamp(date).tz_localize(None).normalize()
        first, end = (first_bar_at(bars.index, day + pd.Timedelta(days, "D")) for days in (0, 1))
        rows = np.arange(max(first, 1), min(max(end, first + 1), len(bars)))
        if ratio == 1:
            real += rows.tolist()
        elif len(rows):
            misses = np.abs(gaps[rows] + math.log(ratio))
            if misses.min() < min(abs(math.log(ratio)) / 2, 2 * _TOLERANCE[1]):
                ratios[int(rows[misses.argmin()])] = ratio
            else:
                notes.info(
                    f"the price does not gap by {ratio:g} on {date}, so it has no such split"
                )
    return ratios, real


def warn_of_jumps(bars: pd.DataFrame, real: np.ndarray, options: Options, notes: Notes) -> None:
    """Warn of jumps outside the rows marked `real`. One that matches a split stops a run."""
    opening, close = bars["open"].to_numpy(), bars["close"].to_numpy()
    gapped = np.abs(log_gaps(bars)) > math.log(SPLIT_GAP)
    moved = np.r_[False, np.abs(np.diff(np.log(close))) > math.log(SPLIT_MOVE)]
    if not len(jumps := np.flatnonzero((gapped | moved) & ~real)):
        return
    splits = {row: ratio for row, ratio in matching_splits(bars).items() if not real[row]}
    rows = list(splits) or jumps.tolist()
    row = rows[0]
    before, after = close[row - 1], opening[row] if gapped[row] else close[row]
    more = f" ({counted(len(rows), 'such jump')} in all)" if len(rows) > 1 else ""
    jump = f"the price jumps from {before:g} to {after:g} at {bars.index[row]}{more}, which "

    def option(ratios: Mapping[int, float]) -> Option:
        dates = {f"{bars.index[at]:%Y-%m-%d}": ratio for at, ratio in ratios.items()}
        dates = {**options.stated_splits, **dates}
        return Option("splits", "{" + ", ".join(f'"{d}": {r:.10g}' for d, r in dates.items()) + "}")

    ratio = splits.get(row) or _nearest_half(before / after)
    fixes: list[Part] = ["If it was a split, set ", option(splits or {row: ratio})]
    fixes += [", and if it was a real move, ", option(dict.fromkeys(rows, 1))]
    if splits and options.adjust is not False and len(bars) >= _MIN_BARS:
        parts = (
            f"{jump}matches a {_in_words(ratio)} split, and nothing adjusts for it. ",
            *fixes,
            ". ",
            Option("splits", '"auto"'),
            " adjusts for every such gap, and ",
            Option("adjust", "False"),
            " takes all prices as written",
        )
        notes.entries.append(Note(parts, notes.source, is_warning=True, stops_run=True))
    else:
        notes.warn(
            f"{jump}looks like an unadjusted {_in_words(ratio)} split or a bad value. ", *fixes
        )


def _nearest_half(ratio: float) -> float:
    return round(2 * ratio) / 2 if ratio > 1 else 2 / round(2 / ratio)


def _in_words(ratio: float) -> str:
    size = round(2 * max(ratio, 1 / ratio))
    new, old = (size, 2) if size % 2 else (size // 2, 1)
    return f"{new}-for-{old}" if ratio > 1 else f"{old}-for-{new}"
