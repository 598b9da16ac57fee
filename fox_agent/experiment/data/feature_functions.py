"""Features that a user gives as functions of the bars, and that become extra columns."""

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
from fox_agent.experiment.data.new_bars import joined
from fox_agent.experiment.data.pruning import WithheldError, copied, pruned, watching
from fox_agent.experiment.data.sources import Source
from fox_agent.experiment.data.user_code import Function, naming_columns
from fox_agent.experiment.messages import Message, describe, option
from fox_agent.experiment.store.layout import FUNCTIONS
from fox_agent.io import checksums

# A value has settled once it is within this many of its column's standard deviations.
_SETTLED = 1e-3
_PROBES, _BARS_PROBED, _BARS_COMPARED = 5, 100_000, 1_000
_SHORT_HISTORIES = (1, 16, 256)


@dataclass(frozen=True)
class Derived:
    """A run's feature functions. Holding this runs none of their code.

    Attributes:
        history: For each by name, the bars that its latest value depends on, or None for all.
        code: The functions, packed, or the file that holds them.
    """

    history: dict[str, int | None] = field(default_factory=dict)
    code: bytes | Path = b""

    @classmethod
    def add_to(cls, series: dict[str, pd.DataFrame], functions: Mapping[str, Function]) -> Derived:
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
        return cls({name: _history(each, longest, name) for name, each in stored.items()}, code)

    def packed(self) -> bytes:
        if isinstance(self.code, bytes):
            return self.code
        if not self.code.is_file():
            raise MissingFileError(f"{self.code} is missing: restore it, or train again")
        return checksums.verified(self.code).read_bytes()

    def repacked(
        self, own: Mapping[str, pd.DataFrame], new: Mapping[str, pd.DataFrame], source: Source
    ) -> Derived:
        """For a new run of this user's, whose bars are ``new``."""
        if not self.history:
            return self
        plain = [bars.drop(columns=list(self.history)) for bars in new.values()]
        return Derived(self.history, _packed(self.functions(own, source), plain))

    def functions(self, own: Mapping[str, pd.DataFrame], source: Source) -> dict[str, Function]:
        """The stored functions, or the source's in their place, if they answer as they did."""
        given = source.functions
        if unknown := given.keys() - self.history.keys():
            raise InvalidInputError(f"the run has no feature function {min(unknown)!r}")
        found = dict(given)
        if self.history.keys() - given.keys():
            path = self.code if isinstance(self.code, Path) else Path(FUNCTIONS)
            found = user_code.unpack(self.packed(), path, source.trust) | found
        bars = max(own.values(), key=len)
        for name in self.history:
            early = bars.iloc[: int(bars[name].notna().argmax()) + _BARS_COMPARED]
            now = _column(found[name], early.drop(columns=list(self.history)), name)
            if not _agree(now, early[name].to_numpy(), _spread(early[name].to_numpy())):
                raise InvalidInputError(
                    f"the feature {name!r} no longer gives the values that the agent was trained "
                    "on: restore the function, and the libraries and files that it uses, or train "
                    "again"
                )
        return {name: found[name] for name in self.history}

    def add_to_new(
        self,
        series: dict[str, pd.DataFrame],
        own: Mapping[str, pd.DataFrame],
        source: Source,
    ) -> list[str]:
        """Add the columns to other bars, after the run's ``own`` where they go on from those.

        Returns:
            Cautions about values that may not be the ones that a longer history would give.
        """
        functions, cautions = self.functions(own, source), []
        for key, bars in series.items() if functions else ():
            whole = next(
                (j for each in own.values() if (j := joined(each, bars)) is not None), None
            )
            for name, needed in self.history.items() if whole is None else ():
                if needed is None:
                    cautions.append(
                        f"the feature {name!r} depends on all earlier bars, and {key} does not go "
                        "on from the run's, so its values may not be like those of training"
                    )
                if len(bars) < (needed := needed or min(map(len, own.values()))):
                    raise InvalidInputError(
                        f"the feature {name!r} needs {needed:,} bars of history, and {key} has "
                        f"{len(bars):,}: give a longer one, or one that overlaps the run's own bars"
                    )
            whole = bars if whole is None else whole
            series[key] = _with_columns(whole, functions).iloc[-len(bars) :]
        return cautions


def _packed(functions: Mapping[str, Function], series: Collection[pd.DataFrame]) -> bytes:
    """The functions, each with only what it uses on ``series``."""
    first = next(iter(series))

    def prune(name: str, function: Function) -> Function:
        whole = copied(function)
        expected = [_column(whole, bars, name) for bars in series]

        def is_same(copy: Function) -> bool:
            for bars, values in zip(series, expected, strict=True):
                if not _agree(_column(copy, bars, name), values, _spread(values)):
                    return False
            for count in _SHORT_HISTORIES:  # They may take other branches, and may well fail.
                with suppress(Exception), watching():
                    copy(first.iloc[:count].copy())
            return True

        return pruned(name, function, is_same, first.columns)

    return user_code.pack(functions, prune)


def _with_columns(
    bars: pd.DataFrame, functions: Mapping[str, Function], check: bool = False
) -> pd.DataFrame:
    return bars.assign(**{n: _column(each, bars, n, check) for n, each in functions.items()})


def _column(function: Function, bars: pd.DataFrame, name: str, check: bool = False) -> np.ndarray:
    label = f"the feature {name!r}"

    def aligned(part: pd.DataFrame) -> np.ndarray:
        with watching():
            return _aligned(function(part), part.index, label)

    try:
        with naming_columns(label, bars.columns):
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


def _aligned(answer: Any, index: pd.DatetimeIndex, label: str) -> np.ndarray:
    """Other times than the bars' would show a function that reads bars it was not given."""
    advice = f"{label} must give one number for each of the bars that it is given"
    if isinstance(getattr(answer, "index", None), pd.DatetimeIndex):
        if not answer.index.equals(index):
            if not answer.index.isin(index).all() or answer.index.has_duplicates:
                raise InvalidInputError(f"{advice}, and gave values for other times")
            answer = answer.reindex(index)
        answer = answer.to_numpy(float, na_value=np.nan)
    values = np.asarray(answer, float)
    if values.shape not in ((len(index),), (len(index), 1)):
        raise InvalidInputError(f"{advice}, and gave shape {values.shape} for {len(index):,} bars")
    return values.reshape(-1)


def _history(function: Function, bars: pd.DataFrame, name: str) -> int | None:
    """Found by trying shorter and shorter histories, each ending at several bars."""
    whole, most = _column(function, bars, name), len(bars) // 2
    spread, stops = _spread(whole), np.linspace(len(bars) * 3 // 4, len(bars), _PROBES).astype(int)

    def is_enough(count: int) -> bool:
        try:
            last = [_column(function, bars.iloc[stop - count : stop], name)[-1] for stop in stops]
        except InvalidInputError:
            return False
        return _agree(np.array(last), whole[stops - 1], spread)

    enough = 1
    while not is_enough(enough):
        if enough >= most:
            return None
        enough = min(2 * enough, most)
    return bisect.bisect_left(range(enough), True, lo=enough // 2 + 1, key=is_enough)


def _spread(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.std()) if len(known) else 0.0


def _agree(first: np.ndarray, second: np.ndarray, spread: float) -> bool:
    return np.allclose(first, second, rtol=1e-9, atol=_SETTLED * spread, equal_nan=True)
