"""The callback that connects a stock algorithm to `PrioritizedReplayBuffer`, and its checks."""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EventCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from torch import nn

from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_agent.replay.options import MAX_BATCH_SIZE, MAX_N_STEPS, checked_int
from fox_agent.sb3.algorithms import Algorithm, describe
from fox_agent.sb3.buffer import PrioritizedReplayBuffer
from fox_agent.sb3.hooks import GradientHooks, UnfamiliarLoopError

_ITEMS_PER_STEP = 500  # metrics read every priority, so a larger buffer refreshes them less often
_ONLY_ONE = "Pass only one PrioritizedReplayCallback to learn()."

_DRY_RUN_ROWS = 16


class PrioritizedReplayCallback(BaseCallback):
    """Makes DQN, QR-DQN, SAC, TD3, DDPG and TQC learn from a `PrioritizedReplayBuffer`.

    At every gradient step it weights the value loss and updates the batch's priorities. It also
    moves beta with the run's progress, and logs the buffer's metrics under `replay/`. Its hooks
    are on the networks only during gradient steps, so saving and evaluating are not affected.
    """

    model: Any

    def _on_training_start(self) -> None:
        algorithm = describe(self.model)
        buffer = self._buffer = self.model.replay_buffer
        if not isinstance(buffer, PrioritizedReplayBuffer):
            raise InvalidTypeError(
                f"PrioritizedReplayCallback needs a PrioritizedReplayBuffer, but the model has a "
                f"{type(buffer).__name__}. Pass it replay_buffer_class=PrioritizedReplayBuffer."
            )
        self._check_placement()
        self._check_shapes()
        self._detach()  # an exception in an earlier run may have left its hooks behind
        self._hooks = GradientHooks(algorithm, buffer.update_priorities)
        self._metrics: dict[str, float] = {}
        self._metrics_due = 0
        self._counts = self.model._n_updates, 0  # gradient steps by SB3's count, and by the hooks'
        self._copy_n_step_settings()
        _check_training_loop(self.model)
        buffer._replay.cut()  # learn() may just have reset the envs

    def _on_rollout_start(self) -> None:
        if self.model._n_updates == self._counts[0]:
            self._hooks.forget_unused()
        self._hooks.finish()
        self._detach()
        counts = self.model._n_updates, self._hooks.steps
        if counts[0] > self._counts[0] and counts[1] == self._counts[1]:
            self._hooks.refuse("it trained without drawing from the buffer")
        self._counts = counts

    def _on_step(self) -> bool:
        if True in (dones := self.locals["dones"].tolist()):
            # SB3 dumps its logger after the step that ends every `log_interval`-th episode.
            interval = self.locals.get("log_interval")
            if interval and self.model._episode_num % interval + sum(dones) >= interval:
                self._record()
        return True

    def _on_rollout_end(self) -> None:
        if self._buffer._hooks is not None:
            raise RuntimeError(_ONLY_ONE)
        if self.model.replay_buffer is not self._buffer:
            raise InvalidInputError(
                "The model's replay buffer was replaced during learn(). Load or assign a buffer "
                "between two calls of learn()."
            )
        if self._buffer._beta_by_progress:
            self._buffer._replay.set_progress(1 - self.model._current_progress_remaining)
        self._hooks.attach()
        self._buffer._hooks = self._hooks

    def _on_training_end(self) -> None:
        self._on_rollout_start()
        self._metrics_due = 0
        self._record()

    def _check_placement(self) -> None:
        if isinstance(self.parent, EventCallback):
            raise InvalidInputError(
                f"{type(self.parent).__name__} does not tell PrioritizedReplayCallback of gradient "
                "steps. Pass the two side by side: learn(callback=[one, other])."
            )
        if _count(self.locals.get("callback")) > 1:
            raise RuntimeError(_ONLY_ONE)

    def _check_shapes(self) -> None:
        """Refuse a loaded or assigned buffer that was made for another model."""
        buffer, model = self._buffer, self.model
        checked_int("batch_size", model.batch_size, 1, MAX_BATCH_SIZE)
        pairs = {
            "n_envs": (buffer.n_envs, model.n_envs),
            "observations of shape": (buffer.obs_shape, get_obs_shape(model.observation_space)),
            "actions of size": (buffer.action_dim, get_action_dim(model.action_space)),
        }
        for what, (own, wanted) in pairs.items():
            if own != wanted:
                raise InvalidInputError(
                    f"The replay buffer was made for {what} {own}, but the model has {wanted}. "
                    "Use an env like the one that filled the buffer, or start with an empty one."
                )

    def _detach(self) -> None:
        if self._buffer._hooks is not None:
            self._buffer._hooks.detach()
            self._buffer._hooks = None

    def _copy_n_step_settings(self) -> None:
        """Give the buffer the model's n_steps and gamma, which SB3 withholds from a custom one."""
        buffer, model = self._buffer, self.model
        if not buffer._given["n_steps"]:
            buffer.n_steps = checked_int("n_steps", model.n_steps, 1, MAX_N_STEPS)
        if not buffer._given["gamma"]:
            buffer.gamma = model.gamma
        if buffer.n_steps > 1 and buffer.gamma != model.gamma:
            warnings.warn(
                f"The buffer discounts n-step returns by {buffer.gamma}, but the model's gamma is "
                f"{model.gamma}. Leave gamma out of replay_buffer_kwargs to use the model's.",
                stacklevel=2,
            )

    def _record(self) -> None:
        if self.n_calls >= self._metrics_due:
            self._metrics = self._buffer.metrics()
            self._metrics_due = self.n_calls + int(self._metrics["size"]) // _ITEMS_PER_STEP
        for name, value in self._metrics.items():
            self.logger.record(f"replay/{name}", value)


