"""One way to train and to act, for a `C51`, a Stable-Baselines3 model and a fixed rule."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from fox_agent.agent.rollout.env_source import spaces_of
from fox_agent.agent.spaces.masks import masks_from_info, valid_actions
from fox_agent.errors import InvalidInputError, SettingTypeError
from fox_agent.experiment.isolation import quiet_trainer

# Called before the policy learns from any more data, with the env steps that it will then have had.
Progress = Callable[[int], None]


class Contestant(ABC):
    """An agent in one run.

    Attributes:
        seed: The seed that the model was given, if it has one.
        steps: The env steps that it has taken.
    """

    seed: int | None = None
    steps = 0

    @abstractmethod
    def learn(self, steps: int, progress: Progress) -> None:
        """Train on at most ``steps`` env steps."""

    @abstractmethod
    def act(self, obs: Any, rewards: np.ndarray | None, info: dict[str, Any]) -> Any:
        """Greedy actions for a batch of episodes, which begin if ``rewards`` is None."""


def contestant_of(made: Any, envs: VectorEnv) -> Contestant:
    """Wrap what an agent's function returned. ``envs`` are those that will score it."""
    # A model's library has been imported already, and the other need not be.
    c51, sb3 = map(sys.modules.get, ("fox_agent.agent.c51", "stable_baselines3.common.base_class"))
    if c51 and isinstance(made, c51.C51):
        return _C51(made)
    if sb3 and isinstance(made, sb3.BaseAlgorithm):
        return _Sb3Model(made, envs)
    if callable(made) and not hasattr(made, "predict"):
        return _Rule(made, envs)
    wanted = "a fox_agent.C51, a Stable-Baselines3 model, or a rule of the observations"
    raise SettingTypeError("what an agent's function returns", made, wanted)


def _check_untrained(steps: int) -> None:
    if steps:
        raise InvalidInputError(
            f"the agent has had {steps:,} steps already. Return it untrained, and compare trains "
            "it. To enter a trained one as it is, give its predict method as a rule"
        )


class _C51(Contestant):
    def __init__(self, agent: Any) -> None:
        _check_untrained(agent.env_steps)
        self._agent, self._actor, self.seed = agent, agent.actor(), agent.settings.seed

    def learn(self, steps: int, progress: Progress) -> None:
        from pytorch_lightning import Callback, Trainer

        from fox_agent.agent.lightning.schedule import EpochSchedule
        from fox_agent.experiment.devices import claimed_device

        agent, envs = self._agent, self._agent._envs.num_envs
        schedule = EpochSchedule(agent.settings, envs)
        if not (rounds := schedule.rounds_within(steps)):
            least = schedule.vector_steps(0) * envs
            raise InvalidInputError(f"this agent needs at least {least:,} steps, not {steps:,}")

        class Watch(Callback):
            def on_train_batch_start(
                self, trainer: Any, agent: Any, batch: Any, index: int
            ) -> None:
                progress(agent.env_steps + schedule.vector_steps(index) * envs)

        with quiet_trainer, claimed_device(agent) as device:
            Trainer(
                max_epochs=math.ceil(rounds / schedule.rounds_per_epoch),
                max_steps=rounds,
                **device,
                callbacks=[Watch()],
                logger=False,
                limit_val_batches=0,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(agent)
        self.steps = agent.env_steps
        agent.drop_replay()

    def act(self, obs: Any, rewards: np.ndarray | None, info: dict[str, Any]) -> Any:
        mask = None
        if self._agent.settings.action_mask and "action_mask" in info:
            sizes = self._agent._policy.layout.actions.sizes
            every = np.ones(len(info["action_mask"]), bool)
            mask = masks_from_info(info, every, sizes, every)[:, valid_actions(sizes)]
        if rewards is None:
            return self._actor.reset(obs, action_mask=mask)
        return self._actor.step(obs, rewards, action_mask=mask)


class _Sb3Model(Contestant):
    def __init__(self, model: Any, envs: VectorEnv) -> None:
        from stable_baselines3.common.preprocessing import is_image_space
        from stable_baselines3.common.vec_env import VecTransposeImage

        _check_untrained(model.num_timesteps)
        observations, actions = spaces_of(envs)
        accepted = [observations]
        if is_image_space(observations):
            accepted.append(VecTransposeImage.transpose_space(observations))  # type: ignore[arg-type]
        is_plain = observations.shape is not None and model.get_vec_normalize_env() is None
        if model.action_space != actions or (is_plain and model.observation_space not in accepted):
            raise InvalidInputError(
                f"the model has {model.observation_space} and {model.action_space}, and would be "
                f"scored on {observations} and {actions}. Put wrappers in a function among the "
                "envs, so that every agent gets them"
            )
        self._model, self.seed = model, model.seed
        self._state: Any = None

    def learn(self, steps: int, progress: Progress) -> None:
        from stable_baselines3.common.callbacks import BaseCallback

        from fox_agent.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback

        model = self._model

        class Watch(BaseCallback):
            def _on_step(self) -> bool:
                progress(model.num_timesteps)
                return bool(model.num_timesteps <= steps)  # SB3 would finish its rollout.

        callbacks: list[BaseCallback] = [Watch()]
        if isinstance(getattr(model, "replay_buffer", None), PrioritizedReplayBuffer):
            callbacks.append(PrioritizedReplayCallback())
        model.learn(steps, callback=callbacks)
        self.steps = min(model.num_timesteps, steps)

    def act(self, obs: Any, rewards: np.ndarray | None, info: dict[str, Any]) -> Any:
        if (normaliser := self._model.get_vec_normalize_env()) is not None:
            obs = normaliser.normalize_obs(obs)
        state = None if rewards is None else self._state  # of a recurrent policy
        actions, self._state = self._model.predict(obs, state, deterministic=True)
        return actions


class _Rule(Contestant):
    """A rule may be written for one observation, or for a batch."""

    def __init__(self, rule: Callable[[Any], Any], envs: VectorEnv) -> None:
        self._rule, self._batched_space = rule, envs.observation_space
        self._actions = envs.single_action_space
        first = next(iter(iterate(envs.observation_space, envs.reset(seed=0)[0])))
        self._is_single = False
        with suppress(IndexError, TypeError, ValueError):
            self._is_single = np.shape(rule(first)) == self._actions.shape

    def learn(self, steps: int, progress: Progress) -> None:
        pass

    def act(self, obs: Any, rewards: np.ndarray | None, info: dict[str, Any]) -> Any:
        space, rows = self._actions, list(iterate(self._batched_space, obs))
        given = np.asarray([*map(self._rule, rows)] if self._is_single else self._rule(obs))
        actions = given.astype(space.dtype) if given.dtype.kind in "biuf" else None
        is_exact = np.dtype(space.dtype).kind == "f" or np.array_equal(actions, given)  # type: ignore[arg-type]
        if actions is None or not is_exact or actions not in batch_space(space, len(rows)):
            raise InvalidInputError(
                f"a rule must give an action in {space} for each observation, and gave {given!r}"
            )
        return actions
