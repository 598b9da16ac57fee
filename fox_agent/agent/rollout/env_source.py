"""Where vector envs come from: an id, a function, an Env or a VectorEnv."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fox_agent.agent.rollout.runner import EnvRunner
from fox_agent.agent.rollout.workers import Workers
from fox_agent.agent.rollout.wrappers import (
    CheckedShapes,
    OneEpisode,
    offered_counterfactuals,
    warn_of_running_statistics,
)
from fox_agent.agent.spaces.counterfactuals import Counterfactuals
from fox_agent.agent.spaces.from_gymnasium import read_layout
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import InvalidInputError, InvalidTypeError

EnvLike = str | gym.Env | VectorEnv | Callable[..., gym.Env | VectorEnv]

# `gym.make` takes these for itself, and a native vector env need not know them.
_MAKE_ARGUMENTS = {"max_episode_steps", "disable_env_checker"}


class EnvSource:
    """Opens vector envs on demand. An instance that the user made is used as it is, and left open.

    Attributes:
        layout: The env's observations and actions.
        size: How many envs there are, if that is not the caller's to choose.
        counterfactuals: Those that the env offers, if `ask` was set.
    """

    def __init__(
        self, env: EnvLike, kwargs: Mapping[str, Any] | None = None, *, ask: bool = False
    ) -> None:
        self.env = env
        self.kwargs = dict(kwargs or {})
        self.is_instance = isinstance(env, gym.Env | VectorEnv)
        if self.is_instance and self.kwargs:
            raise InvalidInputError(
                "env_kwargs need an env id or a function: this env is already made."
            )
        if not (self.is_instance or isinstance(env, str) or callable(env)):
            raise InvalidTypeError(
                "env must be an id, a function that makes an env, an Env or a VectorEnv, "
                f"not a {type(env).__name__}."
            )
        probe: Any = env if self.is_instance else self._make()
        try:
            self.layout: Layout = _layout_of(probe)
            warn_of_running_statistics(probe)
            given = offered_counterfactuals(probe) if ask else None
            self.counterfactuals = (
                None if given is None else Counterfactuals.read(given, self.layout)
            )
            self.size: int | None = None
            if isinstance(probe, VectorEnv) and not isinstance(env, str):
                self.size = probe.num_envs
        finally:
            if not self.is_instance:
                probe.close()

    def count(self, wanted: int | None, default: int) -> int:
        """How many envs `open` should be asked for."""
        if self.size is not None and wanted not in (None, self.size):
            raise InvalidInputError(
                f"num_envs is {wanted}, but the vector env holds {self.size}. Leave num_envs out."
            )
        return self.size or wanted or (1 if self.is_instance else default)

    def open(self, count: int, *, asynchronous: bool = False, single: bool = False) -> EnvRunner:
        """`count` envs, or the user's own vector env.

        With `single`, the caller needs only one episode of each env after each reset.
        """
        env = self.env
        if isinstance(env, VectorEnv):
            return EnvRunner(env, self.layout, owned=False)
        if self.size is not None:
            return EnvRunner(self._make(), self.layout)
        if isinstance(env, str):
            spec = _find(env)
            singly = asynchronous or not _MAKE_ARGUMENTS.isdisjoint(self.kwargs)
            if spec.vector_entry_point is not None and not (singly and spec.entry_point):
                return EnvRunner(gym.make_vec(env, count, **self.kwargs), self.layout)
        makers: list[Callable[[], Any]] = [self._make] * count
        if isinstance(env, gym.Env):
            envs = [env, *(_copy(env) for _ in range(count - 1))]
            makers = [functools.partial(_same, each) for each in envs]
        if single:
            makers = [functools.partial(_wrapped, make, OneEpisode) for make in makers]
        # DISABLED wastes no step, and lets the final observation be copied before the reset.
        if asynchronous:
            check = functools.partial(CheckedShapes, layout=self.layout.observations)
            makers = [functools.partial(_wrapped, make, check) for make in makers]
            return EnvRunner(Workers(makers), self.layout, resets_some=single)
        vector = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)
        vector.closed = self.is_instance  # or Gymnasium 1.2 closes the user's env as garbage
        return EnvRunner(vector, self.layout, owned=not self.is_instance, resets_some=single)

    def separate(self, kwargs: Mapping[str, Any] | None) -> "EnvSource":
        """A source of other envs like these. Raises ValueError if they cannot be copied."""
        if self.is_instance and not kwargs:
            return EnvSource(functools.partial(_copy, _copy(self.env)))
        return EnvSource(self.env, self.kwargs | dict(kwargs)) if kwargs else self

    def _make(self) -> Any:
        env: Any = self.env
        if isinstance(env, str):
            make = gym.make if _find(env).entry_point is not None else gym.make_vec
            try:
                return make(env, **self.kwargs)
            except gym.error.DependencyNotInstalled as error:
                raise InvalidInputError(
                    f"The env {env!r} needs another package: {error}"
                ) from error
        made = env(**self.kwargs)
        if not isinstance(made, gym.Env | VectorEnv):
            raise InvalidTypeError(
                f"The env function must return a Gymnasium Env, not a {type(made).__name__}."
            )
        return made


def _find(env_id: str) -> gym.envs.registration.EnvSpec:
    """The spec that `gym.make` would use: a `module:` prefix is imported, a version optional."""
    try:
        if env_id.startswith("Fox"):
            import fox_envs  # noqa: F401  (registers the ids, so the prefix can be left out)
        return gym.envs.registration._find_spec(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise InvalidInputError(
            f"Unknown env id {env_id!r}. {error} "
            "An env from another package is written 'package:Name-v0'."
        ) from None


def _layout_of(env: gym.Env | VectorEnv) -> Layout:
    if isinstance(env, VectorEnv):
        return read_layout(env.single_observation_space, env.single_action_space)
    return read_layout(env.observation_space, env.action_space)


def _same(env: gym.Env) -> gym.Env:
    return env


def _wrapped(make: Callable[[], gym.Env], wrap: Callable[[gym.Env], gym.Env]) -> gym.Env:
    return wrap(make())


def _copy(env: Any) -> Any:
    if isinstance(env, AsyncVectorEnv):
        return SyncVectorEnv(env.env_fns, autoreset_mode=AutoresetMode.DISABLED)
    if isinstance(env.unwrapped, AsyncVectorEnv):
        raise InvalidInputError("A wrapped AsyncVectorEnv cannot be copied.")
    try:
        return copy.deepcopy(env)
    except Exception as error:
        raise InvalidInputError(
            f"The env cannot be copied ({error}). Pass an id or a function that makes it."
        ) from error
