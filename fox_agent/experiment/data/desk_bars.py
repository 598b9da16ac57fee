"""The bars of a run at a desk, their split in time, and the env's terms on each side of it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fox_agent.errors import InvalidInputError, MissingFileError
from fox_agent.evaluation.desks import Desk
from fox_agent.evaluation.splits import Period, row_at
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.data.dataset import read_stored_bars, save_bars, warn_all
from fox_agent.experiment.data.reading import DEMO_NAME, LoadedSeries, read_into
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.store.folder import RunFolder
from fox_agent.experiment.store.layout import bars_file
from fox_envs import demo_bars
from fox_envs._internal import WARM_UP


@dataclass(frozen=True)
class DeskBars:
    """One series, split into earlier bars and later ones.

    Attributes:
        name: What the report calls them.
        first_test: The row of the first bar that is not learned from.
    """

    name: str
    frame: pd.DataFrame
    first_test: int

    @classmethod
    def read(cls, config: Config, frame: pd.DataFrame | None = None) -> DeskBars:
        """Load the ``bars`` of the env's terms, or ``frame`` in their place."""
        return cls._split(config, read_frame(config, frame))

    @classmethod
    def load(cls, run: RunFolder) -> DeskBars | None:
        """The run's own copy, or None if it has no bars."""
        if run.config.desk_bars is None:
            return None
        return cls._split(run.config, read_stored_bars(run, [""])[""])

    @classmethod
    def _split(cls, config: Config, frame: pd.DataFrame) -> DeskBars:
        split = config.evaluation
        first_test = len(frame) - round(len(frame) * (split.test_fraction or 0))
        if split.test_start:
            first_test = row_at(frame.index, split.test_start, "test_start")
        return cls(_name(config), frame, first_test)

    @property
    def test_period(self) -> Period:
        return Period(self.frame.index[self.first_test], self.frame.index[-1])

    def save(self, run: RunFolder) -> None:
        save_bars(run.path, {self.name: self.frame})

    def retested(self, config: Config, own: Config, frame: pd.DataFrame | None) -> DeskBars:
        """The bars of another test, with ``config``. It begins after these bars' training."""
        is_new = frame is not None or config.desk_bars != own.desk_bars
        if not is_new and config.loading != own.loading:
            raise InvalidInputError(
                "the run's own bars are already read: name the file to read anew"
            )
        other = read_frame(config, frame) if is_new else self.frame
        learned = self.frame.index[self.first_test - 1]
        if (other.index.tz is None) != (learned.tz is None):
            learned = learned.tz_localize(other.index.tz)
        first = unseen = int((other.index <= learned).sum())
        if config.evaluation.test_start != own.evaluation.test_start:
            first = row_at(other.index, config.evaluation.test_start or "", "test_start")
        if not unseen <= first < len(other):
            raise InvalidInputError(
                f"the agent learned from bars up to {learned}: test it on later ones"
            )
        return DeskBars(_name(config), other, max(first, WARM_UP + 1))


def training_desk(config: Config, bars: DeskBars | None) -> Desk:
    """Where agents learn and rules are tuned.

    A denoised reward has the same best policy for the mean, but not for a CVaR.
    """
    is_denoised = config.desk != "FoxHedging-v0" and config.agent.cvar is None
    aids = {"reward": "denoised"} if is_denoised else {}
    frame = None if bars is None else bars.frame.iloc[: bars.first_test]
    return _desk(config, frame, aids | config.run.env_kwargs)


def held_out_desk(config: Config, bars: DeskBars | None) -> Desk:
    """Its first window starts at the last training bar's close, so all its returns are later."""
    terms = {n: v for n, v in config.run.env_kwargs.items() if n != "reward"}
    if bars is None:
        return _desk(config, None, terms)
    return _desk(config, bars.frame, terms | {"warm_up": bars.first_test - 1})


def check_desk(config: Config, bars: DeskBars | None) -> None:
    """Refuse bad terms, and a split that leaves either side without a window."""
    if bars is not None:
        steps = _desk(config, bars.frame, config.run.env_kwargs).model.steps
        sides = {
            "training": bars.first_test - WARM_UP - 1,
            "test": len(bars.frame) - bars.first_test,
        }
        for side, count in sides.items():
            if count < steps:
                problem = f"the {side} has {max(count, 0):,} usable bars for {steps:,} steps"
                raise InvalidInputError(
                    Message(problem, ": give more bars, or change ", option("test_fraction"))
                )
    training_desk(config, bars).model  # noqa: B018  (made for its checks)


def read_frame(config: Config, frame: pd.DataFrame | None) -> pd.DataFrame:
    if frame is None and config.desk_bars == "demo":
        return demo_bars()
    path, loaded = Path(str(config.desk_bars)), LoadedSeries({}, [], [])
    if frame is None and not path.is_file():
        raise MissingFileError(f"there is no price file {path}")
    options = dataclasses.asdict(config.loading) | {"columns": config.loading.columns or None}
    options |= config.run.env_kwargs.get("loading", {})
    read_into(path if frame is None else frame, _name(config), options, loaded, is_panel=False)
    warn_all(loaded.warnings)
    return loaded.series.popitem()[1]


def _name(config: Config) -> str:
    names = {"demo": DEMO_NAME, bars_file(0): "bars"}
    name = names.get(given := str(config.desk_bars)) or Path(given).name
    return name.encode(errors="replace").decode()


def _desk(config: Config, frame: pd.DataFrame | None, terms: dict[str, Any]) -> Desk:
    if frame is not None:  # They have been loaded and adjusted once.
        terms = terms | {"bars": frame, "loading": {"adjust": False}}
    level = config.agent.cvar
    return Desk(
        f"fox_envs:{config.desk}", terms, None if level == 1 else level, config.agent.memory
    )
