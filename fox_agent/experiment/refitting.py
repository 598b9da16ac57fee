"""`Run.refit`: train a tested run's settings on all the bars, and copy its results over."""

from __future__ import annotations

import dataclasses
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError, OccupiedError
from fox_agent.evaluation.splits import Fold, Period, shared_timeline
from fox_agent.experiment.config.resolution import Config, merge, resolve
from fox_agent.experiment.data.dataset import Dataset
from fox_agent.experiment.data.new_bars import with_history
from fox_agent.experiment.data.reading import with_cross_sectional
from fox_agent.experiment.data.sources import RunSource, with_stored_paths
from fox_agent.experiment.execution.pipeline import announce, train_and_test
from fox_agent.experiment.execution.progress import Reporter
from fox_agent.experiment.execution.remote import connected
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.store import owner
from fox_agent.experiment.store.folder import RunFolder
from fox_agent.experiment.store.layout import METRICS, RECIPE, RESULTS, bars_file
from fox_agent.io import checksums
from fox_agent.io.atomic import replacing
from fox_agent.io.files import write_json
from fox_envs._internal import with_positive_prices

# Two feeds of one instrument have returns that correlate by more than this.
_SAME_INSTRUMENT = 0.9


@dataclasses.dataclass(frozen=True)
class RefitPlan:
    """Everything that a refit needs from the tested run, in memory, since it may replace that.

    Attributes:
        config: The new run's settings.
        dataset: Its bars and features.
        metrics: The test's metrics, with a note of where they come from.
        results: The test's other files, by name.
    """

    config: Config
    dataset: Dataset
    metrics: dict[str, Any]
    results: dict[str, bytes]

    def save(self, run: RunFolder) -> None:
        self.dataset.save(run)
        with checksums.rewriting(run.path / RECIPE, RESULTS):
            for name, content in self.results.items():
                with replacing(run.path / RECIPE / name) as file:
                    file.write(content)
            write_json(run.path / RECIPE / METRICS, self.metrics)


def refit(
    plan: RefitPlan, overwrite: bool, reporter: Reporter, executor: Executor | None
) -> RunFolder:
    """Train the new run that ``plan`` describes."""
    config, dataset = plan.config, plan.dataset
    with connected(executor, config.run.cluster) as executor:
        stem = owner.stem_of(config, next(iter(dataset.market.series)).split(".")[0])
        home = Path(config.run.out) if config.run.out else owner.new_folder(f"{stem}-refit")
        indices = range(len(dataset.market.series))
        # Keep only the stored functions, so that no other code that the tested run names is signed.
        stored = {"prices": [*map(bars_file, indices)], "features": {}}
        config = with_stored_paths(
            home, resolve(merge(config.values(), stored)), indices, dataset.functions.history
        )
        with owner.creating(home, config, overwrite, plan.save) as run:
            announce(run, dataset, reporter)
            train_and_test(run, dataset, reporter, executor)
            return run


def plan_refit(
    tested: RunFolder, source: RunSource, settings: dict[str, Any], overwrite: bool
) -> RefitPlan:
    """Read the ``tested`` run and any newer bars, and build the refit's settings and dataset."""
    metrics, original = tested.metrics(), Dataset.load(tested)
    destination = {"out": settings.get("out"), "cluster": settings.get("cluster")}
    config = resolve(merge(tested.config.values(), settings, source.settings, {"folds": 1}))
    out = Path(config.run.out) if config.run.out else None
    if out is not None:
        if out.exists() and out.samefile(tested.home) and not tested.is_refit:
            advice = Message("choose another ", option("out"))
            raise OccupiedError(Message("a refit leaves the tested run as it is: ", advice))
        owner.check_unused(out, overwrite)
    latest = _with_newer(original, config, source) if source.settings else original
    timeline = shared_timeline(latest.market.series.values())
    dataset = latest.with_single_fold(config, _last_fold(original, timeline, config))
    functions = original.functions.repacked(original.market.series, dataset.market.series, source)
    dataset = dataclasses.replace(dataset, functions=functions)
    # It had the default budget.
    if original.budget(tested.config).items() <= tested.config.values().items():
        config = resolve(config.values() | dataset.budget(config) | destination)
    results = {
        name: checksums.verified(tested.path / name).read_bytes()
        for name in RESULTS[:-1]
        if (tested.path / name).exists()
    }
    origin = metrics.get("refit", {}).get("of", str(tested.home.absolute()))
    metrics["refit"] = {
        "of": origin,
        "last_bar": timeline[-1].isoformat(),
        "note": f"This verdict is the recipe's, from the test of {origin}. The agents here were "
        f"trained again on the bars up to {timeline[-1]}, and have had no test of their own.",
    }
    return RefitPlan(config, dataset, metrics, results)


def _last_fold(original: Dataset, timeline: pd.DatetimeIndex, config: Config) -> Fold:
    """The tested run's last fold, shifted so that validation ends at the last bar."""
    fold = original.folds[-1]
    split = len(timeline) - len(fold.validation.rows(timeline))
    rolling = config.evaluation.window == "rolling"
    first = max(split - len(fold.train.rows(timeline)), 0) if rolling else 0
    validation = Period(timeline[split], timeline[-1])
    return Fold(Period(timeline[first], timeline[split - 1]), validation, validation)


def _with_newer(original: Dataset, config: Config, source: RunSource) -> Dataset:
    """The run's series, each with the newer bars that were given for it."""
    read = original.with_source(config, source)
    old, new = original.market.series, read.market.series
    if len(old) != len(new):
        raise InvalidInputError(
            f"the run has {len(old)} series ({', '.join(old)}), and {len(new)} were given: "
            "give newer bars for each, in that order"
        )
    names = old if old.keys() == new.keys() else new
    series = {
        name: _extended(old[name], new[given], name, given)
        for name, given in zip(old, names, strict=True)
    }
    if config.trading.portfolio:
        series = with_cross_sectional(series, config)
    market = dataclasses.replace(read.market, series=series)
    return dataclasses.replace(read, market=market).with_leak_warnings(config)


def _extended(original: pd.DataFrame, bars: pd.DataFrame, name: str, given: str) -> pd.DataFrame:
    """Extend the run's series ``name`` with the ``bars`` of the series ``given``."""
    if bars.index[-1] < original.index[-1]:
        raise InvalidInputError(
            f"{given} ends at {bars.index[-1]}, before the run's own bars do "
            f"({original.index[-1]}): give newer ones, or none"
        )
    if (joined := with_history(original, bars)) is not None:
        return joined
    # A whole history may have been adjusted for a split since.
    returns = [
        np.log(with_positive_prices(each)["close"]).diff()
        for each in (original, bars.reindex(original.index))
    ]
    if bars.index[0] <= original.index[0] and returns[0].corr(returns[1]) > _SAME_INSTRUMENT:
        return bars
    raise InvalidInputError(
        f"{given} does not continue the run's {name}, which ends at {original.index[-1]}: give "
        "bars that overlap those at the same prices, or the instrument's whole history"
    )
