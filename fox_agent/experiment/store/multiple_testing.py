"""Count the trials made on the same test bars, for the verdict's multiple-testing correction.

A *trial* is one recipe tested on a period, where a *recipe* is all that determines the orders. Each
results folder records its trials in tested.json, which survives an overwrite. A whole
hyperparameter search is one trial here, since only its winner sees the test period.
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
from fox_agent.experiment.messages import Message, warn
from fox_agent.experiment.store.folder import RUNS
from fox_agent.experiment.store.layout import EVALUATIONS, TESTED
from fox_agent.io import checksums

if TYPE_CHECKING:
    import pandas as pd

    from fox_agent.evaluation.splits import Period

# Test bars are fingerprinted by a sample of their returns, which does not depend on the file's
# name, format or time zone, or on an adjustment for splits.
_SAMPLES, _MATCHES, _TOLERANCE = 64, 3, 1e-6
_NOT_THE_RECIPE = {*INCIDENTAL, "demo", "confidence", "initial_capital", "features"}
_OMITTED_IF_DEFAULT = (
    *("contract", "session", "funding", "cash_rate", "max_leverage", "impact", "portfolio"),
    *("max_gross", "max_net", "splits", "exploration", "risk_aversion", "target_volatility"),
)
_HASHED_LAST = (
    *("robust_observations", "atom_source", "cut_returns", "adaptive_repeat", "per_signal"),
    *("counterfactual", "members", "eval_time_share", "replay_save_minutes"),
)
_REMOVED_DEFAULTS = {"robust_observations": True, "atom_source": "targets", "adaptive_repeat": True}


def recipe_of(config: Config) -> dict[str, Any]:
    """The settings that identify a trial.

    Their hash is stored, and depends on their names and order. If either changed, an earlier run
    would count as a second trial against itself. So a new setting belongs in `_OMITTED_IF_DEFAULT`,
    removed ones keep their defaults, and those that have moved keep their place in `_HASHED_LAST`.
    """
    values = config.values() | _REMOVED_DEFAULTS
    values["buffer_size"] = config.agent.for_envs(config.agent.num_envs or 1).buffer_size
    joint_actions, trading = values.pop("joint_actions"), config.trading
    if trading.bracket and not config.counterfactual and joint_actions is not False:
        values["joint_actions"] = True
    if trading.bracket or trading.reward == "shaped":  # For these, None once meant stepping.
        values["counterfactual"] = config.counterfactual or None
    unused = {name for name in _OMITTED_IF_DEFAULT if values[name] == SETTINGS[name].default}
    last = {name: values.pop(name) for name in _HASHED_LAST}
    return {n: v for n, v in values.items() if n not in _NOT_THE_RECIPE | unused} | last


@dataclass(frozen=True)
class Trial:
    """One recipe tested on one period.

    Attributes:
        recipe: A hash of the recipe and the period's start.
        returns: Each series' log returns in the period, indexed by Unix time.
        desk: The env's id at a desk, whose trials answer another question than those of direction.
    """

    recipe: str
    returns: list[pd.Series]
    desk: str = ""

    @classmethod
    def of(
        cls,
        recipe: dict[str, Any],
        series: Mapping[str, pd.DataFrame],
        period: Period,
        desk: str = "",
    ) -> Trial:
        """``recipe`` holds whatever determines the result, as JSON values."""
        from fox_envs._internal import with_positive_prices

        returns = []
        for bars in series.values():
            log_returns = (
                np.log(with_positive_prices(bars)["close"]).diff().iloc[period.rows(bars.index)]
            )
            log_returns = log_returns[log_returns.abs() > 10 * _TOLERANCE]
            returns.append(log_returns.set_axis(log_returns.index.as_unit("us").asi8 / 1e6))
        return cls(checksums.digest(recipe | {"first": period.first.timestamp()}), returns, desk)

    def count(self, *folders: Path) -> int:
        """Count the recipes, this one included, that have been tested on these bars.

        The runs under runs/ and the siblings of ``folders`` are searched.
        """
        alike = (t for t in _nearby_trials(folders) if t.get("desk", "") == self.desk)
        return len({self.recipe, *(t["recipe"] for t in alike if self._shares_bars(t))})

    def record(self, folder: Path) -> None:
        """Add this trial to the folder's tested.json."""
        samples = []
        for log_returns in self.returns:
            rows = np.unique(
                np.linspace(0, len(log_returns) - 1, min(_SAMPLES, len(log_returns))).astype(int)
            )
            samples.append([log_returns.index[rows].tolist(), log_returns.iloc[rows].tolist()])
        _add(
            folder,
            [
                {"recipe": self.recipe, "samples": samples}
                | ({"desk": self.desk} if self.desk else {})
            ],
        )

    def _shares_bars(self, trial: dict[str, Any]) -> bool:
        for times, theirs in trial["samples"]:
            for log_returns in self.returns:
                if _matches(log_returns, np.array(times), np.array(theirs)):
                    return True
        return False


def keep_evaluation_trials(folder: Path) -> None:
    """Copy the trials of a run's evaluations to its own tested.json, before they are deleted."""
    paths = sorted(folder.glob(f"{EVALUATIONS}/*/{TESTED}"))
    _add(folder, [trial for path in paths for trial in _trials_in(path)])


def _add(folder: Path, trials: list[dict[str, Any]]) -> None:
    earlier = _trials_in(folder / TESTED) if trials else []
    if new := [trial for trial in trials if trial not in earlier]:
        checksums.write_with_checksum(folder / TESTED, {"tests": [*earlier, *new]})


def _matches(log_returns: pd.Series, times: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether most of a stored sample's returns within our period are ours, in any time zone."""
    ours, seconds = log_returns.to_numpy(), log_returns.index.to_numpy()
    if not len(ours):
        return False
    inside = (seconds[0] <= times) & (times <= seconds[-1])
    lows, highs = (seconds.searchsorted(times[inside] + hours * 3600) for hours in (-15, 15))
    exact = seconds.searchsorted(times[inside])
    found = 0
    for low, high, row, value in zip(lows, highs, exact, theirs[inside], strict=True):
        # Within 15 hours either way, only a return that agrees in every digit is no coincidence.
        found += bool(
            abs(ours[row] - value) < _TOLERANCE or (np.abs(ours[low:high] - value) < 1e-13).any()
        )
    return found >= _MATCHES and 2 * found > inside.sum()


def _nearby_trials(folders: tuple[Path, ...]) -> Iterator[dict[str, Any]]:
    parents = {RUNS.resolve(), *(folder.resolve().parent for folder in folders)}
    for parent in parents:
        for pattern in (f"*/{TESTED}", f"*/{EVALUATIONS}/*/{TESTED}"):
            for path in parent.glob(pattern):
                yield from _trials_in(path)


def _trials_in(path: Path) -> list[dict[str, Any]]:
    try:
        return checksums.read_with_checksum(path)["tests"] if path.exists() else []
    except (InvalidInputError, OSError):  # Another run's file must not fail this one.
        text = Message(f"{path} is damaged or unreadable, so its tests are not counted")
        warn(UserWarning(text))
        return []
