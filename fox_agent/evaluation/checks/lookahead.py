"""Detect look-ahead bias: on truncated bars, a causal function gives the same past values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError

# Most truncation points lie within this many bars of the first change in the function's value,
# where a call is cheap.
_NEAR = 4_000
_NEAR_CUTS, _FAR_CUTS = 12, 1
# Matrix products round differently in batches of different sizes.
_ROUNDING = 1e-6


class LookAheadError(InvalidInputError):
    """The value that `name` gave for the bar at `time` changed when later bars were removed."""

    def __init__(self, name: str, time: Any, full: float, last: Any, truncated: float) -> None:
        super().__init__(
            f"{name} looks ahead: its value at {time} is {full:.6g} on all the bars, and "
            f"{truncated:.6g} on those up to {last}. Look for a negative shift, a centred window, "
            "bfill or interpolate, a resample that is not shifted, or a mean, scale or rank "
            "taken over all bars"
        )
        self.name, self.time = name, time


def checked_values(
    function: Callable[[pd.DataFrame], Any], bars: pd.DataFrame, name: str, *, focus: int = 0
) -> np.ndarray:
    """The values of ``function(bars)``, once calls on truncated bars have agreed with them.

    Args:
        function: Gives a Series or DataFrame on the bars' times, or an array with a row per bar.
        bars: Each call gets a copy of them.
        name: What to call the function in a message, such as "the feature 'stretch'".
        focus: The first row whose value will be used. Some truncation points are drawn from there
            on.

    Returns:
        float64 (bars, columns), with NaN for a bar that the function left out.

    Raises:
        LookAheadError: If a past value depends on later bars.
    """
    full = _rows(function(bars.copy()), bars.index, name)
    failures = []
    cuts = _cuts(full, bars, focus)
    for last in cuts:
        part = bars.iloc[: last + 1]
        try:
            output = function(part.copy())
        except Exception as error:  # It may need more history than an early cut leaves.
            failures.append(error)
            continue
        if 2 * last < len(bars) and _reaches(output, bars.index[-1]):
            raise InvalidInputError(
                f"{name} gives values for bars that it was not given, so it cannot be checked for "
                "looking ahead: compute it from its argument, not from a table outside it"
            )
        truncated = _rows(output, part.index, name)
        if (cell := _first_difference(full[: last + 1], truncated)) is None:
            continue
        if _first_difference(truncated, _rows(function(part.copy()), part.index, name)) is not None:
            raise InvalidInputError(
                f"{name} gives different values each time on the same bars, so it cannot be "
                "checked for looking ahead: seed what is random, and keep no state between calls"
            )
        seen = truncated[cell] if truncated.shape[1] == full.shape[1] else np.nan
        raise LookAheadError(name, bars.index[cell[0]], full[cell], part.index[-1], seen)
    if cuts and len(failures) == len(cuts):
        raise InvalidInputError(
            f"{name} fails when later bars are removed ({failures[-1]!r}), so it cannot be "
            "checked for looking ahead: compute it from the bars that it is given"
        ) from failures[-1]
    return full


def _reaches(output: Any, time: pd.Timestamp) -> bool:
    """Whether ``output`` has a value at ``time``."""
    index = getattr(output, "index", None)
    return isinstance(index, pd.DatetimeIndex) and time in index


def _rows(output: Any, index: pd.DatetimeIndex, name: str) -> np.ndarray:
    """Convert a function's output to a float array (bars, columns) aligned with ``index``."""
    timed = isinstance(getattr(output, "index", None), pd.DatetimeIndex)
    try:
        if timed and not output.index.equals(index):
            if len(output) and not output.index.isin(index).any():
                raise ValueError("none of its times is a bar's")
            output = output.reindex(index)
        if isinstance(output, pd.Series | pd.DataFrame):
            output = output.to_numpy(float, na_value=np.nan)
        values = np.asarray(output, float)
        if values.ndim not in (1, 2) or len(values) != len(index):
            raise ValueError(f"it has shape {values.shape}, for {len(index):,} bars")
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"{name} must give a number for each bar, as a Series on the bars' index: {error}"
        ) from None
    return values.reshape(len(index), -1)


def _cuts(values: np.ndarray, bars: pd.DataFrame, focus: int) -> list[int]:
    """Choose the rows at which to truncate the bars.

    A leak shows in the last row of a truncated call. Often it shows only where the value has just
    changed, as with a rare signal or a resampled one, or where an input is missing. So such rows
    are sampled separately.
    """
    same = (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
    changes = np.flatnonzero(~same.all(axis=1)) + 1
    near = (changes[0] if len(changes) else 0) + _NEAR
    holes = np.flatnonzero(bars.iloc[:near].isna().any(axis=1))
    groups = [
        (changes[changes < near], _NEAR_CUTS),
        (changes[changes < near] - 1, _NEAR_CUTS // 2),
        (holes, _NEAR_CUTS // 2),
        (np.arange(min(near, len(bars))), _NEAR_CUTS // 2),
        (changes[changes >= near], _FAR_CUTS),
        (changes[changes >= focus], _NEAR_CUTS // 2 if focus else 0),
    ]
    # Sample each column too, or one that seldom changes would be swamped by the others.
    if values.shape[1] > 1:
        groups += [(np.flatnonzero(~column[:near]) + 1, 2) for column in same.T]
    generator = np.random.default_rng(0)
    cuts = {1, *changes[:1].tolist()}
    for rows, count in groups:
        cuts.update(generator.choice(rows, min(count, len(rows)), replace=False).tolist())
    return sorted(row for row in cuts if row < len(bars) - 1)


def _first_difference(full: np.ndarray, truncated: np.ndarray) -> tuple[int, int] | None:
    if full.shape != truncated.shape:
        return len(full) - 1, 0
    if np.array_equal(full, truncated, equal_nan=True):
        return None
    size = np.abs(np.where(np.isfinite(full), full, 0.0)).mean(axis=0)
    differs = ~np.isclose(truncated, full, rtol=_ROUNDING, atol=_ROUNDING * size, equal_nan=True)
    if not differs.any():
        return None
    return divmod(int(differs.argmax()), full.shape[1])
