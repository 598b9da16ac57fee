"""Where vector envs come from: an id, a function, an Env or a VectorEnv."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fox_agent.agent.rollout.async_envs import Workers
from fox_agent.agent.rollout.runner import EnvRunner
from fox_agent.agent.rollout.training_options import (
    KEYWORDS,
    has_training_options,
    hidden_options,
    keywords_off,
    parameters_of,
    without_training_options,
)
from fox_agent.agent.rollout.wrappers import (
    CheckedShapes,
    OneEpisode,
    numbered,
    records,
    warn_of_running_statistics,
)
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.from_gymnasium import read_layout, text_entries
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import InvalidInputError, InvalidTypeError

EnvLike = str | gym.Env | VectorEnv | Callable[..., gym.Env | VectorEnv]
TableReader = Callable[[gym.Env | VectorEnv, Layout], Any]

# `gym.make` takes these for itself, and a native vector env need not know them.
_MAKE_ARGUMENTS = {"max_episode_steps", "disable_env_checker"}


class EnvSource:
    """Opens vector envs on demand. An instance that the user made is used as it is, and left open.

    Attributes:
        layout: The env's observations and actions, as an agent with these settings sees them.
        left_out: The observation's entries that it does not see.
        size: How many envs there are, if that is not the caller's to choose.
        records: Whether copies of the env would show or record their episodes over each other.
        table: What `read_table` returned for a probe env, if it was given.
    """

    def __init__(
        self,
        settings: C51Settings,
        env: EnvLike,
        kwargs: Mapping[str, Any] | None = None,
        *,
        read_table: TableReader | None = None,
        like: Layout | None = None,
    ) -> None:
        """`like` is the layout of an agent that already exists."""
        self.env, self._settings, self._strips = env, settings, False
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
        view = settings.history, settings.action_mask
        probe: Any = env
        if isinstance(env, str):
            probe = probe_of(
                env, self.kwargs, settings.async_envs, lambda own: own.seen_with(*view) == like
            )
        elif not self.is_instance:
            probe = self._make()
        self._is_native = isinstance(env, str) and isinstance(probe, VectorEnv)
        try:
            spaces = spaces_of(probe)
            self._own_layout, self.left_out = read_layout(*spaces), list(text_entries(spaces[0]))
            self.layout = self._own_layout.seen_with(*view)
            self.records = records(probe)
            self._hidden = hidden_options(probe)
            warn_of_running_statistics(probe)
            self.table = None if read_table is None else read_table(probe, self.layout)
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
        elif count > 1 and self.records:
            makers = [
                functools.partial(_wrapped, make, functools.partial(numbered, index=index))
                for index, make in enumerate(makers)
            ]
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
        if not kwargs:
            return self
        return EnvSource(self._settings, self.env, self.kwargs | dict(kwargs), like=self.layout)

    def for_evaluation(self, asked: Mapping[str, Any], *, is_eval_env: bool = False) -> "EnvSource":
        """These envs without the options that are only for training, but for those `asked` for."""
        env: Any = self.env
        hidden = self._hidden - {*self.kwargs, *(parameters_of(env) if callable(env) else ())}
        if hidden and not is_eval_env:
            warnings.warn(
                "Evaluation may score single lives, or clipped or normalised rewards: this env was "
                f"made from its class, so {', '.join(sorted(hidden))} cannot be turned off. Pass "
                "its id, or an eval_env that is made with those off.",
                stacklevel=2,
            )
        if self.is_instance:
            if not has_training_options(env):
                return self
            try:
                return self.separate(None).for_evaluation(asked, is_eval_env=True)
            except InvalidInputError as error:
                raise InvalidInputError(
                    "This env ends an episode with each life, or clips or normalises rewards, so "
                    f"evaluation needs a copy without that. {error}"
                ) from error
        source, make, given = copy.copy(self), env, self.kwargs
        if isinstance(env, str):
            spec = find_spec(env)
            make = spec.vector_entry_point if self._is_native else spec.entry_point
            given = spec.kwargs | given
        source.kwargs = self.kwargs | keywords_off(make, given) | dict(asked)
        source._strips = not any(asked.get(name) for name in KEYWORDS)
        return source

    def _make(self) -> Any:
        env: Any = self.env
        made = (
            made_by_id(gym.make, env, self.kwargs) if isinstance(env, str) else env(**self.kwargs)
        )
        if not isinstance(made, gym.Env | VectorEnv):
            raise InvalidTypeError(
                f"The env function must return a Gymnasium Env, not a {type(made).__name__}."
            )
        return without_training_options(made) if self._strips else made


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
        if isinstance(env, VectorEnv) and env is env.unwrapped and env.spec is not None:
            return gym.make_vec(env.spec)  # such as Atari's, whose state is in compiled code
        raise InvalidInputError(
            f"The env cannot be copied ({error}). Pass an id or a function that makes it."
        ) from error


def find_spec(env_id: str) -> EnvSpec:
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


def made_by_id(make: Callable[..., Any], env_id: str, kwargs: Mapping[str, Any]) -> Any:
    try:
        return make(env_id, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        raise InvalidInputError(f"The env {env_id!r} needs another package: {error}") from error


def spaces_of(env: gym.Env | VectorEnv) -> tuple[gym.Space, gym.Space]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def probe_of(
    env_id: str, kwargs: Mapping[str, Any], asynchronous: bool, fits: Callable[[Layout], bool]
) -> gym.Env | VectorEnv:
    """One env of the kind to use: the native vector env, unless the single one is needed.

    The two can be different envs, as Atari's are, where only the vector env shrinks and stacks
    frames. Then the single env does not stand in, unless it `fits` an agent that already exists,
    or its keywords ask for another kind of observation.
    """
    spec = find_spec(env_id)
    if spec.vector_entry_point is None or spec.entry_point is None:
        return made_by_id(gym.make if spec.entry_point else gym.make_vec, env_id, kwargs)
    if not asynchronous and _MAKE_ARGUMENTS.isdisjoint(kwargs):
        with suppress(TypeError):  # a keyword that only the single env knows, or that neither does
            return made_by_id(gym.make_vec, env_id, kwargs)
    # The two are compared under as many of the keywords as the vector env takes.
    defaults = parameters_of(spec.vector_entry_point)
    named = defaults.keys()
    for names in (kwargs.keys() - (_MAKE_ARGUMENTS - named), kwargs.keys() & named, set()):
        shared = {name: kwargs[name] for name in names}
        if native := _layout(gym.make_vec, env_id, shared):
            break
    if native is None or native == (plain := _layout(gym.make, env_id, shared)):
        return made_by_id(gym.make, env_id, kwargs)
    single = _layout(gym.make, env_id, kwargs)
    if single and (fits(single) or (plain and _kinds(single) != _kinds(plain))):
        return made_by_id(gym.make, env_id, kwargs)
    if not (refused := [name for name in kwargs if name not in shared]):
        return made_by_id(gym.make_vec, env_id, kwargs)
    if not (unknown := [f"{name}={kwargs[name]!r}" for name in refused if name not in named]):
        given = (f"{name}={kwargs[name]!r} (by default {defaults[name]!r})" for name in refused)
        raise InvalidInputError(
            f"The vector env of {env_id!r} refuses the value or the type of {' or '.join(given)}."
        )
    raise InvalidInputError(
        f"The vector env of {env_id!r} does not take {', '.join(unknown)}, and its single env has "
        "other observations or actions. Keep to the vector env's keywords "
        f"({', '.join(sorted(named - {'num_envs'}))}), or pass a function that makes the single "
        "env and preprocesses it."
    )


def _layout(make: Callable[..., Any], env_id: str, kwargs: Mapping[str, Any]) -> Layout | None:
    """None if no env that an agent could use is made with these keywords."""
    try:
        with closing(make(env_id, **kwargs)) as env:
            return read_layout(*spaces_of(env))
    except (TypeError, ValueError, gym.error.Error):
        return None


def _kinds(layout: Layout) -> list[str]:
    return [leaf.kind for leaf in layout.observations.leaves.values()]
