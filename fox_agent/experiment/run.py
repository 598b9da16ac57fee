"""`Results` and `Run`: a results folder as pandas objects, and what a trained run can do."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fox_agent.errors import InvalidInputError, MissingFileError, UntrustedCodeError, printable
from fox_agent.evaluation import formatting
from fox_agent.experiment.config.schema import (
    EVALUATE_SETTINGS,
    PREDICT_SETTINGS,
    REFIT_SETTINGS,
    convert,
    parse_settings,
)
from fox_agent.experiment.data import user_code
from fox_agent.experiment.data.sources import Bars, RunSource, SourceLike
from fox_agent.experiment.execution.progress import Callback, Reporter
from fox_agent.experiment.isolation import filtered_warnings
from fox_agent.experiment.messages import public_call
from fox_agent.experiment.store import staging
from fox_agent.experiment.store.folder import RunFolder, read_metrics
from fox_agent.experiment.store.layout import METRICS, SEARCH
from fox_agent.io import checksums, files
from fox_agent.io.checksums import verified

if TYPE_CHECKING:
    import pandas as pd

    from fox_agent.agent.c51 import C51

T = TypeVar("T")
Reader = TypeVar("Reader", bound="Results")


def consistent(read: Callable[[Reader], T]) -> Callable[[Reader], T]:
    """Make a method read all its files from one run, even while another is being swapped in."""

    @functools.wraps(read)
    def method(self: Reader) -> T:
        return staging.consistently(self.path, lambda: read(self))

    return method


class Results:
    """The results of one test. Each property reads its file, and returns a new object."""

    def __init__(self, path: Path, time_dtype: Any = None) -> None:
        self._given, self._absolute, self._time_dtype = path, path.absolute(), time_dtype

    @property
    def path(self) -> Path:
        """The folder that holds the files: as it was given, until the working folder changes."""
        return self._given if self._given.absolute() == self._absolute else self._absolute

    @property
    def _files(self) -> Path:
        return staging.current(self.path)

    @property
    @consistent
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json: the figures, and on prices the verdict."""
        if not (self._files / METRICS).exists():
            raise MissingFileError(self._why_no_results())
        return read_metrics(self._files)

    @property
    @consistent
    def equity(self) -> pd.DataFrame:
        """Equity after costs at each close of the test, from the opening balance on.

        "agent" is the geometric mean over seeds. Then come "buy_and_hold", "seed_0" and so on. In a
        portfolio, "buy_and_hold" is equal weight. If cash earns interest, there is also "flat".
        """
        return self._table("equity").set_index("time")

    @property
    @consistent
    def positions(self) -> pd.DataFrame:
        """The target position held at each close, as a share of equity or in contracts.

        "agent" is the mean over seeds, followed by "seed_0" and so on. With several series the
        columns have two levels, so that ``positions[name]`` is such a table.
        """
        import pandas as pd

        rows = self._table("positions").set_index("time").groupby("series", sort=False)
        tables = {name: table.drop(columns="series") for name, table in rows}
        if len(tables) == 1:
            return tables.popitem()[1]
        # A series keeps its position at times when it has no bar, and opens flat.
        joined = pd.concat(tables, axis=1, names=["series", None], sort=True).ffill().fillna(0.0)
        return joined.reindex(self.equity.index)

    @property
    @consistent
    def trades(self) -> pd.DataFrame:
        """One row for each order filled, by seed, series and time."""
        return self._table("trades")

    @property
    @consistent
    def round_trips(self) -> pd.DataFrame:
        """One row for each round trip, from entry to exit, with its profit and holding time."""
        return self._table("round_trips")

    @property
    @consistent
    def report(self) -> Path:
        """The path of the report, which is one HTML file."""
        if "env" in self.metrics and not (self._files / "report.html").exists():
            raise MissingFileError(f"{self.path} has no report: evaluate its run to make one")
        return verified(self._files / "report.html")

    def __repr__(self) -> str:
        lines = [f"<{type(self).__name__} {self.path}>", *self._summary()]
        return "\n".join(map(printable, lines))

    @consistent
    def _summary(self) -> list[str]:
        if not (self._files / "metrics.json").exists():
            return [self._why_no_results()]
        metrics = self.metrics
        if "desk" in metrics:
            return [*formatting.desk_summary(metrics), f"Report: {self.report}"]
        if "env" in metrics:
            report = [f"Report: {self.report}"] if "calibration" in metrics else []
            return [f"{metrics['env']}: mean return {metrics['mean_return']:.5g}", *report]
        return [
            f"{metrics['verdict']['headline']}. Tested on {formatting.dates(metrics['test'])}.",
            *formatting.aligned(*formatting.summary_table(metrics)),
            *metrics["flags"].values(),
            *([metrics["refit"]["note"]] if "refit" in metrics else []),
            f"Report: {self.report}",
        ]

    def _why_no_results(self) -> str:
        return f"{self.path} has no metrics.json"

    def _series(self, wanted: str) -> list[str]:
        metrics = self.metrics
        if "series" not in metrics:
            raise InvalidInputError(
                f"only a test on prices has {wanted!r}, and {self.path} is of {metrics['env']}: "
                "its returns are in metrics"
            )
        return list(metrics["series"])

    def _table(self, name: str) -> pd.DataFrame:
        series = self._series(name)
        return files.read_table(verified(self._files / f"{name}.csv"), series, self._times())

    def _times(self) -> Any:
        """The dtype of the bars' times. A CSV file holds offsets from UTC, but not the zone."""
        return self._time_dtype


