"""The wrappers that the agent puts round envs, and what it must know of the user's."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, RecordVideo

from fox_agent.agent.spaces.layout import ObservationLayout
from fox_agent.agent.spaces.masks import MASK
from fox_agent.errors import InvalidInputError

# Running statistics are known by the names of their parts: a mean, and a count of what it has seen.
_MEANS, _COUNTS = {"mean", "mu", "avg", "average"}, {"count", "n", "seen", "running"}

_RECORDER = re.compile("Record|Monitor|Collector")
_DEFAULT_SCHEDULE = "capped_cubic_video_schedule"  # by name, as its module needs MoviePy


class OneEpisode(gym.Wrapper):
    """Stands still from its episode's end until a reset with a seed.

    A vector env would have it begin another, which a recorder inside would take for a real one.
    """

    _last: Any = None
    _mask: Any = None  # any will do while it stands still
    _is_over = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._is_over = seed is None
        if self._is_over:
            return self._last, self._info()
        obs, info = self.env.reset(seed=seed, options=options)
        self._mask = info.get(MASK)
        return obs, info

    def step(self, action: Any) -> Any:
        if self._is_over:
            return self._last, 0.0, False, False, self._info()
        self._last, *rest = self.env.step(action)
        return self._last, *rest

    def _info(self) -> dict[str, Any]:
        return {} if self._mask is None else {MASK: self._mask}


class CheckedShapes(gym.ObservationWrapper):
    """For an env in another process, whose shared memory would broadcast a wrong shape."""

    def __init__(self, env: gym.Env, layout: ObservationLayout) -> None:
        super().__init__(env)
        self._layout = layout

    def observation(self, observation: Any) -> Any:
        try:
            self._layout.check_one(observation, any_arrangement=True)
        except InvalidInputError as error:
            raise bad_observation(self.env, error) from None
        return observation


def bad_observation(env: gym.Env | VectorEnv, problem: object) -> InvalidInputError:
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        inner = inner.envs[0].unwrapped
    name = getattr(inner.spec, "id", type(inner).__name__)
    return InvalidInputError(f"The env {name} gave an observation that cannot be used: {problem}")


def layers_of(env: Any) -> Iterator[Any]:
    """Each wrapper from the outermost in, and the env. A `SyncVectorEnv` goes on to its first."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from layers_of(env.env)
    elif isinstance(env, SyncVectorEnv):
        yield from layers_of(env.envs[0])


def warn_of_running_statistics(env: gym.Env | VectorEnv) -> None:
    for layer in layers_of(env):
        is_wrapper = isinstance(layer, gym.Wrapper | VectorWrapper)
        is_live = is_wrapper and getattr(layer, "update_running_mean", True)
        if is_live and _has_running_statistics(layer):
            warnings.warn(
                f"The wrapper {type(layer).__name__} keeps running statistics, which validation, "
                "evaluate, predict and checkpoints do not share with training, so their results "
                "will mislead. Remove it: the agent standardises observations and scales rewards "
                "itself. Or freeze it first, with update_running_mean = False.",
                stacklevel=2,
            )


def _has_running_statistics(wrapper: Any) -> bool:
    parts = [part for part in vars(wrapper).values() if not isinstance(part, gym.Env | VectorEnv)]
    for holder in (wrapper, *parts):
        words = {word for name in getattr(holder, "__dict__", ()) for word in name.split("_")}
        if words & _MEANS and words & _COUNTS:
            return True
    return False


def records(env: gym.Env | VectorEnv) -> bool:
    """Whether it renders, or has a wrapper that is named as a recorder is."""
    return getattr(env, "render_mode", None) is not None or any(
        _RECORDER.search(type(layer).__name__)
        for layer in layers_of(env)
        if isinstance(layer, gym.Wrapper) and type(layer) is not RecordEpisodeStatistics
    )


def record_every_episode(env: VectorEnv) -> None:
    """In place of `RecordVideo`'s default schedule, which is for training: 0, 1, 8, 27, ..."""
    for layer in layers_of(env):
        trigger = layer.episode_trigger if isinstance(layer, RecordVideo) else None
        if getattr(trigger, "__name__", None) == _DEFAULT_SCHEDULE:
            layer.episode_trigger = lambda episode: True


def numbered(env: gym.Env, index: int) -> gym.Env:
    """Put the env's index in the names of its videos."""
    for layer in layers_of(env):
        if isinstance(layer, RecordVideo):
            layer.name_prefix += f"-env-{index}"
    return env
