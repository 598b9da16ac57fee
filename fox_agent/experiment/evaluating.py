"""`Run.evaluate`: test a trained run again, with other settings or on other data."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.errors import InvalidInputError, OccupiedError
from fox_agent.experiment.config.resolution import Config, merge, resolve
from fox_agent.experiment.config.schema import convert
from fox_agent.experiment.data.sources import RunSource
from fox_agent.experiment.execution.episodes import evaluate_at_desk, evaluate_on_env
from fox_agent.experiment.execution.holdout import evaluate_as_trial
from fox_agent.experiment.execution.progress import Reporter
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.store import owner, staging
from fox_agent.experiment.store.folder import RunFolder, is_run
from fox_agent.experiment.store.multiple_testing import Trial
from fox_agent.experiment.store.owner import ResultFiles

if TYPE_CHECKING:
    from fox_agent.evaluation.splits import Period
    from fox_agent.experiment.data.dataset import Dataset


def evaluate(
    run: RunFolder,
    source: RunSource,
    settings: dict[str, Any],
    seed: int | None,
    out: Path | None,
    overwrite: bool,
    reporter: Reporter,
) -> tuple[Path, Any]:
    """Test ``run`` and store the results. Returns their folder, and the dtype of their times.

    The test itself only reads the run, so several can be in progress at once.
    """
    changed = bool(settings or source.settings) or seed is not None
    out = out if changed else out or run.home

    def run_test() -> tuple[ResultFiles, Trial | None]:
        current = run.reopened().with_agents()
        config, episode_seed = _test_config(current, source, settings, seed)
        if out and is_run(out) and (changed or not out.samefile(run.home)):
            problem = " would replace the results of the run that is there"
            raise OccupiedError(Message(option("out", str(out)), problem))
        owner.check_can_publish(current, out, overwrite)
        if config.desk or current.config.desk:
            return evaluate_at_desk(current, config, episode_seed, source.desk_frame, out)
        if not config.trades:
            return evaluate_on_env(current, config, episode_seed), None
        dataset, period = _test_data(current, config, source, settings | source.settings, reporter)
        return evaluate_as_trial(current, config, dataset, period, out)

    results, trial = staging.consistently(run.home, run_test)
    folder, equity = (
        owner.publish(run, results, trial, out, overwrite),
        results.tables.get("equity"),
    )
    return folder, None if equity is None else equity["time"].dtype


def _test_config(
    run: RunFolder, source: RunSource, settings: dict[str, Any], seed: int | None
) -> tuple[Config, int]:
    """Check the requested changes, and return the test's config and its episode seed."""
    for job in run.jobs:
        run.training(job)  # raises if the job has not finished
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
    elif run.config.desk:  # Its terms name no code, and those that are not given stay.
        changes["env_kwargs"] = saved["env_kwargs"] | changes.get("env_kwargs", {})
    elif not source.trust:
        run.check_trusted({"env", "env_kwargs"} - changes.keys())
    config, seed = resolve(merge(saved, changes)), convert("seed", int | None, seed)
    if seed is not None and (config.trades or seed < 0):
        rule = "and a backtest has none" if config.trades else "and must be at least 0"
        raise InvalidInputError(Message(option("seed"), f" seeds an env's episodes, {rule}"))
    return config, seed or 0


def _test_data(
    run: RunFolder, config: Config, source: RunSource, changes: dict[str, Any], reporter: Reporter
) -> tuple[Dataset, Period | None]:
    """The dataset to test on, and the period, which is None for the run's own test periods."""
    from fox_agent.evaluation.splits import row_at, shared_timeline
    from fox_agent.experiment.data.dataset import Dataset

    dataset = Dataset.load(RunFolder(run.path, config))
    if "prices" in changes:
        dataset = dataset.with_source(config, source).with_leak_warnings(config)
        reporter.note(*dataset.notes)
        dataset.warn()
    elif config.loading != run.config.loading:
        raise InvalidInputError("the run's own bars are already read: name the file to read anew")
    timeline = shared_timeline(dataset.market.series.values())
    if changes.get("test_start"):
        return dataset, dataset.period_from(row_at(timeline, changes["test_start"], "test_start"))
    if "prices" in changes:
        first_unseen_row = int((timeline <= dataset.folds[-1].validation.last).sum())
        return dataset, dataset.period_from(first_unseen_row)
    return dataset, None
