"""Evaluate a run's agents on held-out bars: at the end of training, and again on request."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.isolation import isolated
from fox_agent.experiment.store.folder import Job, RunFolder
from fox_agent.experiment.store.multiple_testing import Trial, recipe_of
from fox_agent.experiment.store.owner import ResultFiles

if TYPE_CHECKING:
    import pandas as pd

    from fox_agent.evaluation.assessment import Assessment
    from fox_agent.evaluation.decisions import Segment
    from fox_agent.evaluation.market import Market
    from fox_agent.evaluation.splits import Period
    from fox_agent.experiment.data.dataset import Dataset


def evaluate_on_prices(
    run: RunFolder,
    config: Config,
    dataset: Dataset,
    period: Period | None = None,
    *,
    trials: int = 1,
) -> ResultFiles:
    """Backtest each fold's agents on its test period, or the last fold's on ``period``.

    ``trials`` counts the recipes that have been tested on these bars, this one included.
    """
    from fox_agent.evaluation.report.prices import render_report
    from fox_agent.experiment.execution.explanation import effects_of

    last = run.folds[-1]
    best = run.best_seed(last)
    with isolated(config.run.threads):
        assessment, agents, segments = _assess(run, config, dataset, period, trials)
        calibration = _calibration(assessment, dataset.market, segments, agents, config)
        is_own_test = config.counterfactual and period is None
        effects = effects_of(config, dataset, agents) if is_own_test else None
        distribution = _last_distribution(
            agents[Job(last, best)], dataset, assessment.records[best]
        )
    trainings = {job: run.training(job) for job in agents}
    numbers = [last] if period else run.folds
    for number, fold in zip(numbers, assessment.metrics["folds"], strict=True):
        fold |= dataset.folds[number].to_dict() | {"test": fold["test"]}
        for row in fold["seeds"]:
            row["checkpoint"] = trainings[Job(number, row["seed"])]["best"]
    if len(config.seeds) == 1:
        text = "The verdict is about this one trained agent. --seeds 5 tests five."
        assessment.metrics["flags"]["one_seed"] = text
    assessment.metrics.update(
        {
            "best_seed": best,
            "calibration": calibration,
            "effects": effects,
            "risk_aversion": config.agent.risk_aversion,
            "cvar": config.agent.cvar,
            "counterfactual": config.counterfactual,
            "learned_validation": config.learns_validation,
            "data_warnings": dataset.data_warnings,
        }
    )
    report = render_report(
        assessment,
        dataset.market,
        curves=list(trainings.values()),
        distribution=distribution,
        notes=dataset.notes,
        settings=config.to_yaml(),
    )
    return ResultFiles(assessment.metrics, report, assessment.tables())


def tables_of(run: RunFolder) -> Mapping[str, pd.DataFrame]:
    """Recompute the tables of the run's own test."""
    from fox_agent.experiment.data.dataset import Dataset

    with isolated(run.config.run.threads):
        tables = _assess(run, run.config, Dataset.load(run), None)[0].tables()
    return {
        name: table.astype(dict.fromkeys(table.select_dtypes("category"), str))
        for name, table in tables.items()
    }


def _assess(
    run: RunFolder, config: Config, dataset: Dataset, period: Period | None, trials: int = 1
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
    in_sample = None
    if dataset.leaks:
        in_sample = "a feature seems to know the future"
    elif period and period.first <= dataset.folds[last].validation.last:
        in_sample = "the agent was trained or chosen on these dates, or on later ones"
    assessment = assess(
        dataset.market,
        segments,
        confidence=config.evaluation.confidence,
        in_sample=in_sample,
        trials=trials,
        original_costs=costs_of(run.config.trading),
    )
    return assessment, agents, segments


def _calibration(
    assessment: Assessment,
    market: Market,
    segments: Mapping[int, Sequence[Segment]],
    agents: Mapping[Job, Any],
    config: Config,
) -> dict[str, Any] | None:
    """The calibration of the agents' return distributions, or None for a scalar head."""
    import pandas as pd

    from fox_agent.evaluation.calibration import calibrate, discounted_forecasts, one_bar_forecasts

    if config.agent.head == "scalar":
        return None
    gamma, forecasts = config.agent.gamma, []
    horizon = f"return of the action taken and its later ones, discounted by {gamma:g} a bar"
    for seed, seed_segments in segments.items():
        folds = [agent for job, agent in agents.items() if job.seed == seed]
        for name, actions in assessment.actions[seed].items():
            if config.counterfactual:
                choices, methods = market.holdings, [agent.forecast for agent in folds]
                largest = max(choices, key=lambda each: (abs(each), each))
                horizon = f"return of a position of {largest:g} over the next bar"
                forecasts.append(
                    one_bar_forecasts(market, name, seed_segments, methods, choices.index(largest))
                )
            else:
                methods = [agent.return_distribution for agent in folds]
                forecasts.append(
                    discounted_forecasts(market, name, seed_segments, methods, actions, gamma)
                )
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
    from fox_agent.evaluation.volatility import side_levels

    if agent.settings.head == "scalar":
        return None
    series = dataset.market.series
    name = next((n for n in records if len(series[n]) > dataset.features[-1].lookback), None)
    if name is None:
        return None
    record = records[name]
    state = record.iloc[-1]
    trade_return = state.get("trade_return", 0.0)
    position = state.position * dataset.market.position_scale
    if dataset.market.target_volatility:
        position = float(side_levels(dataset.market, position))
    observation = dataset.market.observe(name, dataset.features[-1], position, trade_return)
    atoms, probabilities = agent.return_distribution(observation)
    return (atoms[0], probabilities[0]) if dataset.market.bracket else (atoms, probabilities)


def evaluate_new_run(run: RunFolder, dataset: Dataset | None) -> None:
    """Evaluate a run at the end of its training, and write the results into it."""
    if dataset is None:
        from fox_agent.experiment.execution.episodes import evaluate_at_desk, evaluate_on_env

        config = run.config
        results, trial = (
            evaluate_at_desk(run, config) if config.desk else (evaluate_on_env(run, config), None)
        )
    else:
        results, trial = evaluate_as_trial(run, run.config, dataset, None, run.home)
    if trial is not None:
        trial.record(run.home)
    results.write(run.path)


def evaluate_as_trial(
    run: RunFolder, config: Config, dataset: Dataset, period: Period | None, out: Path | None
) -> tuple[ResultFiles, Trial]:
    """`evaluate_on_prices`, corrected for earlier trials. The caller records the new trial."""
    tested = period or dataclasses.replace(dataset.folds[0].test, last=dataset.folds[-1].test.last)
    # The fitted feature statistics tell apart other training bars and other feature functions.
    fitted = [[f"{x:.6g}" for x in (*f.means, *f.scales)] for f in dataset.features]
    # The same agents at other costs are not a new trial: the verdict reports lower costs.
    recipe = recipe_of(dataclasses.replace(config, trading=run.config.trading))
    trial = Trial.of(recipe | {"fitted": fitted}, dataset.market.series, tested)
    trials = trial.count(run.home, out or run.home)
    return evaluate_on_prices(run, config, dataset, period, trials=trials), trial
