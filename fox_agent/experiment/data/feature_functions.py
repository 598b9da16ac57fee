"""Features that a user supplies as functions of the bars. Each becomes an extra column."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError, MissingFileError, Refusal
from fox_agent.evaluation.checks.lookahead import checked_values
from fox_agent.experiment.data import user_code
from fox_agent.experiment.data.new_bars import with_history
from fox_agent.experiment.data.pruning import WithheldError, copied, pruned, tracking_withheld
from fox_agent.experiment.data.sources import RunSource
from fox_agent.experiment.data.user_code import Function, missing_column_errors
from fox_agent.experiment.messages import Message, describe, option
from fox_agent.experiment.store.layout import FUNCTIONS
from fox_agent.io import checksums

# Two values agree if they are within this many of their column's standard deviations.
_TOLERANCE = 1e-3
_PROBES, _BARS_PROBED, _BARS_COMPARED = 5, 100_000, 1_000
_SHORT_HISTORIES = (1, 16, 256)


@dataclass(frozen=True)
class FeatureFunctions:
    """A run's feature functions, still pickled: creating this object runs none of their code.

    Attributes:
        history: For each function by name, how many bars its latest value depends on. None is all
            of them.
        code: The content of functions.pkl, or its path.
    """

    history: dict[str, int | None] = field(default_factory=dict)
    code: bytes | Path = b""

    @classmethod
    def add_to(
        cls, series: dict[str, pd.DataFrame], functions: Mapping[str, Function]
    ) -> FeatureFunctions:
        """Check the functions, and add their columns to each of ``series``."""
        if not functions:
            return cls()
        plain = dict(series)
        first = next(iter(plain.values()))
        taken = {"time", "date", *(column.lower() for column in first.columns)}
        for name in functions:
            if name.lower() in taken or not name.strip():
                raise InvalidInputError(f"the bars have a column {name!r}: rename that feature")
        # The stored copies are the ones that run, so that what cannot be stored fails now.
        code = _packed(functions, plain.values())
        stored = user_code.unpack(code, Path(FUNCTIONS), trusted=True)
        for key, bars in plain.items():
            series[key] = _with_columns(bars, stored, check=True)
        longest = max(plain.values(), key=len).iloc[:_BARS_PROBED]
        return cls(
            {name: _history_needed(each, longest, name) for name, each in stored.items()}, code
        )

    def packed(self) -> bytes:
        if isinstance(self.code, bytes):
            return self.code
        if not self.code.is_file():
            raise MissingFileError(f"{self.code} is missing: restore it, or train again")
        return checksums.verified(self.code).read_bytes()

    def repacked(
        self,
        original: Mapping[str, pd.DataFrame],
        new: Mapping[str, pd.DataFrame],
        source: RunSource,
    ) -> FeatureFunctions:
        """A copy for a new run on the bars ``new``, pruned and signed by this user."""
        if not self.history:
            return self
        plain = [bars.drop(columns=list(self.history)) for bars in new.values()]
        return FeatureFunctions(self.history, _packed(self.load(original, source), plain))

    def load(self, original: Mapping[str, pd.DataFrame], source: RunSource) -> dict[str, Function]:
        """Load the functions, and check that they still reproduce their columns in ``original``.

        A function that ``source`` supplies replaces the stored one of that name.
        """
        given = source.functions
        if unknown := given.keys() - self.history.keys():
            raise InvalidInputError(f"the run has no feature function {min(unknown)!r}")
        found = dict(given)
        if self.history.keys() - given.keys():
            path = self.code if isinstance(self.code, Path) else Path(FUNCTIONS)
            found = user_code.unpack(self.packed(), path, source.trust) | found
        bars = max(original.values(), key=len)
        for name in self.history:
            early = bars.iloc[: int(bars[name].notna().argmax()) + _BARS_COMPARED]
            now = _column(found[name], early.drop(columns=list(self.history)), name)
            if not _agree(now, early[name].to_numpy(), _std(early[name].to_numpy())):
                raise InvalidInputError(
                    f"the feature {name!r} no longer gives the values that the agent was trained "
                    "on: restore the function, and the libraries and files that it uses, or train "
                    "again"
                )
        return {name: found[name] for name in self.history}

    def add_to_new(
        self,
        series: dict[str, pd.DataFrame],
        original: Mapping[str, pd.DataFrame],
        source: RunSource,
    ) -> list[str]:
        """Add the feature columns to new ``series``, in place.

        A series that continues one of the run's ``original`` gets that as its history.

        Returns:
            Warnings about values that a longer history might change.
        """
        functions, warnings = self.load(original, source), []
        for key, bars in series.items() if functions else ():
            full = next(
                (j for each in original.values() if (j := with_history(each, bars)) is not None),
                None,
            )
            for name, needed in self.history.items() if full is None else ():
                if needed is None:
                    warnings.append(
                        f"the feature {name!r} depends on all earlier bars, and {key} does not "
                        "continue the run's, so its values may not be like those of training"
                    )
                if len(bars) < (needed := needed or min(map(len, original.values()))):
                    raise InvalidInputError(
                        f"the feature {name!r} needs {needed:,} bars of history, and {key} has "
                        f"{len(bars):,}: give a longer one, or one that overlaps the run's own bars"
                    )
            full = bars if full is None else full
            series[key] = _with_columns(full, functions).iloc[-len(bars) :]
        return warnings


def _packed(functions: Mapping[str, Function], series: Collection[pd.DataFrame]) -> bytes:
    """Pickle the functions, each pruned to the state that it uses on ``series``."""
    first = next(iter(series))

    def prune(name: str, function: Function) -> Function:
        full = copied(function)
        expected = [_column(full, bars, name) for bars in series]

        def is_same(copy: Function) -> bool:
            for bars, values in zip(series, expected, strict=True):
                if not _agree(_column(copy, bars, name), values, _std(values)):
                    return False
            for count in _SHORT_HISTORIES:  # They may take other branches, and may well fail.
                with suppress(Exception), tracking_withheld():
                    copy(first.iloc[:count].copy())
            return True

        return pruned(name, function, is_same, first.columns)

    return user_code.pack(functions, prune)


def _with_columns(
    bars: pd.DataFrame, functions: Mapping[str, Function], check: bool = False
) -> pd.DataFrame:
    return bars.assign(**{n: _column(each, bars, n, check) for n, each in functions.items()})


def _column(function: Function, bars: pd.DataFrame, name: str, check: bool = False) -> np.ndarray:
    """Call a feature on ``bars``, and with ``check`` test it for look-ahead bias."""
    label = f"the feature {name!r}"

    def aligned(part: pd.DataFrame) -> np.ndarray:
        with tracking_withheld():
            return _aligned(function(part), part.index, label)

    try:
        with missing_column_errors(label, bars.columns):
            values = checked_values(aligned, bars, label)[:, 0] if check else aligned(bars.copy())
    except Refusal:
        raise
    except WithheldError as error:
        problem = f"{label} needs {error}, which was not stored, since it went unused in training"
        advice = Message(": give the function again as ", option("features"))
        raise InvalidInputError(Message(problem, advice)) from None
    except Exception as error:
        raise InvalidInputError(Message(f"{label} failed: ", describe(error))) from error
    return np.where(np.isfinite(values), values, np.nan)


def _aligned(output: Any, index: pd.DatetimeIndex, label: str) -> np.ndarray:
    """A feature's output as an array on ``index``. Other times mean that it read other bars."""
    advice = f"{label} must give one number for each of the bars that it is given"
    if isinstance(getattr(output, "index", None), pd.DatetimeIndex):
        if not output.index.equals(index):
            if not output.index.isin(index).all() or output.index.has_duplicates:
                raise InvalidInputError(f"{advice}, and gave values for other times")
            output = output.reindex(index)
        output = output.to_numpy(float, na_value=np.nan)
    values = np.asarray(output, float)
    if values.shape not in ((len(index),), (len(index), 1)):
        raise InvalidInputError(f"{advice}, and gave shape {values.shape} for {len(index):,} bars")
    return values.reshape(-1)


def _history_needed(function: Function, bars: pd.DataFrame, name: str) -> int | None:
    """How many bars the function's latest value depends on, or None for all.

    It is found by bisection on the length of the history, at several end points.
    """
    full, most = _column(function, bars, name), len(bars) // 2
    std, stops = _std(full), np.linspace(len(bars) * 3 // 4, len(bars), _PROBES).astype(int)

    def is_enough(count: int) -> bool:
        try:
            last = [_column(function, bars.iloc[stop - count : stop], name)[-1] for stop in stops]
        except InvalidInputError:
            return False
        return _agree(np.array(last), full[stops - 1], std)

    enough = 1
    while not is_enough(enough):
        if enough >= most:
            return None
        enough = min(2 * enough, most)
    return bisect.bisect_left(range(enough), True, lo=enough // 2 + 1, key=is_enough)


def _std(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.std()) if len(known) else 0.0


def _agree(first: np.ndarray, second: np.ndarray, std: float) -> bool:
    return np.allclose(first, second, rtol=1e-9, atol=_TOLERANCE * std, equal_nan=True)
