"""Count the recipes that have been tested on the same bars, for the verdict to allow for.

Each folder of results notes its tests in tested.json, which outlives an overwritten run.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fox_agent.errors import InvalidInputError
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.config.schema import INCIDENTAL, SETTINGS
from fox_agent.experiment.messages import Message, caution
from fox_agent.experiment.store.folder import RUNS
from fox_agent.experiment.store.layout import EVALUATIONS, TESTED
from fox_agent.io import checksums

if TYPE_CHECKING:
    import pandas as pd

    from fox_agent.evaluation.splits import Period

# A test is known by a sample of its bars' returns, which neither a file's name, nor its format,
# its time zone or an adjustment for splits changes.
_SAMPLES, _MATCHES, _TOLERANCE = 64, 3, 1e-6
_NOT_THE_RECIPE = {*INCIDENTAL, "demo", "confidence", "initial_capital", "features"}
_LATER = (
    *("contract", "session", "funding", "cash_rate", "max_leverage", "impact", "portfolio"),
    *("max_gross", "max_net"),
)


def recipe_of(config: Config) -> dict[str, Any]:
    """A term that is not in use is left out, so that a recipe from before it is the same try."""
    unused = {name for name in _LATER if getattr(config.trading, name) == SETTINGS[name].default}
    return {n: v for n, v in config.values().items() if n not in _NOT_THE_RECIPE | unused}


@dataclass(frozen=True)
class Try:
    """One recipe's test. ``returns`` are each series' log returns in it, by seconds since 1970."""

    recipe: str
    returns: list[pd.Series]

    @classmethod
    def of(cls, recipe: dict[str, Any], series: Mapping[str, pd.DataFrame], period: Period) -> Try:
        """``recipe`` holds whatever shapes the result, as plain values."""
        from fox_envs._internal import above_zero

        returns = []
        for bars in series.values():
            moves = np.log(above_zero(bars)["close"]).diff().iloc[period.rows(bars.index)]
            moves = moves[moves.abs() > 10 * _TOLERANCE]
            returns.append(moves.set_axis(moves.index.as_unit("us").asi8 / 1e6))
        return cls(checksums.digest(recipe | {"first": period.first.timestamp()}), returns)

    def count(self, *folders: Path) -> int:
        """The recipes, this one included, tested on these bars near ``folders`` or under runs/."""
        return len({self.recipe, *(t["recipe"] for t in _nearby(folders) if self._shares_bars(t))})

    def record(self, folder: Path) -> None:
        samples = []
        for moves in self.returns:
            rows = np.unique(np.linspace(0, len(moves) - 1, min(_SAMPLES, len(moves))).astype(int))
            samples.append([moves.index[rows].tolist(), moves.iloc[rows].tolist()])
        _add(folder, [{"recipe": self.recipe, "samples": samples}])

    def _shares_bars(self, test: dict[str, Any]) -> bool:
        for times, theirs in test["samples"]:
            for moves in self.returns:
                if _matches(moves, np.array(times), np.array(theirs)):
                    return True
        return False


def keep_those_of_evaluations(folder: Path) -> None:
    """Note in a run's own file the tests of its evaluations, which are about to go with it."""
    paths = sorted(folder.glob(f"{EVALUATIONS}/*/{TESTED}"))
    _add(folder, [test for path in paths for test in _tests_in(path)])


def _add(folder: Path, tests: list[dict[str, Any]]) -> None:
    earlier = _tests_in(folder / TESTED) if tests else []
    if new := [test for test in tests if test not in earlier]:
        checksums.write_signed(folder / TESTED, {"tests": [*earlier, *new]})


def _matches(moves: pd.Series, times: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether most of their bars that fall in our test are ours, give or take a time zone."""
    ours, clock = moves.to_numpy(), moves.index.to_numpy()
    if not len(ours):
        return False
    inside = (clock[0] <= times) & (times <= clock[-1])
    lows, highs = (clock.searchsorted(times[inside] + hours * 3600) for hours in (-15, 15))
    exact = clock.searchsorted(times[inside])
    found = 0
    for low, high, row, value in zip(lows, highs, exact, theirs[inside], strict=True):
        # Among a day's many bars, only a return that agrees in every digit is no coincidence.
        found += bool(
            abs(ours[row] - value) < _TOLERANCE or (np.abs(ours[low:high] - value) < 1e-13).any()
        )
    return found >= _MATCHES and 2 * found > inside.sum()


def _nearby(folders: tuple[Path, ...]) -> Iterator[dict[str, Any]]:
    parents = {RUNS.resolve(), *(folder.resolve().parent for folder in folders)}
    for parent in parents:
        for pattern in (f"*/{TESTED}", f"*/{EVALUATIONS}/*/{TESTED}"):
            for path in parent.glob(pattern):
                yield from _tests_in(path)


def _tests_in(path: Path) -> list[dict[str, Any]]:
    try:
        return checksums.read_signed(path)["tests"] if path.exists() else []
    except (InvalidInputError, OSError):  # Another run's file must not cost this one its result.
        text = Message(f"{path} is damaged or unreadable, so its tests are not counted")
        caution(UserWarning(text))
        return []
