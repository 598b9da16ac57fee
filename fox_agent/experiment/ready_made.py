"""Whether the ready-made columns of other bars are like those that an agent was trained on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from fox_agent.experiment.joining import joined

# A column with more gaps than this share has taught the agent what a gap means.
_SPARSE = 0.05
# Values differ if they are this many of their column's standard deviations apart.
_DIFFERENT = 0.1
_FEWEST_VALUES = 20


def is_sparse(column: pd.Series) -> bool:
    """Whether it has many gaps after its first value."""
    known = np.isfinite(column.to_numpy())
    return bool(1 - known[known.argmax() :].mean() > _SPARSE)


def doubts(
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
