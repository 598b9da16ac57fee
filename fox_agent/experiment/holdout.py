"""Test a run's agents on what they have not seen: at the end of training, and again on request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fox_agent.errors import InvalidInputError, OccupiedError
from fox_agent.experiment.config import Config, merge, resolve
from fox_agent.experiment.folder import Job, RunFolder, check_no_results, is_run, new_folder
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.progress import Reporter
from fox_agent.experiment.results import Outcome, Results
from fox_agent.experiment.sources import Source
from fox_agent.experiment.values import convert

if TYPE_CHECKING:
    import pandas as pd

    from fox_agent.evaluation.assessment import Assessment
    from fox_agent.evaluation.decisions import Segment
    from fox_agent.evaluation.market import Market
    from fox_agent.evaluation.splits import Period
    from fox_agent.experiment.dataset import Dataset


def evaluate(
    run: RunFolder,
    source: Source,
    settings: dict[str, Any],
    seed: int | None,
    out: Path | None,
    overwrite: bool,
    reporter: Reporter,
) -> Results:
    for job in run.jobs:
        run.training(job)
    if source.settings and ("prices" in source.settings) != run.config.trades:
        kind = "price files" if run.config.trades else "an env id"
        other = source.settings.get("env") or source.names.get(0) or source.settings["prices"][0]
        raise InvalidInputError(f"{run.path} can be evaluated on {kind}, not {other}")
    changes, saved = settings | source.settings, run.config.values()
    if "env" in changes:
        del saved["env_kwargs"]
    config, seed = resolve(merge(saved, changes)), convert("seed", int | None, seed)
    if seed is not None and (config.trades or seed < 0):
        raise InvalidInputError(
            Message(option("seed"), " seeds an env's episodes, and must be at least 0")
        )

    if not changes and seed is None:
        out = out or run.path
    if out and not is_run(out):
        check_no_results(out, overwrite)
    elif out and (changes or seed is not None or not out.samefile(run.path)):
        raise OccupiedError(
            Message(option("out", str(out)), " would replace the results of the run that is there")
        )

    if config.trades:
        dataset, period = _prices_to_test(run, config, source, changes, reporter)
        outcome = judge_on_prices(run, config, dataset, period)
        times = outcome.tables["equity"]["time"].dtype
    else:
        outcome, times = judge_on_env(run, config, seed or 0), None
    out = out or new_folder(run.path / "evaluations")
    outcome.write(out)
    return Results(out, times)


def judge_on_env(run: RunFolder, config: Config, seed: int = 0) -> Outcome:
    """Greedy episodes whose starts neither training nor validation used."""
    from fox_agent.agent.seeding import derived_seed
    from fox_agent.experiment.agents import load_agent
    from fox_agent.experiment.isolation import isolated

    rows = []
    for job in run.jobs:
        with isolated(config.run.threads):
            agent = load_agent(
                run,
                job,
                config,
                env=config.run.env,
                env_kwargs=config.run.env_kwargs,
                eval_max_steps=config.agent.eval_max_steps,
            )
            returns = agent.evaluate(None, config.run.episodes, derived_seed(seed, "test"))
        figures = {f"{f.__name__}_return": float(f(returns)) for f in (np.mean, np.std, min, max)}
        steps = run.training(job)["best"]["steps"]
        rows.append({"seed": job.seed, "checkpoint_steps": steps, **figures})
        rows[-1]["returns"] = returns.tolist()
    means = [row["mean_return"] for row in rows]
    return Outcome(
        {
            "env": config.run.env,
            "episodes": config.run.episodes,
            "mean_return": float(np.mean(means)),
            "median_return": float(np.median(means)),
            "seeds": rows,
        }
    )


def judge_on_prices(
    run: RunFolder,
    config: Config,
    dataset: Dataset,
    period: Period | None = None,
    *,
    tries: int = 1,
) -> Outcome:
    """Each fold's agents on its test period, or the last fold's on ``period``.

    ``tries`` counts the recipes that have been tested on these bars, this one included.
    """
    from fox_agent.evaluation.report import render_report
    from fox_agent.evaluation.tables import tables
    from fox_agent.experiment.isolation import isolated

    last = run.folds[-1]
    best = run.best_seed(last)
    with isolated(config.run.threads):
        found, agents, segments = _assess(run, config, dataset, period, tries)
        calibration = _calibration(found, dataset.market, segments, agents, config)
        distribution = _last_distribution(agents[Job(last, best)], dataset, found.records[best])
    trainings = {job: run.training(job) for job in agents}
    for number, fold in zip([last] if period else run.folds, found.metrics["folds"], strict=True):
        fold |= dataset.folds[number].to_dict() | {"test": fold["test"]}
        for row in fold["seeds"]:
            row["checkpoint"] = trainings[Job(number, row["seed"])]["best"]
    if len(config.seeds) == 1:
        text = "The verdict is about this one trained agent. --seeds 5 tests five."
        found.metrics["flags"]["one_seed"] = text
    found.metrics.update(
        best_seed=best,
        calibration=calibration,
        cvar=config.agent.cvar,
        data_warnings=dataset.data_warnings,
    )
    report = render_report(
        found,
        dataset.market,
        curves=list(trainings.values()),
        distribution=distribution,
        notes=dataset.notes,
        settings=config.to_yaml(),
    )
    return Outcome(found.metrics, report, tables(found))


def tables_of(run: RunFolder) -> Mapping[str, pd.DataFrame]:
    """The tables of the run's own test, traded again."""
    from fox_agent.evaluation.tables import tables
    from fox_agent.experiment.dataset import Dataset
    from fox_agent.experiment.isolation import isolated

    with isolated(run.config.run.threads):
        found = tables(_assess(run, run.config, Dataset.load(run), None)[0])
    return {
        name: table.astype(dict.fromkeys(table.select_dtypes("category"), str))
        for name, table in found.items()
    }


