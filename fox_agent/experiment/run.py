"""`Run`: a trained run's results, and what can be asked of its agents."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_agent.experiment.config import EVALUATE_SETTINGS, PREDICT_SETTINGS, checked
from fox_agent.experiment.folder import RunFolder
from fox_agent.experiment.progress import Reporter
from fox_agent.experiment.results import Results
from fox_agent.experiment.sources import Bars, Source, SourceLike

if TYPE_CHECKING:
    import pandas as pd

    from fox_agent.agent.c51 import C51


class Run(Results):
    """A run folder: the `Results` of its own test, and its agents. Get one with `open`."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder.path)
        self._config = folder.config

    @property
    def _folder(self) -> RunFolder:
        """The folder as it is now. A notebook may hold this object while a cell trains again."""
        folder = RunFolder.open(self.path)
        if folder.config.values() != self._config.values():
            raise InvalidInputError(
                f"{self.path} has been trained again since this Run was made. Use the Run that "
                f"train returned, or Run.open({str(self.path)!r})"
            )
        return folder

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Run:
        """The run in ``folder``, whether Python or the command line made it."""
        return cls(RunFolder.open(Path(folder)))

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting that applies to the run, resolved."""
        return self._folder.config.values()

    def agent(self, seed: int | None = None, fold: int | None = None) -> C51:
        """The checkpoint that validation chose.

        Args:
            seed: By default, the one that did best on validation.
            fold: Counted from 1. By default, the last.
        """
        job = self._folder.choose(seed, fold)

        from fox_agent.experiment.agents import load_agent

        return load_agent(self._folder, job, self._folder.config)

    def predict(
        self,
        bars: Bars,
        position: float = 0.0,
        *,
        trade_return: float | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """The position to take at the next bar's open, as "target_position", and the reasons.

        Args:
            bars: The latest bars, as a DataFrame or a file. The last must have closed.
            position: The position held now, as a share of equity.
            trade_return: The open trade's net log return, for bracket orders and the shaped reward.
            seed: Which seed's agent decides. By default, the best on validation.
            settings: ``cvar``, and those that say how the bars are read.
        """
        changes, config = checked(settings, PREDICT_SETTINGS), self._folder.config
        if not config.trades:
            raise InvalidInputError(
                f"predict needs a run on prices, and {self.path} was trained on "
                f"{config.run.env}. In Python: Run.open(folder).agent().predict(obs)"
            )
        if isinstance(bars, Mapping | list | tuple):
            raise InvalidTypeError("predict takes one DataFrame or file: call it for each series")

        from fox_agent.experiment.predict import predict

        return predict(self._folder, Source.of([bars]), changes, position, trade_return, seed)

    def evaluate(
        self,
        source: SourceLike = None,
        *,
        out: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        seed: int | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> Results:
        """Test the agents again. With any change, the run's own results are left as they are.

        Args:
            source: Other prices or another env, in any form that `train` takes.
            out: Where the results go. By default, a new folder under the run's evaluations/.
            overwrite: Replace the results in ``out``.
            seed: Seeds an env's episodes.
            progress: Whether to show how other prices were read.
            settings: Those of ``fox-agent evaluate --help``, such as ``fee`` and ``cvar``.
        """
        changes, reporter = checked(settings, EVALUATE_SETTINGS), Reporter(progress)

        from fox_agent.experiment.holdout import evaluate

        target = Path(out) if out else None
        return evaluate(self._folder, Source.of(source), changes, seed, target, overwrite, reporter)

    def _why_no_results(self) -> str:
        return f"{self.path} has no results yet. To get them: {self._folder.how_to_resume}"

    def _table(self, name: str) -> pd.DataFrame:
        self._series(name)
        if (self.path / f"{name}.csv").exists():
            return super()._table(name)
        return self._traded_again[name].copy()

    @functools.cached_property
    def _traded_again(self) -> Mapping[str, pd.DataFrame]:
        """The tables of a folder that lacks them, as the first release's do. It stays as it is."""
        from fox_agent.experiment.holdout import tables_of

        return tables_of(self._folder)

    def _times(self) -> Any:
        from fox_agent.experiment.dataset import time_dtype

        return time_dtype(self._folder)
