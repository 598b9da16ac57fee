"""Evaluate a run on an env, or at a desk, on episodes that it did not learn from."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from fox_agent.agent.seeding import derived_seed
from fox_agent.errors import InvalidInputError
from fox_agent.evaluation.calibration import calibrate_returns
from fox_agent.evaluation.desks import assess_desk
from fox_agent.evaluation.report.episodes import render_episodes
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.config.schema import INCIDENTAL
from fox_agent.experiment.data import desk_bars
from fox_agent.experiment.execution.agents import load_agent
from fox_agent.experiment.isolation import isolated
from fox_agent.experiment.store.folder import RunFolder
from fox_agent.experiment.store.multiple_testing import Trial
from fox_agent.experiment.store.owner import ResultFiles

_CALIBRATED_SEEDS, _CALIBRATED_EPISODES = 10, 200


def evaluate_on_env(run: RunFolder, config: Config, seed: int = 0) -> ResultFiles:
    """Run greedy episodes, with env seeds that neither training nor validation used."""
    rows: list[dict[str, Any]] = []
    predictions: list[Any] = []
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
            if agent.settings.head != "scalar" and len(predictions) < _CALIBRATED_SEEDS:
                episodes = min(config.run.episodes, _CALIBRATED_EPISODES)
                own_seed = derived_seed(seed, "calibration", len(predictions))
                predictions.append(agent.predicted_returns(None, episodes, own_seed))
        statistics = {
            f"{f.__name__}_return": float(f(returns)) for f in (np.mean, np.std, min, max)
        }
        steps = run.training(job)["best"]["steps"]
        rows.append({"seed": job.seed, "checkpoint_steps": steps, **statistics})
        rows[-1]["returns"] = returns.tolist()
    metrics = {
        "env": config.run.env,
        "episodes": config.run.episodes,
        **_over_seeds([row["mean_return"] for row in rows]),
        "seeds": rows,
        "calibration": calibrate_returns(predictions) if predictions else None,
    }
    trainings = [run.training(job) for job in run.jobs]
    return ResultFiles(metrics, render_episodes(metrics, trainings, config.to_yaml()))


def evaluate_at_desk(
    run: RunFolder, config: Config, seed: int = 0, frame: Any = None, out: Path | None = None
) -> tuple[ResultFiles, Trial | None]:
    """Test the agents beside rules that are tuned where they learned. The caller records the trial.

    ``frame`` is a DataFrame of other bars to test on.
    """
    bars = own = desk_bars.DeskBars.load(run)
    if config.desk != run.config.desk or (config.desk_bars is None) != (own is None):
        kind = "simulated paths" if own is None else "bars"
        raise InvalidInputError(
            f"{run.home} can be evaluated on {run.config.desk} with {kind} alone"
        )
    trial, trials = None, 1
    if own is not None:
        bars = own.retested(config, run.config, frame)
        terms = {name: value for name, value in config.run.env_kwargs.items() if name != "bars"}
        recipe = {n: v for n, v in config.values().items() if n not in (*INCIDENTAL, "confidence")}
        trial = Trial.of(
            recipe | {"env_kwargs": terms}, {"": bars.frame}, bars.test_period, config.desk or ""
        )
        trials = trial.count(run.home, out or run.home)
    home = desk_bars.training_desk(dataclasses.replace(config, run=run.config.run), own)
    desk, trainings = desk_bars.held_out_desk(config, bars), [*map(run.training, run.jobs)]
    with isolated(config.run.threads):
        agents = [
            load_agent(run, job, config, env=desk.env_id, env_kwargs=desk.terms) for job in run.jobs
        ]
        rules = home.tuned_rules(derived_seed(0, "rules"))
        test = config.run.episodes, derived_seed(seed, "test"), config.evaluation.confidence
        found = assess_desk(desk, agents, rules, *test, trials)
        has_distribution = config.agent.head != "scalar" and home.terms.get("reward") != "denoised"
        predictions = [
            agent.predicted_returns(None, _CALIBRATED_EPISODES, derived_seed(seed, "calibration"))
            for agent in agents[: int(has_distribution)]
        ]
    found |= {"bars": bars and bars.name, "test": bars and bars.test_period.to_dict()}
    metrics = {
        "env": config.run.env,
        "episodes": found["episodes"],
        **_over_seeds([row["mean"] for row in found["agent"]["seeds"]]),
        "seeds": [
            {"seed": job.seed, "checkpoint_steps": training["best"]["steps"], **row}
            for job, training, row in zip(
                run.jobs, trainings, found["agent"].pop("seeds"), strict=True
            )
        ],
        "desk": found,
        # Overlapping windows are not independent, so with bars the coverage has no interval.
        "calibration": calibrate_returns(predictions, intervals=bars is None)
        if predictions
        else None,
    }
    return ResultFiles(metrics, render_episodes(metrics, trainings, config.to_yaml())), trial


def _over_seeds(means: list[float]) -> dict[str, float]:
    return {"mean_return": float(np.mean(means)), "median_return": float(np.median(means))}
