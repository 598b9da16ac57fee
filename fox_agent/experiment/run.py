"""`Run`: a trained run's results, and what can be asked of its agents."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.errors import InvalidInputError
from fox_agent.experiment import checksums, user_code
from fox_agent.experiment.config import EVALUATE_SETTINGS, PREDICT_SETTINGS, REFIT_SETTINGS, checked
from fox_agent.experiment.folder import SEARCH, RunFolder
from fox_agent.experiment.progress import Callback, Reporter
from fox_agent.experiment.results import Results
from fox_agent.experiment.sources import Bars, Source, SourceLike
from fox_agent.experiment.values import convert

if TYPE_CHECKING:
    import pandas as pd

    from fox_agent.agent.c51 import C51


class Run(Results):
    """A run folder: the `Results` of its own test, and its agents. Get one with `open`."""

    def __init__(self, folder: RunFolder) -> None:
        if not isinstance(folder, RunFolder):
            raise InvalidInputError(f"a run is opened with Run.open({str(folder)!r})")
        super().__init__(folder.path)
        self._config = folder.config

    @property
    def _folder(self) -> RunFolder:
        """The folder as it is now. A notebook may hold this object while a cell trains again."""
        folder = RunFolder.read(self.path)
        if folder.config.values() != self._config.values():
            raise InvalidInputError(
                f"{self.path} has been trained again since this Run was made. Use the Run that "
                f"train returned, or Run.open({str(self.path)!r})"
            )
        return folder.unedited()

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Run:
        """The run in ``folder``, whether Python or the command line made it."""
        return cls(RunFolder.open(Path(folder)))

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting that applies to the run, resolved."""
        return self._folder.config.values()

    @property
    def trials(self) -> pd.DataFrame:
        """A search's trials by number: the settings that each tried, and its validation_return."""
        import pandas as pd

        if not (self.path / SEARCH).exists():
            raise InvalidInputError(f"only a search has trials, and {self.path} is not one")
        rows = [
            checked(trial["settings"]) | {"validation_return": trial["validation_return"]}
            for trial in checksums.read_signed(self.path / SEARCH)["trials"]
        ]
        return pd.DataFrame(rows, index=pd.RangeIndex(1, len(rows) + 1, name="trial"))

    def agent(self, seed: int | None = None, fold: int | None = None) -> C51:
        """The checkpoint that validation chose.

        Args:
            seed: By default, the one that did best on validation.
            fold: Counted from 1. By default, the last.
        """
        job = self._folder.with_agents().choose(seed, fold)

        from fox_agent.experiment.agents import load_agent

        return load_agent(self._folder, job, self._folder.config)

    def predict(
        self,
        bars: Bars | Sequence[Bars] | Mapping[str, Bars],
        position: float | Sequence[float] | Mapping[str, float] = 0.0,
        *,
        trade_return: float | Sequence[float] | Mapping[str, float] | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> Any:
        """The position to take at the next bar's open, as a dict with "target_position".

        Args:
            bars: The latest bars, as a DataFrame or a file. The last must have closed. A list or
                dict of them gives a list or dict of answers, and a portfolio's one table a dict.
            position: The position held now, as a share of equity or in contracts. It may have
                drifted. For several series, one for all or one for each.
            trade_return: The open trade's net log return, for bracket orders and the shaped reward.
            seed: Which seed's agent decides. By default, the best on validation.
            settings: ``cvar``, ``features``, and those that say how the bars are read.
        """
        functions, changes = _changes(settings, PREDICT_SETTINGS)
        folder = self._on_prices("predict", ". In Python: Run.open(folder).agent().predict(obs)")

        from fox_agent.experiment.predict import Question, predict

        def states(keys: Collection[Any]) -> list[tuple[Any, Any]]:
            positions = _for_each("position", float, position, keys)
            returns = _for_each("trade_return", float | None, trade_return, keys)
            return [(positions[key], returns[key]) for key in keys]

        if folder.config.trading.portfolio:
            source = dataclasses.replace(Source.of(bars), functions=functions)
            answers = predict(folder, [Question(source, states)], changes, seed)
            by_name = {answer["series"]: answer for answer in answers}
            return answers if isinstance(bars, list | tuple) else by_name
        several = isinstance(bars, Mapping | list | tuple)
        named: dict[Any, Any] = (
            dict(bars)
            if isinstance(bars, Mapping)
            else dict(enumerate(bars if several else [bars]))  # type: ignore[arg-type]
        )
        Source.of(named)  # Refuses an empty one.
        questions = []
        for (key, each), state in zip(named.items(), states(named), strict=True):
            source = Source.of({key: each} if isinstance(bars, Mapping) else [each])
            source = dataclasses.replace(source, functions=functions)
            questions.append(Question(source, functools.partial(_always, [state])))
        answers = predict(folder, questions, changes, seed)
        if isinstance(bars, Mapping):
            return dict(zip(bars, answers, strict=True))
        return answers if several else answers[0]

    def refit(
        self,
        bars: SourceLike = None,
        *,
        overwrite: bool = False,
        progress: bool | Callback | None = True,
        executor: Executor | None = None,
        **settings: Any,
    ) -> Run:
        """Train this run's recipe on all the bars. The new run carries this one's results.

        Args:
            bars: Newer bars for each of the run's series, which overlap its own.
            overwrite: Replace the run in ``out``.
            progress: As for `train`.
            executor: As for `train`.
            settings: Those of ``fox-agent refit --help``, such as ``out`` and ``jobs``.
        """
        (functions, changes), reporter = _changes(settings, REFIT_SETTINGS), Reporter(progress)
        folder, source = (
            self._on_prices("refit"),
            Source.of([bars] if isinstance(bars, str) else bars),
        )

        from fox_agent.experiment.refitting import refit

        source = dataclasses.replace(source, functions=functions)
        return refit(folder, source, changes, overwrite, reporter, executor)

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
        (functions, changes), reporter = _changes(settings, EVALUATE_SETTINGS), Reporter(progress)
        folder, target = self._folder.with_agents(), Path(out) if out else None

        from fox_agent.experiment.evaluating import evaluate

        other = dataclasses.replace(Source.of(source), functions=functions)
        return evaluate(folder, other, changes, seed, target, overwrite, reporter)

    def _on_prices(self, verb: str, advice: str = "") -> RunFolder:
        folder = self._folder.with_agents()
        if not folder.config.trades:
            raise InvalidInputError(
                f"{verb} needs a run on prices, and {self.path} was trained on "
                f"{folder.config.run.env}{advice}"
            )
        return folder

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

        if self._folder.is_refit:
            origin = self.metrics["refit"]["of"]
            raise InvalidInputError(f"{self.path} is a refit, and lacks that table: see {origin}")
        return tables_of(self._folder.with_agents())

    def _times(self) -> Any:
        from fox_agent.experiment.dataset import time_dtype

        return time_dtype(self._folder)


def _changes(
    settings: Mapping[str, Any], known: Collection[str]
) -> tuple[dict[str, user_code.Function], dict[str, Any]]:
    """The functions that stand in for the run's stored ones, and the other settings, checked."""
    source, settings = Source().taking_functions(settings)
    changes = checked(settings, known)
    return user_code.gather(changes.pop("features", {}), source.functions), changes


def _always(answer: Any, question: Any) -> Any:
    return answer


def _for_each(name: str, hint: Any, given: Any, keys: Collection[Any]) -> dict[Any, Any]:
    """One value for all series, or one for each, by name or in order."""
    if hasattr(given, "keys"):
        values = {key: given[key] for key in given.keys()}  # noqa: SIM118  A Series iterates values.
    elif isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0:
        values = dict(zip(keys, given, strict=True)) if len(given) == len(keys) else {}
    else:
        values = dict.fromkeys(keys, given)
    if values.keys() != set(keys):
        raise InvalidInputError(
            f"{name} must be one number, or one for each of the {len(keys)} series, not {given!r}"
        )
    return {key: convert(name, hint, value) for key, value in values.items()}
