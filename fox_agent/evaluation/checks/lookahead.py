"""Whether a function of bars looks ahead: on fewer bars, it must give the same past values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError

# Most cuts lie within this many bars of the function's first move, where a call costs little.
_NEAR = 4_000
_NEAR_CUTS, _FAR_CUTS = 12, 1
# Matrix products round differently in batches of different sizes.
_ROUNDING = 1e-6


class LookAheadError(InvalidInputError):
    """The value that `name` gave for the bar at `time` changed when later bars were removed."""

    def __init__(self, name: str, time: Any, whole: float, last: Any, cut: float) -> None:
        super().__init__(
            f"{name} looks ahead: its value at {time} is {whole:.6g} on all the bars, and "
            f"{cut:.6g} on those up to {last}. Look for a negative shift, a centred window, "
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
        focus: The first row whose value will be used. Some cuts are made from there on.

    Returns:
        float64 (bars, columns), with NaN for a bar that the function left out.

    Raises:
        LookAheadError: If a past value depends on later bars.
    """
    whole = _rows(function(bars.copy()), bars.index, name)
    failures = []
    cuts = _cuts(whole, bars, focus)
    for last in cuts:
        part = bars.iloc[: last + 1]
        try:
            answer = function(part.copy())
        except Exception as error:  # It may need more history than an early cut leaves.
            failures.append(error)
            continue
        if 2 * last < len(bars) and _reaches(answer, bars.index[-1]):
            raise InvalidInputError(
                f"{name} gives values for bars that it was not given, so it cannot be checked for "
                "looking ahead: compute it from its argument, not from a table outside it"
            )
        cut = _rows(answer, part.index, name)
        if (place := _first_difference(whole[: last + 1], cut)) is None:
            continue
        if _first_difference(cut, _rows(function(part.copy()), part.index, name)) is not None:
            raise InvalidInputError(
                f"{name} gives different values each time on the same bars, so it cannot be "
                "checked for looking ahead: seed what is random, and keep no state between calls"
            )
        seen = cut[place] if cut.shape[1] == whole.shape[1] else np.nan
        raise LookAheadError(name, bars.index[place[0]], whole[place], part.index[-1], seen)
    if cuts and len(failures) == len(cuts):
        raise InvalidInputError(
            f"{name} fails when later bars are removed ({failures[-1]!r}), so it cannot be "
            "checked for looking ahead: compute it from the bars that it is given"
        ) from failures[-1]
    return whole


def _reaches(answer: Any, time: pd.Timestamp) -> bool:
    index = getattr(answer, "index", None)
    return isinstance(index, pd.DatetimeIndex) and time in index


def _rows(answer: Any, index: pd.DatetimeIndex, name: str) -> np.ndarray:
    timed = isinstance(getattr(answer, "index", None), pd.DatetimeIndex)
    try:
        if timed and not answer.index.equals(index):
            if len(answer) and not answer.index.isin(index).any():
                raise ValueError("none of its times is a bar's")
            answer = answer.reindex(index)
        if isinstance(answer, pd.Series | pd.DataFrame):
            answer = answer.to_numpy(float, na_value=np.nan)
        values = np.asarray(answer, float)
        if values.ndim not in (1, 2) or len(values) != len(index):
            raise ValueError(f"it has shape {values.shape}, for {len(index):,} bars")
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"{name} must give a number for each bar, as a Series on the bars' index: {error}"
        ) from None
    return values.reshape(len(index), -1)


def _cuts(values: np.ndarray, bars: pd.DataFrame, focus: int) -> list[int]:
    """The last rows of the truncated calls.

    A leak shows at the last row, and often only where it has just moved the value, as a rare
    signal or a coarser period's does, or where an input is missing. So cuts go there first.
    """
    same = (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
    moves = np.flatnonzero(~same.all(axis=1)) + 1
    near = (moves[0] if len(moves) else 0) + _NEAR
    holes = np.flatnonzero(bars.iloc[:near].isna().any(axis=1))
    groups = [
        (moves[moves < near], _NEAR_CUTS),
        (moves[moves < near] - 1, _NEAR_CUTS // 2),
        (holes, _NEAR_CUTS // 2),
        (np.arange(min(near, len(bars))), _NEAR_CUTS // 2),
        (moves[moves >= near], _FAR_CUTS),
        (moves[moves >= focus], _NEAR_CUTS // 2 if focus else 0),
    ]
    # A column that seldom moves would otherwise be lost among those that always do.
    if values.shape[1] > 1:
        groups += [(np.flatnonzero(~column[:near]) + 1, 2) for column in same.T]
    generator = np.random.default_rng(0)
    cuts = {1, *moves[:1].tolist()}
    for rows, count in groups:
        cuts.update(generator.choice(rows, min(count, len(rows)), replace=False).tolist())
    return sorted(row for row in cuts if row < len(bars) - 1)


def _first_difference(whole: np.ndarray, cut: np.ndarray) -> tuple[int, int] | None:
    if whole.shape != cut.shape:
        return len(whole) - 1, 0
    if np.array_equal(whole, cut, equal_nan=True):
        return None
    size = np.abs(np.where(np.isfinite(whole), whole, 0.0)).mean(axis=0)
    differs = ~np.isclose(cut, whole, rtol=_ROUNDING, atol=_ROUNDING * size, equal_nan=True)
    if not differs.any():
        return None
    return divmod(int(differs.argmax()), whole.shape[1])
