"""The effects that a run's agents have found. Does not import Lightning."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.agent.counterfactual.effects import effects_at
from fox_agent.evaluation.effects import FoldAgents, measure_effects
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.data.dataset import Dataset
from fox_agent.experiment.isolation import isolated
from fox_agent.experiment.store.checkpoints import load_best
from fox_agent.experiment.store.folder import Job, RunFolder


def explain(run: RunFolder) -> list[dict[str, Any]]:
    with isolated(run.config.run.threads):
        agents = {job: load_best(StoredAgent, run, job, run.config) for job in run.jobs}
        return effects_of(run.config, Dataset.load(run), agents)


def effects_of(config: Config, dataset: Dataset, agents: Mapping[Job, Any]) -> list[dict[str, Any]]:
    folds = [
        FoldAgents(
            fold.learned(config.learns_validation),
            fold.test if dataset.has_test else None,
            features,
            [
                functools.partial(effects_at, agent._policy)
                for job, agent in agents.items()
                if job.fold == number
            ],
        )
        for number, (fold, features) in enumerate(zip(dataset.folds, dataset.features, strict=True))
    ]
    return measure_effects(dataset.market, folds)