def _assess(
    run: RunFolder, config: Config, dataset: Dataset, period: Period | None, tries: int = 1
) -> tuple[Assessment, dict[Job, Any], dict[int, list[Segment]]]:
    from fox_agent.evaluation.assessment import assess
    from fox_agent.evaluation.decisions import Segment
    from fox_agent.experiment.agents import load_agent

    last = run.folds[-1]
    periods = {last: period} if period else {n: fold.test for n, fold in enumerate(dataset.folds)}
    agents = {job: load_agent(run, job, config) for job in run.jobs if job.fold in periods}
    segments = {
        seed: [
            Segment(periods[n], dataset.features[n], agents[Job(n, seed)].predict) for n in periods
        ]
        for seed in config.seeds
    }
    unfair = None
    if dataset.leaks:
        unfair = "a feature seems to know the future"
    elif period and period.first <= dataset.folds[last].validation.last:
        unfair = "the agent was trained or chosen on these dates, or on later ones"
    found = assess(
        dataset.market,
        segments,
        confidence=config.evaluation.confidence,
        unfair=unfair,
        tries=tries,
        own_costs={name: getattr(run.config.trading, name) for name in dataset.market.costs},
    )
    return found, agents, segments


def _calibration(
    found: Assessment,
    market: Market,
    segments: Mapping[int, Sequence[Segment]],
    agents: Mapping[Job, Any],
    config: Config,
) -> dict[str, Any] | None:
    """How the agents' return distributions compare with what followed, if they have any."""
    import pandas as pd

    from fox_agent.evaluation.calibration import calibrate
    from fox_agent.evaluation.forecasts import discounted_forecasts

    if config.agent.head == "scalar":
        return None
    gamma, forecasts = config.agent.gamma, []
    for seed, own in segments.items():
        asks = [agent.return_distribution for job, agent in agents.items() if job.seed == seed]
        for name, actions in found.actions[seed].items():
            forecasts.append(discounted_forecasts(market, name, own, asks, actions, gamma))
    table = pd.concat(forecasts, axis=1, sort=True)
    return calibrate(
        *(table[[column]].to_numpy() for column in ("mean", "quantile", "realised")),
        horizon=f"return of the action taken and its later ones, discounted by {gamma:g} a bar",
        confidence=config.evaluation.confidence,
    )


def _last_distribution(
    agent: Any, dataset: Dataset, records: dict[str, Any]
) -> tuple[Any, Any] | None:
    """Atoms and probabilities of the first action branch, at the first series' last bar."""
    if agent.settings.head == "scalar":
        return None
    name, record = next(iter(records.items()))
    state = record.iloc[-1]
    trade_return = state.get("trade_return", 0.0)
    seen = dataset.market.observe(name, dataset.features[-1], state.position, trade_return)
    atoms, probabilities = agent.return_distribution(seen)
    return (atoms[0], probabilities[0]) if dataset.market.bracket else (atoms, probabilities)


def _prices_to_test(
    run: RunFolder, config: Config, source: Source, changes: dict[str, Any], reporter: Reporter
) -> tuple[Dataset, Period | None]:
    from fox_agent.evaluation.splits import row_at, shared_timeline
    from fox_agent.experiment.dataset import Dataset

    dataset = Dataset.load(RunFolder(run.path, config))
    if "prices" in changes:
        dataset = dataset.with_source(config, source)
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