def _count(callback: Any) -> int:
    """Return how many `PrioritizedReplayCallback`s a callback or a list of them holds."""
    if isinstance(callback, CallbackList):
        return sum(map(_count, callback.callbacks))
    return isinstance(callback, PrioritizedReplayCallback)


class _StopDryRun(BaseException):
    """Leaves `train` at the value network's first optimiser step, so the rest never runs."""


def _check_training_loop(model: Any) -> None:
    """Dry-run a subclass's own `train`, and raise `UnfamiliarLoopError` if it is not supported.

    In a real run a changed target can hide for thousands of updates: double Q equals the stock
    target while both networks favour the same action. The dummy model's networks are made to
    disagree, from a fixed seed, so that a class gets the same verdict in every run.
    """
    package = type(model).train.__module__.partition(".")[0]
    if package in ("stable_baselines3", "sb3_contrib") or "train" in vars(model):
        return
    try:
        with _forked_rng(model.device), warnings.catch_warnings(action="ignore"):
            _dry_run(_dummy_model(model))
    except UnfamiliarLoopError:
        raise
    except Exception:
        return  # it needs a real run, whose first gradient step is audited anyway


def _dummy_model(model: Any) -> Any:
    """Return a copy of the model with new networks and a small buffer of random steps."""
    dummy = copy.copy(model)
    for name, value in vars(model).items():
        if isinstance(value, list | dict | set | deque):
            setattr(dummy, name, copy.copy(value))
    dummy.seed = dummy.replay_buffer = dummy._vec_normalize_env = None
    dummy.n_envs = dummy.buffer_size = _DRY_RUN_ROWS
    dummy.optimize_memory_usage = False
    dummy.replay_buffer_class, dummy.replay_buffer_kwargs = PrioritizedReplayBuffer, {}
    dummy._setup_model()
    dummy.set_logger(Logger(None, []))

    buffer, rng = dummy.replay_buffer, np.random.default_rng(0)
    buffer.n_steps, buffer.gamma = model.replay_buffer.n_steps, model.replay_buffer.gamma
    obs, next_obs = (_random_batch(model.observation_space, rng) for _ in range(2))
    # Small rewards, since a Huber loss has one gradient for all large errors.
    reward, done = rng.normal(0, 0.1, _DRY_RUN_ROWS), np.arange(_DRY_RUN_ROWS) == 0
    action = _random_batch(model.action_space, rng)
    buffer.add(obs, next_obs, action, reward, done, [{}] * _DRY_RUN_ROWS)
    return dummy


def _dry_run(dummy: Any) -> None:
    def stop(*_: Any) -> None:
        raise _StopDryRun

    algorithm, buffer = describe(dummy), dummy.replay_buffer
    _negate_target(algorithm)
    hooks = buffer._hooks = GradientHooks(algorithm, buffer.update_priorities)
    hooks.attach()
    owner: Any = algorithm.online if algorithm.takes_actions else dummy.policy
    owner.optimizer.register_step_pre_hook(stop)
    with contextlib.suppress(_StopDryRun):
        dummy.train(gradient_steps=1, batch_size=dummy.batch_size)
    hooks.finish()


@torch.no_grad()
def _negate_target(algorithm: Algorithm) -> None:
    """Negate the target network's last layer, so that it ranks actions in the opposite order."""
    layers = [layer for layer in algorithm.target.modules() if isinstance(layer, nn.Linear)]
    for parameter in layers[-1].parameters():
        parameter.neg_()


def _random_batch(space: spaces.Space, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _random_batch(part, rng) for key, part in space.items()}
    if isinstance(space, spaces.Box):
        values = rng.normal(size=(_DRY_RUN_ROWS, *space.shape))
        return values.clip(space.low, space.high).astype(space.dtype)
    own = copy.deepcopy(space)
    own.seed(int(rng.integers(2**31)))
    return np.stack([own.sample() for _ in range(_DRY_RUN_ROWS)])


@contextlib.contextmanager
def _forked_rng(device: torch.device) -> Iterator[None]:
    """Restore the global generators afterwards, so that the dry run cannot affect the real one."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(0)  # SB3 makes its networks on the host
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
