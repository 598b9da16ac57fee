"""Try a subclass's own `train` on a stand-in, before the run has taken a step.

In a real run a changed target can hide for thousands of updates: double Q equals the stock target
for as long as both networks favour the same action. The stand-in's networks are made to disagree,
from a fixed seed, so that a class gets the same verdict in every run.
"""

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
from stable_baselines3.common.logger import Logger
from torch import nn

from fox_agent.sb3.algorithms import Algorithm, describe
from fox_agent.sb3.buffer import PrioritizedReplayBuffer
from fox_agent.sb3.hooks import GradientHooks, UnfamiliarLoopError

_ROWS = 16


class _Done(BaseException):
    """Leaves `train` at the value network's first step, so the rest of it never runs."""


def check_training_loop(model: Any) -> None:
    """Raise `UnfamiliarLoopError` if the hooks cannot serve the `train` of the model's class."""
    package = type(model).train.__module__.partition(".")[0]
    if package in ("stable_baselines3", "sb3_contrib") or "train" in vars(model):
        return
    try:
        with _own_randomness(model.device), warnings.catch_warnings(action="ignore"):
            _try(_stand_in(model))
    except UnfamiliarLoopError:
        raise
    except Exception:
        return  # it needs something of a real run, whose first gradient step is audited too


def _stand_in(model: Any) -> Any:
    """A model with new networks and a small buffer of made-up steps."""
    twin = copy.copy(model)
    for name, value in vars(model).items():
        if isinstance(value, list | dict | set | deque):
            setattr(twin, name, copy.copy(value))
    twin.seed = twin.replay_buffer = twin._vec_normalize_env = None
    twin.n_envs, twin.buffer_size, twin.optimize_memory_usage = _ROWS, _ROWS, False
    twin.replay_buffer_class, twin.replay_buffer_kwargs = PrioritizedReplayBuffer, {}
    twin._setup_model()
    twin.set_logger(Logger(None, []))

    buffer, rng = twin.replay_buffer, np.random.default_rng(0)
    buffer.n_steps, buffer.gamma = model.replay_buffer.n_steps, model.replay_buffer.gamma
    obs, next_obs = (_made_up(model.observation_space, rng) for _ in range(2))
    # Small rewards, since a Huber loss has one gradient for all large errors.
    reward, done = rng.normal(0, 0.1, _ROWS), np.arange(_ROWS) == 0
    buffer.add(obs, next_obs, _made_up(model.action_space, rng), reward, done, [{}] * _ROWS)
    return twin


def _try(twin: Any) -> None:
    def stop(*_: Any) -> None:
        raise _Done

    algorithm, buffer = describe(twin), twin.replay_buffer
    _set_apart(algorithm)
    hooks = buffer._hooks = GradientHooks(algorithm, buffer.update_priorities)
    hooks.attach()
    owner: Any = algorithm.online if algorithm.takes_actions else twin.policy
    owner.optimizer.register_step_pre_hook(stop)
    with contextlib.suppress(_Done):
        twin.train(gradient_steps=1, batch_size=twin.batch_size)
    hooks.finish()


@torch.no_grad()
def _set_apart(algorithm: Algorithm) -> None:
    """The target network starts as a copy. Negated, it likes least what the other likes most."""
    layers = [layer for layer in algorithm.target.modules() if isinstance(layer, nn.Linear)]
    for parameter in layers[-1].parameters():
        parameter.neg_()


def _made_up(space: spaces.Space, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _made_up(part, rng) for key, part in space.items()}
    if isinstance(space, spaces.Box):
        return (
            rng.normal(size=(_ROWS, *space.shape)).clip(space.low, space.high).astype(space.dtype)
        )
    own = copy.deepcopy(space)
    own.seed(int(rng.integers(2**31)))
    return np.stack([own.sample() for _ in range(_ROWS)])


@contextlib.contextmanager
def _own_randomness(device: torch.device) -> Iterator[None]:
    """The run's random numbers are the same with the trial as without."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(0)  # SB3 makes its networks on the host
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