class Run(Results):
    """A run folder: the `Results` of its own test, and its agents. Get one with `open`."""

    def __init__(self, folder: RunFolder, trust: bool = False) -> None:
        if not isinstance(folder, RunFolder):
            raise InvalidInputError(f"a run is opened with Run.open({str(folder)!r})")
        super().__init__(folder.home)
        self._first, self._trust = folder, convert("trust", bool, trust)

    @property
    def _opened(self) -> RunFolder:
        """The run that this object was made for."""
        return dataclasses.replace(self._first, path=self.path)

    def _read(self, read: Callable[[RunFolder], T]) -> T:
        """Call ``read`` on the folder as it is now, and again if a swap came in between."""
        attempts = itertools.count()

        def attempt() -> T:
            is_first, folder = not next(attempts), RunFolder.read(self.path)
            # A notebook may hold this object while a cell trains again.
            if is_first and folder.config.values() != self._first.config.values():
                raise self._opened.replaced_error()
            return read(folder.unedited())

        return staging.consistently(self.path, attempt)

    @classmethod
    def open(cls, folder: str | os.PathLike[str], *, trust: bool = False) -> Run:
        """The run in ``folder``, whether Python or the command line made it. This runs no code.

        Args:
            trust: As if every later call were given ``trust=True``.
        """
        return cls(RunFolder.open(Path(folder)), trust)

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting that applies to the run, resolved."""
        return self._read(lambda folder: folder.config.values())

    @property
    @consistent
    def trials(self) -> pd.DataFrame:
        """A search's trials by number: the settings that each tried, and its validation_return."""
        import pandas as pd

        if not (self._files / SEARCH).exists():
            raise InvalidInputError(f"only a search has trials, and {self.path} is not one")
        rows = [
            parse_settings(trial["settings"]) | {"validation_return": trial["validation_return"]}
            for trial in checksums.read_with_checksum(self._files / SEARCH)["trials"]
        ]
        return pd.DataFrame(rows, index=pd.RangeIndex(1, len(rows) + 1, name="trial"))

    @property
    @consistent
    def winner(self) -> dict[str, Any] | None:
        """The settings that won a search. None for another run, or a search that is unfinished."""
        if not (self._files / SEARCH).exists():
            return None
        state = checksums.read_with_checksum(self._files / SEARCH)
        return state["winner"] and parse_settings(state["trials"][state["winner"] - 1]["settings"])

    @property
    def trainings(self) -> list[dict[str, Any]]:
        """Each agent's training.json: its learning curve, and the checkpoint that was chosen."""
        return self._read(lambda folder: [*map(folder.with_agents().training, folder.jobs)])

    def agent(
        self, seed: int | None = None, fold: int | None = None, *, trust: bool = False
    ) -> C51:
        """The checkpoint that validation chose.

        Args:
            seed: By default, the one that did best on validation.
            fold: Counted from 1. By default, the last.
            trust: Give it the run's env, though that names code which you did not store. Without
                its env an agent predicts, and is evaluated only on an env that you pass.
        """
        trusted = self._trusts(trust)

        def load(folder: RunFolder) -> C51:
            job, config, env = folder.with_agents().choose(seed, fold), folder.config, {}
            with suppress(UntrustedCodeError):
                folder.check_trusted(() if trusted else ("env", "env_kwargs"))
                env = {"env": config.run.env, "env_kwargs": config.run.env_kwargs}

            from fox_agent.experiment.execution.agents import desk_envs, load_agent

            env = desk_envs(folder) if config.desk else env
            return load_agent(folder, job, config, **env)

        return self._read(load)

    @public_call
    def explain(self) -> pd.DataFrame:
        """The effects in the agents' forecast of the next bar's return, the largest first.

        Each has its "feature", its "direction" and its "size_bp", the shares of the "members" and
        the "folds" that have it, and whether it "held" in the test. On noise the table is empty.
        """

        def read(folder: RunFolder) -> pd.DataFrame:
            _require_prices(folder, "explain")

            import pandas as pd

            from fox_agent.evaluation.effects import COLUMNS
            from fox_agent.experiment.execution.explanation import explain

            with filtered_warnings:
                return pd.DataFrame(explain(folder), columns=list(COLUMNS))

        return self._read(read)

    @public_call
    def predict(
        self,
        bars: Bars | Sequence[Bars] | Mapping[str, Bars],
        position: float | Sequence[float] | Mapping[str, float] = 0.0,
        *,
        trade_return: float | Sequence[float] | Mapping[str, float] | None = None,
        seed: int | None = None,
        trust: bool = False,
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
            trust: Run the stored features, though you did not store them.
            settings: ``cvar``, ``features``, and those that say how the bars are read.
        """
        code, changes = self._parse(settings, PREDICT_SETTINGS, trust)

        def read(folder: RunFolder) -> Any:
            _require_prices(folder, "predict", ". In Python: Run.open(folder).agent().predict(obs)")

            from fox_agent.experiment.predicting import predict

            with filtered_warnings:
                return predict(folder, bars, position, trade_return, seed, code, changes)

        return self._read(read)

    @public_call
    def refit(
        self,
        bars: SourceLike = None,
        *,
        overwrite: bool = False,
        trust: bool = False,
        progress: bool | Callback | None = True,
        executor: Executor | None = None,
        **settings: Any,
    ) -> Run:
        """Train this run's recipe on all the bars. The new run carries this one's results.

        Args:
            bars: Newer bars for each of the run's series, which overlap its own.
            overwrite: Replace the run in ``out``, which stays usable until the new one is complete.
            trust: As for `predict`. The new run's copy of the features is then yours.
            progress: As for `train`.
            executor: As for `train`.
            settings: Those of ``fox-agent refit --help``, such as ``out`` and ``jobs``.
        """
        code, changes = self._parse(settings, REFIT_SETTINGS, trust)
        reporter = Reporter(progress)
        source = dataclasses.replace(
            RunSource.of([bars] if isinstance(bars, str) else bars), **code
        )

        from fox_agent.experiment.refitting import plan_refit, refit

        with filtered_warnings:
            recipe = self._read(
                lambda folder: plan_refit(
                    _require_prices(folder, "refit"), source, changes, overwrite
                )
            )
            return Run(refit(recipe, overwrite, reporter, executor))

    @public_call
    def evaluate(
        self,
        source: SourceLike = None,
        *,
        out: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        trust: bool = False,
        seed: int | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> Results:
        """Test the agents again. With any change, the run's own results are left as they are.

        Args:
            source: Other prices or another env, in any form that `train` takes.
            out: Where the results go. By default, a new folder under the run's evaluations/.
            overwrite: Replace the results in ``out``.
            trust: Run the stored features or the run's env, though you did not store them.
            seed: Seeds an env's episodes.
            progress: Whether to show how other prices were read.
            settings: Those of ``fox-agent evaluate --help``, such as ``fee`` and ``cvar``.
        """
        code, changes = self._parse(settings, EVALUATE_SETTINGS, trust)
        reporter, target = Reporter(progress), Path(out) if out else None

        from fox_agent.experiment.evaluating import evaluate

        other = dataclasses.replace(RunSource.of(source), **code)
        with filtered_warnings:
            written = evaluate(self._opened, other, changes, seed, target, overwrite, reporter)
        return Results(*written)

    def _summary(self) -> list[str]:
        won = self.winner
        return [
            *([f"The search chose {formatting.settings(won)}."] if won else []),
            *super()._summary(),
        ]

    def _trusts(self, trust: bool) -> bool:
        return convert("trust", bool, trust) or self._trust

    def _parse(
        self, settings: Mapping[str, Any], known: Collection[str], trust: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Parse ``settings``. Returns the `RunSource` fields that concern code, and the rest."""
        source, settings = RunSource(trust=self._trusts(trust)).extract_objects(settings)
        changes = parse_settings(settings, known)
        functions = user_code.gather(changes.pop("features", {}), source)
        return {
            "functions": functions,
            "trust": source.trust,
            "desk_frame": source.desk_frame,
        }, changes

    def _why_no_results(self) -> str:
        return self._read(lambda folder: folder.why_no_results)

    def _table(self, name: str) -> pd.DataFrame:
        self._series(name)
        if (self._files / f"{name}.csv").exists():
            return super()._table(name)
        return self._recomputed_tables[name].copy()

    @functools.cached_property
    def _recomputed_tables(self) -> Mapping[str, pd.DataFrame]:
        """Recompute, in memory, the tables that a folder of version 0.1.0 lacks."""
        from fox_agent.experiment.execution.holdout import tables_of

        if self._read(lambda folder: folder.is_refit):
            origin = self.metrics["refit"]["of"]
            raise InvalidInputError(f"{self.path} is a refit, and lacks that table: see {origin}")
        return self._read(lambda folder: tables_of(folder.with_agents()))

    def _times(self) -> Any:
        from fox_agent.experiment.data.dataset import time_dtype

        return self._read(time_dtype)


def _require_prices(folder: RunFolder, verb: str, advice: str = "") -> RunFolder:
    """Return ``folder``, unless it has no agent that was trained on prices."""
    if not folder.with_agents().config.trades:
        raise InvalidInputError(
            f"{verb} needs a run on prices, and {folder.home} was trained on "
            f"{folder.config.run.env}{advice}"
        )
    return folder
