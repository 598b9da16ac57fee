"""Build a job's agent, or load its selected checkpoint."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from fox_agent.agent.c51 import C51
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.settings import changed_dqn_only_settings
from fox_agent.errors import InvalidInputError
from fox_agent.evaluation.accounts import net_log_return
from fox_agent.evaluation.decisions import Segment
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.data.desk_bars import DeskBars, held_out_desk, training_desk
from fox_agent.experiment.devices import has_device
from fox_agent.experiment.isolation import isolated
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.store.checkpoints import load_best
from fox_agent.experiment.store.folder import Job, RunFolder

if TYPE_CHECKING:
    from fox_agent.experiment.data.dataset import Dataset


def check_agent(config: Config, job: Job, dataset: Dataset | DeskBars | None) -> None:
    """Refuse a missing device, and an env or settings that the agent would refuse."""
    name = config.run.accelerator
    if name not in ("auto", "cpu") and not has_device(name):
        raise InvalidInputError(
            Message(
                f"accelerator is {name}, but torch finds no such device: use ",
                option("accelerator", "cpu"),
                ", or see fox-agent doctor",
            )
        )
    with isolated(config.run.threads):
        make_agent(config, job, dataset)


def make_agent(config: Config, job: Job, dataset: Dataset | DeskBars | None) -> C51:
    """A new agent for ``job``.

    On prices, its validation score is its log return after costs over the validation period. If it
    trains on that period too, the score comes from its out-of-fold blocks.
    """
    settings = dataclasses.asdict(dataclasses.replace(config.agent, seed=job.seed))
    if isinstance(dataset, DeskBars) or (dataset is None and config.desk):
        desk, seed = training_desk(config, dataset), derived_seed(0, "validation")
        score = functools.partial(desk.score, seed=seed)
        return C51(desk.env_id, env_kwargs=desk.terms, validation=score, **settings)
    if dataset is None:
        return C51(config.run.env or "", env_kwargs=config.run.env_kwargs, **settings)
    market, fold, features = dataset.market, dataset.folds[job.fold], dataset.features[job.fold]

    def validation(agent: Any) -> float:
        return net_log_return(market, Segment(fold.validation, features, agent.predict))

    learned = fold.learned(config.learns_validation)
    env, keywords = market.training_env(learned, features, config.trading.episode_length)
    settings["counterfactual"] = config.counterfactual
    if config.counterfactual:  # The run has warned of these already.
        settings |= changed_dqn_only_settings(config.agent)
    validates = None if config.learns_validation else validation
    return C51(env, env_kwargs=keywords, validation=validates, **settings)


def desk_envs(run: RunFolder) -> dict[str, Any]:
    """The keywords that give a loaded agent its desk, with the test's bars for evaluation."""
    bars = DeskBars.load(run)
    training, test = (
        training_desk(run.config, bars),
        held_out_desk(run.config, bars),
    )
    envs = {"env": training.env_id, "env_kwargs": training.terms}
    return envs | {"eval_env": test.env_id, "eval_env_kwargs": test.terms}


def load_agent(run: RunFolder, job: Job, config: Config, **overrides: Any) -> C51:
    """Load the job's best checkpoint, with the ``cvar`` of ``config``.

    It has no env unless ``overrides`` give one, since an env id in a checkpoint could import
    anything.
    """
    envs = dict.fromkeys(["env", "env_kwargs", "eval_env", "eval_env_kwargs"])
    return load_best(C51.load_from_checkpoint, run, job, config, **envs | overrides)
