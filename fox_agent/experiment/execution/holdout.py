"""Test a run's agents on what they have not seen: at the end of training, and again on request."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.isolation import quiet
from fox_agent.experiment.store import owner
from fox_agent.experiment.store.folder import Job, RunFolder
from fox_agent.experiment.store.multiple_testing import Try, recipe_of
from fox_agent.experiment.store.owner import Outcome

if TYPE_CHECKING:
    import pandas as pd

    from fox_agent.evaluation.assessment import Assessment
    from fox_agent.evaluation.decisions import Segment
    from fox_agent.evaluation.market import Market
    from fox_agent.evaluation.splits import Period
    from fox_agent.experiment.data.dataset import Dataset


def judge_on_env(run: RunFolder, config: Config, seed: int = 0) -> Outcome:
    """Greedy episodes whose starts neither training nor validation used."""
    from fox_agent.agent.seeding import derived_seed
    from fox_agent.experiment.execution.agents import load_agent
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
                eval_epsilon=config.agent.eval_epsilon,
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
    from fox_agent.evaluation.assessment import tables
    from fox_agent.evaluation.report.page import render_report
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
        counterfactual=config.counterfactual,
        learned_validation=config.learns_validation,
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
    from fox_agent.evaluation.assessment import tables
    from fox_agent.experiment.data.dataset import Dataset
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
    from fox_agent.experiment.data.dataset import costs_of
    from fox_agent.experiment.execution.agents import load_agent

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
        own_costs=costs_of(run.config.trading),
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

    from fox_agent.evaluation.calibration import calibrate, discounted_forecasts, one_bar_forecasts

    if config.agent.head == "scalar":
        return None
    gamma, forecasts = config.agent.gamma, []
    horizon = f"return of the action taken and its later ones, discounted by {gamma:g} a bar"
    for seed, own in segments.items():
        folds = [agent for job, agent in agents.items() if job.seed == seed]
        for name, actions in found.actions[seed].items():
            if config.counterfactual:
                menu, asks = market.menu["positions"], [agent.forecast for agent in folds]
                largest = max(menu, key=lambda each: (abs(each), each))
                horizon = f"return of a position of {largest:g} over the next bar"
                forecasts.append(one_bar_forecasts(market, name, own, asks, menu.index(largest)))
            else:
                asks = [agent.return_distribution for agent in folds]
                forecasts.append(discounted_forecasts(market, name, own, asks, actions, gamma))
    table = pd.concat(forecasts, axis=1, sort=True)
    return calibrate(
        *(table[[column]].to_numpy() for column in ("mean", "quantile", "realised")),
        horizon=horizon,
        confidence=config.evaluation.confidence,
    )


def _last_distribution(
    agent: Any, dataset: Dataset, records: dict[str, Any]
) -> tuple[Any, Any] | None:
    """Atoms and probabilities of the first action branch, at the first series' last bar."""
    if agent.settings.head == "scalar":
        return None
    series = dataset.market.series
    name = next((n for n in records if len(series[n]) > dataset.features[-1].lookback), None)
    if name is None:
        return None
    record = records[name]
    state = record.iloc[-1]
    trade_return = state.get("trade_return", 0.0)
    position = state.position * (dataset.market.portfolio or 1)
    with quiet:
        seen = dataset.market.observe(name, dataset.features[-1], position, trade_return)
    atoms, probabilities = agent.return_distribution(seen)
    return (atoms[0], probabilities[0]) if dataset.market.bracket else (atoms, probabilities)


def judge_own(run: RunFolder, dataset: Dataset | None) -> None:
    """The run's own test, at the end of its training."""
    if dataset is None:
        outcome = judge_on_env(run, run.config)
    else:
        outcome, test = evaluate_as_trial(run, run.config, dataset, None, run.home)
        test.record(run.home)
    owner.write_results(outcome, run.path)


def evaluate_as_trial(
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
