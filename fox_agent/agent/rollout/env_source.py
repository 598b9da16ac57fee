"""Makes vector envs from an id, a function, an `Env` or a `VectorEnv`."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fox_agent.agent.rollout.async_envs import AsyncEnvs
from fox_agent.agent.rollout.runner import EnvRunner
from fox_agent.agent.rollout.training_options import (
    TRAINING_KEYWORDS,
    disabling_keywords,
    has_training_options,
    named_parameters_of,
    unrecorded_options,
    without_training_options,
)
from fox_agent.agent.rollout.wrappers import (
    ShapeCheck,
    SingleEpisode,
    is_recording,
    number_videos,
    warn_of_running_statistics,
)
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.from_gymnasium import read_layout, text_entries
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import InvalidInputError, InvalidTypeError

EnvLike = str | gym.Env | VectorEnv | Callable[..., gym.Env | VectorEnv]
TableReader = Callable[[gym.Env | VectorEnv, Layout], Any]

# `gym.make` consumes these itself, and a native vector env need not accept them.
_MAKE_ARGUMENTS = {"max_episode_steps", "disable_env_checker"}


class EnvSource:
    """A factory of vector envs. An instance that the user made is used directly, and never closed.

    Attributes:
        layout: The env's observations and actions, as an agent with these settings sees them.
        omitted_entries: The text entries of the observation, which the agent ignores.
        size: The number of envs, if the user's vector env fixes it.
        is_recording: Whether the env renders or records, so that parallel copies would clash.
        table: What `read_table` returned for a probe env, if it was given.
    """

    def __init__(
        self,
        settings: C51Settings,
        env: EnvLike,
        kwargs: Mapping[str, Any] | None = None,
        *,
        read_table: TableReader | None = None,
        agent_layout: Layout | None = None,
    ) -> None:
        """Probe the env. `agent_layout` is given if the agent already exists."""
        self.env, self._settings, self._strip_training_options = env, settings, False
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
            probe = make_probe(
                env,
                self.kwargs,
                settings.async_envs,
                lambda own: own.with_history_and_mask(*view) == agent_layout,
            )
        elif not self.is_instance:
            probe = self._make()
        self._is_native = isinstance(env, str) and isinstance(probe, VectorEnv)
        try:
            spaces = spaces_of(probe)
            self._env_layout = read_layout(*spaces)
            self.omitted_entries = list(text_entries(spaces[0]))
            self.layout = self._env_layout.with_history_and_mask(*view)
            self.is_recording = is_recording(probe)
            self._unrecorded_options = unrecorded_options(probe)
            warn_of_running_statistics(probe)
            self.table = None if read_table is None else read_table(probe, self.layout)
            self.size: int | None = None
            if isinstance(probe, VectorEnv) and not isinstance(env, str):
                self.size = probe.num_envs
        finally:
            if not self.is_instance:
                probe.close()

    def count(self, wanted: int | None, default: int) -> int:
        """Return the number of envs to open: fixed by the env, or `wanted`, or `default`."""
        if self.size is not None and wanted not in (None, self.size):
            raise InvalidInputError(
                f"num_envs is {wanted}, but the vector env holds {self.size}. Leave num_envs out."
            )
        return self.size or wanted or (1 if self.is_instance else default)

    def open(
        self,
        count: int,
        *,
        asynchronous: bool = False,
        one_episode: bool = False,
        gamma: float = 1.0,
    ) -> EnvRunner:
        """Open `count` envs, or the user's vector env.

        With `one_episode`, each env plays one episode after each reset, and then idles.
        """
        env, view = self.env, (self._settings.history, self._settings.action_mask)

        def runner(vector: VectorEnv, **options: bool) -> EnvRunner:
            return EnvRunner(vector, self._env_layout, *view, gamma=gamma, **options)

        if isinstance(env, VectorEnv):
            return runner(env, owned=False)
        if self.size is not None:
            return runner(self._make())
        if isinstance(env, str) and self._is_native:
            return runner(gym.make_vec(env, count, **self.kwargs))
        makers: list[Callable[[], Any]] = [self._make] * count
        if isinstance(env, gym.Env):
            envs = [env, *(_copy(env) for _ in range(count - 1))]
            makers = [functools.partial(_identity, each) for each in envs]
        if one_episode:
            makers = [functools.partial(_wrapped, make, SingleEpisode) for make in makers]
        elif count > 1 and self.is_recording:
            makers = [
                functools.partial(_wrapped, make, functools.partial(number_videos, index=index))
                for index, make in enumerate(makers)
            ]
        # DISABLED wastes no step, and lets the final observation be copied before the reset.
        if asynchronous:
            check = functools.partial(ShapeCheck, layout=self._env_layout.observations)
            makers = [functools.partial(_wrapped, make, check) for make in makers]
            return runner(AsyncEnvs(makers), partial_resets=one_episode)
        vector = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)
        vector.closed = self.is_instance  # or Gymnasium 1.2 closes the user's env in `__del__`
        return runner(vector, owned=not self.is_instance, partial_resets=one_episode)

    def separate(self, kwargs: Mapping[str, Any] | None) -> "EnvSource":
        """Return a source of independent envs, with `kwargs` changed. Copying may raise."""
        if self.is_instance and not kwargs:
            return EnvSource(self._settings, functools.partial(_copy, _copy(self.env)))
        if not kwargs:
            return self
        return EnvSource(
            self._settings, self.env, self.kwargs | dict(kwargs), agent_layout=self.layout
        )

    def for_evaluation(
        self, requested: Mapping[str, Any], *, is_eval_env: bool = False
    ) -> "EnvSource":
        """Return a source with the training-only options off, except those in `requested`."""
        env: Any = self.env
        unrecorded = self._unrecorded_options - {
            *self.kwargs,
            *(named_parameters_of(env) if callable(env) else ()),
        }
        if unrecorded and not is_eval_env:
            warnings.warn(
                "Evaluation may score single lives, or clipped or normalised rewards: this env was "
                f"made from its class, so {', '.join(sorted(unrecorded))} cannot be turned off. "
                "Pass its id, or an eval_env that is made with those off.",
                stacklevel=2,
            )
        if self.is_instance:
            if not has_training_options(env):
                return self
            try:
                return self.separate(None).for_evaluation(requested, is_eval_env=True)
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
        source.kwargs = self.kwargs | disabling_keywords(make, given) | dict(requested)
        source._strip_training_options = not any(requested.get(name) for name in TRAINING_KEYWORDS)
        return source

    def _make(self) -> Any:
        env: Any = self.env
        made = (
            make_by_id(gym.make, env, self.kwargs) if isinstance(env, str) else env(**self.kwargs)
        )
        if not isinstance(made, gym.Env | VectorEnv):
            raise InvalidTypeError(
                f"The env function must return a Gymnasium Env, not a {type(made).__name__}."
            )
        return without_training_options(made) if self._strip_training_options else made


def _identity(env: gym.Env) -> gym.Env:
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
    """Return the spec that `gym.make` would use, importing a `module:` prefix.

    Gymnasium's public `spec` handles neither that prefix nor an id without a version.
    """
    try:
        if env_id.startswith("Fox"):
            import fox_envs  # noqa: F401  (registers the ids, so the prefix can be left out)
        return gym.envs.registration._find_spec(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise InvalidInputError(
            f"Unknown env id {env_id!r}. {error} "
            "An env from another package is written 'package:Name-v0'."
        ) from None


def make_by_id(make: Callable[..., Any], env_id: str, kwargs: Mapping[str, Any]) -> Any:
    try:
        return make(env_id, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        raise InvalidInputError(f"The env {env_id!r} needs another package: {error}") from error


def spaces_of(env: gym.Env | VectorEnv) -> tuple[gym.Space, gym.Space]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def make_probe(
    env_id: str,
    kwargs: Mapping[str, Any],
    asynchronous: bool,
    is_acceptable: Callable[[Layout], bool],
) -> gym.Env | VectorEnv:
    """Make one env of the kind to train on: the native vector env, unless the single is needed.

    The two can have different spaces, as in Atari, where only the vector env resizes and stacks
    frames. The single env is then used only if its layout `is_acceptable` to an existing agent, or
    if `kwargs` ask for another kind of observation.
    """
    spec = find_spec(env_id)
    if spec.vector_entry_point is None or spec.entry_point is None:
        return make_by_id(gym.make if spec.entry_point else gym.make_vec, env_id, kwargs)
    if not asynchronous and _MAKE_ARGUMENTS.isdisjoint(kwargs):
        with suppress(TypeError):  # a keyword that only the single env knows, or that neither does
            return make_by_id(gym.make_vec, env_id, kwargs)
    # The two are compared under as many of the keywords as the vector env takes.
    defaults = named_parameters_of(spec.vector_entry_point)
    named = defaults.keys()
    for names in (kwargs.keys() - (_MAKE_ARGUMENTS - named), kwargs.keys() & named, set()):
        shared = {name: kwargs[name] for name in names}
        if native := _try_layout(gym.make_vec, env_id, shared):
            break
    if native is None or native == (plain := _try_layout(gym.make, env_id, shared)):
        return make_by_id(gym.make, env_id, kwargs)
    single = _try_layout(gym.make, env_id, kwargs)
    if single and (is_acceptable(single) or (plain and _kinds(single) != _kinds(plain))):
        return make_by_id(gym.make, env_id, kwargs)
    if not (refused := [name for name in kwargs if name not in shared]):
        return make_by_id(gym.make_vec, env_id, kwargs)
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


def _try_layout(make: Callable[..., Any], env_id: str, kwargs: Mapping[str, Any]) -> Layout | None:
    """Return the layout of an env made with `kwargs`, or None if that fails or is unsupported."""
    try:
        with closing(make(env_id, **kwargs)) as env:
            return read_layout(*spaces_of(env))
    except (TypeError, ValueError, gym.error.Error):
        return None


def _kinds(layout: Layout) -> list[str]:
    return [leaf.kind for leaf in layout.observations.leaves.values()]
