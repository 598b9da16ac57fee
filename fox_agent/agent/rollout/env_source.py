"""Where vector envs come from: an id, a function, an Env or a VectorEnv."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fox_agent.agent.rollout.env_ids import find_spec, made_by_id, probe_of, spaces_of
from fox_agent.agent.rollout.recording import numbered, records
from fox_agent.agent.rollout.runner import EnvRunner
from fox_agent.agent.rollout.training_options import (
    KEYWORDS,
    has_training_options,
    hidden_options,
    keywords_off,
    parameters_of,
    without_training_options,
)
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
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import InvalidInputError, InvalidTypeError

EnvLike = str | gym.Env | VectorEnv | Callable[..., gym.Env | VectorEnv]


class EnvSource:
    """Opens vector envs on demand. An instance that the user made is used as it is, and left open.

    Attributes:
        layout: The env's observations and actions, as an agent with these settings sees them.
        left_out: The observation's entries that it does not see.
        size: How many envs there are, if that is not the caller's to choose.
        records: Whether copies of the env would show or record their episodes over each other.
        counterfactuals: Those that the env offers, if `ask` was set.
    """

    def __init__(
        self,
        settings: C51Settings,
        env: EnvLike,
        kwargs: Mapping[str, Any] | None = None,
        *,
        ask: bool = False,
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
