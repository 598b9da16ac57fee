"""Test a run, count the test among those on the same bars, and write its results."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.errors import InvalidInputError, OccupiedError
from fox_agent.experiment import owner, staging
from fox_agent.experiment.config import Config, merge, resolve
from fox_agent.experiment.folder import RunFolder, is_run
from fox_agent.experiment.holdout import judge_on_env, judge_on_prices
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.progress import Reporter
from fox_agent.experiment.results import Outcome, Results
from fox_agent.experiment.sources import Source
from fox_agent.experiment.tries import Try, recipe_of
from fox_agent.experiment.values import convert

if TYPE_CHECKING:
    from fox_agent.evaluation.splits import Period
    from fox_agent.experiment.dataset import Dataset


def judge_own(run: RunFolder, dataset: Dataset | None) -> None:
    """The run's own test, at the end of its training."""
    if dataset is None:
        outcome = judge_on_env(run, run.config)
    else:
        outcome, test = _on_prices(run, run.config, dataset, None, run.home)
        test.record(run.home)
    owner.write_results(outcome, run.path)


def evaluate(
    run: RunFolder,
    source: Source,
    settings: dict[str, Any],
    seed: int | None,
    out: Path | None,
    overwrite: bool,
    reporter: Reporter,
) -> Results:
    """The test only reads the run, so several can go on at once."""
    changed = bool(settings or source.settings) or seed is not None
    out = out if changed else out or run.home

    def tested() -> tuple[Outcome, Try | None]:
        now = run.reopened().with_agents()
        config, episode_seed = _terms(now, source, settings, seed)
        if out and is_run(out) and (changed or not out.samefile(run.home)):
            problem = " would replace the results of the run that is there"
            raise OccupiedError(Message(option("out", str(out)), problem))
        owner.check_can_publish(now, out, overwrite)
        if not config.trades:
            return judge_on_env(now, config, episode_seed), None
        bars = _to_test(now, config, source, settings | source.settings, reporter)
        return _on_prices(now, config, *bars, out)

    outcome, test = staging.consistently(run.home, tested)
    folder, equity = owner.publish(run, outcome, test, out, overwrite), outcome.tables.get("equity")
    return Results(folder, None if equity is None else equity["time"].dtype)


def _terms(
    run: RunFolder, source: Source, settings: dict[str, Any], seed: int | None
) -> tuple[Config, int]:
    for job in run.jobs:
        run.training(job)
    if source.settings and ("prices" in source.settings) != run.config.trades:
        kind = "price files" if run.config.trades else "an env id"
        other = source.settings.get("env") or source.names.get(0) or source.settings["prices"][0]
        raise InvalidInputError(f"{run.home} can be evaluated on {kind}, not {other}")
    changes, saved = settings | source.settings, run.config.values()
    if run.is_refit and not changes.keys() & {"prices", "test_start"}:
        raise InvalidInputError(
            f"{run.home} is a refit, which held no bars out: give newer prices to test it on"
        )
    if "env" in changes:
        del saved["env_kwargs"]
    elif not source.trust:
        run.check_trusted({"env", "env_kwargs"} - changes.keys())
    config, seed = resolve(merge(saved, changes)), convert("seed", int | None, seed)
    if seed is not None and (config.trades or seed < 0):
        raise InvalidInputError(
            Message(option("seed"), " seeds an env's episodes, and must be at least 0")
        )
    return config, seed or 0


def _on_prices(
    run: RunFolder, config: Config, dataset: Dataset, period: Period | None, out: Path | None
) -> tuple[Outcome, Try]:
    tested = period or dataclasses.replace(dataset.folds[0].test, last=dataset.folds[-1].test.last)
    # What was fitted on the training period tells apart other training bars and other functions.
    fitted = [[f"{x:.6g}" for x in (*f.means, *f.scales)] for f in dataset.features]
    # The same agents at other costs are no new try: the verdict says what was relaxed.
    recipe = recipe_of(dataclasses.replace(config, trading=run.config.trading))
    this = Try.of(recipe | {"fitted": fitted}, dataset.market.series, tested)
    tries = this.count(run.home, out or run.home)
    return judge_on_prices(run, config, dataset, period, tries=tries), this


def _to_test(
    run: RunFolder, config: Config, source: Source, changes: dict[str, Any], reporter: Reporter
) -> tuple[Dataset, Period | None]:
    from fox_agent.evaluation.splits import row_at, shared_timeline
    from fox_agent.experiment.dataset import Dataset

    dataset = Dataset.load(RunFolder(run.path, config))
    if "prices" in changes:
        dataset = dataset.with_source(config, source).screened(config)
        reporter.note(*dataset.notes)
        dataset.warn()
    elif config.loading != run.config.loading:
        raise InvalidInputError("the run's own bars are already read: name the file to read anew")
    timeline = shared_timeline(dataset.market.series.values())
    if changes.get("test_start"):
        return dataset, dataset.period_from(row_at(timeline, changes["test_start"], "test_start"))
    if "prices" in changes:
        known = int((timeline <= dataset.folds[-1].validation.last).sum())
        return dataset, dataset.period_from(known)
    return dataset, None
