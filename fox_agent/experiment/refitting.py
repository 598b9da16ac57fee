"""Train a tested recipe on all the bars, and carry its test's results over."""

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
from fox_agent.experiment.data.new_bars import joined
from fox_agent.experiment.data.reading import standing_of
from fox_agent.experiment.data.sources import Source, kept_in
from fox_agent.experiment.execution.pipeline import announce, finish
from fox_agent.experiment.execution.progress import Reporter
from fox_agent.experiment.execution.remote import connected
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.store import owner
from fox_agent.experiment.store.folder import RunFolder
from fox_agent.experiment.store.layout import METRICS, RECIPE, RESULTS, bars_file
from fox_agent.io import checksums
from fox_agent.io.atomic import replacing
from fox_agent.io.files import write_json
from fox_envs._internal import above_zero

# Two feeds of one instrument have returns that correlate by more than this.
_SAME_INSTRUMENT = 0.9


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that a refit takes from the tested run, which it then needs no longer.

    Attributes:
        config: The new run's settings.
        dataset: Its bars and features.
        metrics: The test's figures, with a note of where they come from.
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
    recipe: Recipe, overwrite: bool, reporter: Reporter, executor: Executor | None
) -> RunFolder:
    config, dataset = recipe.config, recipe.dataset
    with connected(executor, config.run.cluster) as executor:
        stem = owner.stem_of(config, next(iter(dataset.market.series)).split(".")[0])
        home = Path(config.run.out) if config.run.out else owner.new_folder(f"{stem}-refit")
        places = range(len(dataset.market.series))
        # Only the stored functions: any other that the tested run names must not get signed.
        own = {"prices": [*map(bars_file, places)], "features": {}}
        config = kept_in(
            home, resolve(merge(config.values(), own)), places, dataset.derived.history
        )
        with owner.creating(home, config, overwrite, recipe.save) as run:
            announce(run, dataset, reporter)
            finish(run, dataset, reporter, executor)
            return run


def plan_refit(
    tested: RunFolder, source: Source, settings: dict[str, Any], overwrite: bool
) -> Recipe:
    metrics, own = tested.metrics(), Dataset.load(tested)
    place = {"out": settings.get("out"), "cluster": settings.get("cluster")}
    config = resolve(merge(tested.config.values(), settings, source.settings, {"folds": 1}))
    out = Path(config.run.out) if config.run.out else None
    if out is not None:
        if out.exists() and out.samefile(tested.home) and not tested.is_refit:
            advice = Message("choose another ", option("out"))
            raise OccupiedError(Message("a refit leaves the tested run as it is: ", advice))
        owner.check_unused(out, overwrite)
    latest = _with_newer(own, config, source) if source.settings else own
    timeline = shared_timeline(latest.market.series.values())
    dataset = latest.refolded(config, _last_fold(own, timeline, config))
    derived = own.derived.repacked(own.market.series, dataset.market.series, source)
    dataset = dataclasses.replace(dataset, derived=derived)
    if own.budget(tested.config).items() <= tested.config.values().items():  # It had the default.
        config = resolve(config.values() | dataset.budget(config) | place)
    carried = {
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
    return Recipe(config, dataset, metrics, carried)


def _last_fold(own: Dataset, timeline: pd.DatetimeIndex, config: Config) -> Fold:
    """The recipe's last periods, moved on so that validation ends with the last bar."""
    fold = own.folds[-1]
    split = len(timeline) - len(fold.validation.rows(timeline))
    rolling = config.evaluation.window == "rolling"
    first = max(split - len(fold.train.rows(timeline)), 0) if rolling else 0
    validation = Period(timeline[split], timeline[-1])
    return Fold(Period(timeline[first], timeline[split - 1]), validation, validation)


def _with_newer(own: Dataset, config: Config, source: Source) -> Dataset:
    """The run's series, each with the newer bars that were given for it."""
    read = own.with_source(config, source)
    ours, theirs = own.market.series, read.market.series
    if len(ours) != len(theirs):
        raise InvalidInputError(
            f"the run has {len(ours)} series ({', '.join(ours)}), and {len(theirs)} were given: "
            "give newer bars for each, in that order"
        )
    names = ours if ours.keys() == theirs.keys() else theirs
    series = {
        name: _extended(ours[name], theirs[given], name, given)
        for name, given in zip(ours, names, strict=True)
    }
    if config.trading.portfolio:
        series = standing_of(series, config)
    market = dataclasses.replace(read.market, series=series)
    return dataclasses.replace(read, market=market).screened(config)


def _extended(own: pd.DataFrame, bars: pd.DataFrame, name: str, given: str) -> pd.DataFrame:
    if bars.index[-1] < own.index[-1]:
        raise InvalidInputError(
            f"{given} ends at {bars.index[-1]}, before the run's own bars do ({own.index[-1]}): "
            "give newer ones, or none"
        )
    if (whole := joined(own, bars)) is not None:
        return whole
    # A whole history may have been adjusted for a split since.
    moves = [np.log(above_zero(each)["close"]).diff() for each in (own, bars.reindex(own.index))]
    if bars.index[0] <= own.index[0] and moves[0].corr(moves[1]) > _SAME_INSTRUMENT:
        return bars
    raise InvalidInputError(
        f"{given} does not go on from the run's {name}, which ends at {own.index[-1]}: give bars "
        "that overlap those at the same prices, or the instrument's whole history"
    )
