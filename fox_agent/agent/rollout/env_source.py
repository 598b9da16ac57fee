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
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.counterfactuals import Counterfactuals
from fox_agent.agent.spaces.from_gymnasium import read_layout, text_entries
from fox_agent.errors import InvalidInputError, InvalidTypeError

EnvLike = str | gym.Env | VectorEnv | Callable[..., gym.Env | VectorEnv]

# `gym.make` takes these for itself, and a native vector env need not know them.
_MAKE_ARGUMENTS = {"max_episode_steps", "disable_env_checker"}


class EnvSource:
    """Opens vector envs on demand. An instance that the user made is used as it is, and left open.

    Attributes:
        layout: The env's observations and actions, as an agent with these settings sees them.
        left_out: The observation's entries that it does not see.
        size: How many envs there are, if that is not the caller's to choose.
        counterfactuals: Those that the env offers, if `ask` was set.
    """

    def __init__(
        self,
        settings: C51Settings,
        env: EnvLike,
        kwargs: Mapping[str, Any] | None = None,
        *,
        ask: bool = False,
    ) -> None:
        self.env, self._settings = env, settings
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
        # A native vector env may have other spaces than its single one, as Atari's has.
        probe: Any = env if self.is_instance else self._native()
        self._is_native = isinstance(env, str) and probe is not None
        probe = self._make() if probe is None else probe
        try:
            spaces = _spaces_of(probe)
            self._own_layout, self.left_out = read_layout(*spaces), list(text_entries(spaces[0]))
            self.layout = self._own_layout.seen_with(settings.history, settings.action_mask)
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
        env, view = self.env, (self._settings.history, self._settings.action_mask)

        def runner(vector: VectorEnv, **options: bool) -> EnvRunner:
            return EnvRunner(vector, self._own_layout, *view, **options)

        if isinstance(env, VectorEnv):
            return runner(env, owned=False)
        if self.size is not None:
            return runner(self._make())
        if isinstance(env, str) and self._is_native:
            return runner(gym.make_vec(env, count, **self.kwargs))
        makers: list[Callable[[], Any]] = [self._make] * count
        if isinstance(env, gym.Env):
            envs = [env, *(_copy(env) for _ in range(count - 1))]
            makers = [functools.partial(_same, each) for each in envs]
        if single:
            makers = [functools.partial(_wrapped, make, OneEpisode) for make in makers]
        # DISABLED wastes no step, and lets the final observation be copied before the reset.
        if asynchronous:
            check = functools.partial(CheckedShapes, layout=self._own_layout.observations)
            makers = [functools.partial(_wrapped, make, check) for make in makers]
            return runner(Workers(makers), resets_some=single)
        vector = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)
        vector.closed = self.is_instance  # or Gymnasium 1.2 closes the user's env as garbage
        return runner(vector, owned=not self.is_instance, resets_some=single)

    def separate(self, kwargs: Mapping[str, Any] | None) -> "EnvSource":
        """A source of other envs like these. Raises ValueError if they cannot be copied."""
        if self.is_instance and not kwargs:
            return EnvSource(self._settings, functools.partial(_copy, _copy(self.env)))
        return EnvSource(self._settings, self.env, self.kwargs | dict(kwargs)) if kwargs else self

    def _native(self) -> VectorEnv | None:
        """One of the id's own vector env, unless these settings need its single envs."""
        if not isinstance(self.env, str) or (spec := _find(self.env)).vector_entry_point is None:
            return None
        singly = self._settings.async_envs or not _MAKE_ARGUMENTS.isdisjoint(self.kwargs)
        if spec.entry_point is None:
            return self._by_id(gym.make_vec)
        try:
            return None if singly else self._by_id(gym.make_vec)
        except TypeError:  # a keyword that only the single env knows, or else it will say so too
            return None

    def _by_id(self, make: Callable[..., Any]) -> Any:
        try:
            return make(self.env, **self.kwargs)
        except gym.error.DependencyNotInstalled as error:
            raise InvalidInputError(
                f"The env {self.env!r} needs another package: {error}"
            ) from error

    def _make(self) -> Any:
        env: Any = self.env
        if isinstance(env, str):
            return self._by_id(gym.make)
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


def _spaces_of(env: gym.Env | VectorEnv) -> tuple[gym.Space, gym.Space]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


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
