"""Training-only env options, which change the score and so are turned off for evaluation.

They end an episode at the loss of a life, or clip or normalise the rewards.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from fox_agent.agent.rollout.wrappers import wrapper_chain

# As ALE, EnvPool, Gymnasium and Stable-Baselines3 name them, and their usual variants.
TRAINING_KEYWORDS = (
    *("episodic_life", "episode_life", "life_loss_info", "terminal_on_life_loss"),
    *("reward_clipping", "reward_clip", "clip_reward", "clip_rewards"),
    *("normalize_reward", "normalize_rewards", "norm_reward"),
)
# By name, since training scripts tend to carry their own copies.
_WRAPPERS = {"EpisodicLifeEnv", "EpisodicLife", "ClipRewardEnv", "ClipReward", "NormalizeReward"}
_LIFE_LOSS_FLAG = "terminal_on_life_loss"  # of Gymnasium's AtariPreprocessing


def named_parameters_of(make: Any) -> dict[str, Any]:
    """Return the named parameters of an env function or entry point, with their defaults."""
    make = gym.envs.registration.load_env_creator(make) if isinstance(make, str) else make
    try:
        parameters = inspect.signature(make).parameters.values()
    except (TypeError, ValueError):  # compiled code may have no signature
        return {}
    return {
        p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }


def disabling_keywords(make: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return keywords that turn off each option that `make(**kwargs)` has on, even by default."""
    defaults, off = named_parameters_of(make), {}
    for name in TRAINING_KEYWORDS:
        if value := kwargs.get(name, defaults.get(name)):
            if not defaults.get(name, True):
                off[name] = defaults[name]
            elif value is True or defaults.get(name) is True:
                # only for a flag: for a numeric bound such as 1.0, False would mean 0
                off[name] = False
    return off


def has_training_options(env: gym.Env | VectorEnv) -> bool:
    return any(map(_is_for_training, wrapper_chain(env)))


def without_training_options(env: Any) -> Any:
    """Return `env` without the options. It is modified in place, or closed and made again."""
    if isinstance(env, gym.Wrapper | VectorWrapper):
        env.env = without_training_options(env.env)
        if vars(env).get(_LIFE_LOSS_FLAG):
            setattr(env, _LIFE_LOSS_FLAG, False)
        return env.env if _is_training_wrapper(env) else env
    if isinstance(env, SyncVectorEnv):
        env.envs = [without_training_options(each) for each in env.envs]
        return env
    if not _is_for_training(env):
        return env
    env.close()
    if isinstance(env, AsyncVectorEnv):
        makers = [functools.partial(_made_without, make) for make in env.env_fns]
        return AsyncVectorEnv(makers, context=env.context, autoreset_mode=env.autoreset_mode)
    make: Any = gym.make_vec if isinstance(env, VectorEnv) else gym.make
    return make(env.spec, **_spec_disabling_keywords(env)).unwrapped


def unrecorded_options(env: Any) -> set[str]:
    """Return the options that may be on in an env made from its class, which has no spec."""
    *_, base = wrapper_chain(env)
    if isinstance(base, AsyncVectorEnv):
        with base.env_fns[0]() as sample:
            return unrecorded_options(sample)
    if base.spec is not None:
        return set()
    taken = {name for kind in type(base).__mro__ for name in named_parameters_of(kind)}
    return {name for name in taken.intersection(TRAINING_KEYWORDS) if getattr(base, name, True)}


def _is_training_wrapper(layer: Any) -> bool:
    return any(kind.__name__ in _WRAPPERS for kind in type(layer).__mro__)


def _is_for_training(layer: Any) -> bool:
    if isinstance(layer, gym.Wrapper | VectorWrapper):
        return _is_training_wrapper(layer) or bool(vars(layer).get(_LIFE_LOSS_FLAG))
    if isinstance(layer, AsyncVectorEnv):  # its envs are in other processes, so make a sample
        with layer.env_fns[0]() as sample:
            return has_training_options(sample)
    return bool(_spec_disabling_keywords(layer))


def _spec_disabling_keywords(env: Any) -> dict[str, Any]:
    """Like `disabling_keywords`, for an env made by id, whose spec records its keywords."""
    if env.spec is None or isinstance(env, SyncVectorEnv):
        return {}
    return disabling_keywords(type(env), env.spec.kwargs)


def _made_without(make: Callable[[], gym.Env]) -> Any:
    return without_training_options(make())
