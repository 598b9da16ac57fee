"""What an env id stands for: its native vector env, or copies of its single env."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from fox_agent.agent.rollout.training_options import parameters_of
from fox_agent.agent.spaces.from_gymnasium import read_layout
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import InvalidInputError

# `gym.make` takes these for itself, and a native vector env need not know them.
_MAKE_ARGUMENTS = {"max_episode_steps", "disable_env_checker"}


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
