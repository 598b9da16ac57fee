"""Splits that nothing in a file records: finding them by their gaps, and applying `splits=`."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fox_envs._errors import Note, Option, Part
from fox_envs._prices.notes import Notes, counted
from fox_envs._prices.options import Options
from fox_envs._prices.zones import first_at

# The smallest common split is 3 for 2. A move within one bar has to be larger to be doubted.
SPLIT_GAP, SPLIT_MOVE = 1.42, 1.9
_USUAL_RATIOS = np.array([*range(2, 11), 12, 15, 20, 25, 30, 40, 50, 100, 200, 500, 1000])
# The price also moves over a split: by up to 4 standard deviations of a gap, within these bounds.
_TOLERANCE = (0.06, 0.1)
# A split's gap is this many times the mean move of its neighbours on each side, none of which
# undoes it. The ticks of a penny stock are not.
_OUTLIER, _NEIGHBOURS = 6, 20
# Fewer bars do not show what move is usual.
_FEWEST_BARS = 6


def log_gaps(bars: pd.DataFrame) -> np.ndarray:
    """Each bar's log return from the last close to its open. 0 where there is none."""
    with np.errstate(all="ignore"):
        gaps = np.log(bars["open"].to_numpy()[1:] / bars["close"].to_numpy()[:-1])
    return np.r_[0.0, np.nan_to_num(gaps, posinf=0.0, neginf=0.0)]


def matching_splits(bars: pd.DataFrame) -> dict[int, float]:
    """By row, the ratio of each gap that matches a split of 2 or more. 1-for-10 is 0.1."""
    gaps, found = log_gaps(bars), {}
    if not len(large := np.flatnonzero(np.abs(gaps) > math.log(2) - _TOLERANCE[1])):
        return {}
    tolerance = np.clip(4 * 1.4826 * np.median(np.abs(gaps)), *_TOLERANCE)
    moves = np.abs(np.diff(np.log(bars["close"].to_numpy()), prepend=np.nan))
    for row in large.tolist():
        near, size = slice(max(row - _NEIGHBOURS, 0), row + _NEIGHBOURS + 1), abs(gaps[row])
        usual_move = (np.nansum(moves[near]) - moves[row]) / (2 * _NEIGHBOURS)
        if size < _OUTLIER * usual_move or (np.abs(gaps[near] + gaps[row]) < tolerance).any():
            continue
        usual = int(_USUAL_RATIOS[np.abs(np.log(_USUAL_RATIOS) - size).argmin()])
        for ratio in (usual, round(math.exp(size))):
            if abs(math.log(ratio) - size) <= tolerance:
                found[row] = ratio if gaps[row] < 0 else 1 / ratio
                break
    return found


def stated_splits(
    bars: pd.DataFrame, splits: Mapping[str, float], notes: Notes
) -> tuple[dict[int, float], list[int]]:
    """The splits' ratios by row, and the rows whose gaps are said to be real moves.

    A ratio applies only where the prices gap by it. So one `splits=` serves all the assets of a
    portfolio, and a later download that is already adjusted is left alone.
    """
    if not splits:
        return {}, []
    gaps, ratios, real = log_gaps(bars), {}, []
    for date, ratio in splits.items():
        day = pd.Timestamp(date).tz_localize(None).normalize()
        first, end = (first_at(bars.index, day + pd.Timedelta(days, "D")) for days in (0, 1))
        rows = np.arange(max(first, 1), min(max(end, first + 1), len(bars)))
        if ratio == 1:
            real += rows.tolist()
        elif len(rows):
            misses = np.abs(gaps[rows] + math.log(ratio))
            if misses.min() < min(abs(math.log(ratio)) / 2, 2 * _TOLERANCE[1]):
                ratios[int(rows[misses.argmin()])] = ratio
            else:
                notes.say(f"the price does not gap by {ratio:g} on {date}, so it has no such split")
    return ratios, real


def doubt_jumps(bars: pd.DataFrame, real: np.ndarray, options: Options, notes: Notes) -> None:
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
    if splits and options.adjust is not False and len(bars) >= _FEWEST_BARS:
        parts = (
            f"{jump}matches a {_in_words(ratio)} split, and nothing adjusts for it. ",
            *fixes,
            ". ",
            Option("splits", '"auto"'),
            " adjusts for every such gap, and ",
            Option("adjust", "False"),
            " takes all prices as written",
        )
        notes.taken.append(Note(parts, notes.source, is_warning=True, stops_run=True))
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
