"""The envs of a comparison."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from fox_agent.agent.rollout.env_source import find_spec, make_by_id, spaces_of
from fox_agent.errors import InvalidInputError, SettingError, SettingTypeError
from fox_agent.ranges import Range, check_fields, ranged

EnvMaker = str | Callable[..., gym.Env | VectorEnv]


@dataclasses.dataclass(frozen=True)
class Task:
    """An env of a comparison, with the terms that are its own.

    Args:
        env: An id, or a function that makes an `Env` or a `VectorEnv`.
        env_kwargs: Keyword arguments for the id or the function.
        steps: The budget of each run, in place of the comparison's.
        eval_env_kwargs: Changes to ``env_kwargs`` for evaluation, such as later bars.
        score: Maps a policy, which is a function from a batch of observations to actions, to its
            score. It replaces the mean return of episodes.
        bounds: The scores that count as 0 and 1 when envs are pooled, such as a random policy's and
            an expert's. None takes the comparison's worst and best run.
    """

    env: Any
    env_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    steps: int | None = ranged(None, at_least=1, at_most=10**12)
    eval_env_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    score: Any = None
    bounds: Any = None

    def __post_init__(self) -> None:
        check_fields(self)
        if not (isinstance(self.env, str) or callable(self.env)):
            wanted = "an id, or a function that makes one, since each run needs its own"
            raise SettingTypeError("an env", self.env, wanted)
        if not (self.score is None or callable(self.score)):
            raise SettingTypeError("score", self.score, "a function of a policy")
        if self.bounds is not None:
            ends = self.bounds if isinstance(self.bounds, Sequence) else ()
            ends = [Range().checked("bounds", float, end) for end in ends]
            if len(ends) != 2 or ends[0] >= ends[1]:
                raise SettingError("bounds", self.bounds, "two rising numbers")

    def make(self, **changes: Any) -> Any:
        kwargs = {**self.env_kwargs, **changes}
        if isinstance(self.env, str):
            is_single = find_spec(self.env).entry_point is not None
            return make_by_id(gym.make if is_single else gym.make_vec, self.env, kwargs)
        if not isinstance(made := self.env(**kwargs), gym.Env | VectorEnv):
            raise SettingTypeError("what an env function returns", made, "a Gymnasium env")
        return made

    def for_c51(self) -> tuple[EnvMaker, Mapping[str, Any]]:
        """The id, which lets `C51` use the native vector env, unless that is another task."""
        if isinstance(self.env, str) and find_spec(self.env).vector_entry_point is not None:
            try:
                native = gym.make_vec(self.env, **self.env_kwargs)
            except TypeError:  # a keyword that only the single env knows
                return self.make, {}
            with closing(native), closing(self.make()) as single:
                if spaces_of(native) != spaces_of(single):  # Atari's is preprocessed.
                    return self.make, {}
        return self.env, self.env_kwargs


def tasks_of(envs: Any, steps: int) -> dict[str, Task]:
    """Name each env, fill in its budget, and make it once, so that a bad one fails now."""
    if isinstance(envs, Mapping):
        named = [(str(name), env) for name, env in envs.items()]
    else:
        named = [(_name(env), env) for env in (envs if isinstance(envs, list | tuple) else [envs])]
    if not named:
        raise InvalidInputError("envs is empty: give an env id such as CartPole-v1, or several")
    tasks: dict[str, Task] = {}
    for name, env in named:
        if name in tasks:
            raise InvalidInputError(f"two envs are called {name}: give a dict of them, by name")
        task = env if isinstance(env, Task) else Task(env)
        tasks[name] = task = dataclasses.replace(task, steps=task.steps or steps)
        with closing(task.make()) as made:
            replays_bars = getattr(made.unwrapped, "replays_bars", False)
        if replays_bars and not (task.eval_env_kwargs or task.score):
            raise InvalidInputError(
                f"{name} replays price bars, so agents would be scored on the bars that they "
                "learned from. Use train, which holds later bars out, or give a Task whose "
                "eval_env_kwargs name later ones"
            )
    return tasks


def _name(env: Any) -> str:
    env = env.env if isinstance(env, Task) else env
    if isinstance(env, str):
        return env.rpartition(":")[2]
    env = env.func if isinstance(env, functools.partial) else env
    return getattr(env, "__name__", "env").replace("<lambda>", "env")
