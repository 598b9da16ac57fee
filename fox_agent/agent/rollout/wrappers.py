"""The wrappers that the agent adds to envs, and its inspection of the user's wrappers."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, RecordVideo

from fox_agent.agent.spaces.layout import ObservationLayout
from fox_agent.agent.spaces.masks import MASK
from fox_agent.errors import InvalidInputError

_NORMALIZERS = (
    gym.wrappers.NormalizeObservation,
    gym.wrappers.NormalizeReward,
    gym.wrappers.vector.NormalizeObservation,
    gym.wrappers.vector.NormalizeReward,
)
_RECORDER = re.compile("Record|Monitor|Collector")
_DEFAULT_SCHEDULE = "capped_cubic_video_schedule"  # by name, as its module needs MoviePy


class SingleEpisode(gym.Wrapper):
    """Idles from the end of its episode until a reset with a seed.

    A vector env would otherwise start another episode, which an inner recorder would record.
    """

    _last: Any = None
    _mask: Any = None  # any valid mask will do while it idles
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


class ShapeCheck(gym.ObservationWrapper):
    """Checks observations in a worker process, where shared memory would broadcast a bad shape."""

    def __init__(self, env: gym.Env, layout: ObservationLayout) -> None:
        super().__init__(env)
        self._layout = layout

    def observation(self, observation: Any) -> Any:
        try:
            self._layout.check_single(observation, size_only=True)
        except InvalidInputError as error:
            raise observation_error(self.env, error) from None
        return observation


def observation_error(env: gym.Env | VectorEnv, problem: object) -> InvalidInputError:
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        inner = inner.envs[0].unwrapped
    name = getattr(inner.spec, "id", type(inner).__name__)
    return InvalidInputError(f"The env {name} gave an observation that cannot be used: {problem}")


def wrapper_chain(env: Any) -> Iterator[Any]:
    """Yield each wrapper from the outermost in, then the env. Enter a `SyncVectorEnv`'s first."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from wrapper_chain(env.env)
    elif isinstance(env, SyncVectorEnv):
        yield from wrapper_chain(env.envs[0])


def warn_of_running_statistics(env: gym.Env | VectorEnv) -> None:
    for layer in wrapper_chain(env):
        if isinstance(layer, _NORMALIZERS) and layer.update_running_mean:
            warnings.warn(
                f"The wrapper {type(layer).__name__} keeps running statistics, which validation, "
                "evaluate, predict and checkpoints do not share with training, so their results "
                "will mislead. Remove it: the agent standardises observations and scales rewards "
                "itself. Or freeze it first, with update_running_mean = False.",
                stacklevel=2,
            )


def is_recording(env: gym.Env | VectorEnv) -> bool:
    """Return whether the env renders, or has a wrapper whose class is named like a recorder."""
    return getattr(env, "render_mode", None) is not None or any(
        _RECORDER.search(type(layer).__name__)
        for layer in wrapper_chain(env)
        if isinstance(layer, gym.Wrapper) and type(layer) is not RecordEpisodeStatistics
    )


def record_every_episode(env: VectorEnv) -> None:
    """Replace `RecordVideo`'s default schedule (episodes 0, 1, 8, 27, ...) with every episode."""
    for layer in wrapper_chain(env):
        trigger = layer.episode_trigger if isinstance(layer, RecordVideo) else None
        if getattr(trigger, "__name__", None) == _DEFAULT_SCHEDULE:
            layer.episode_trigger = lambda episode: True


def number_videos(env: gym.Env, index: int) -> gym.Env:
    """Add the env's index to the names of its videos."""
    for layer in wrapper_chain(env):
        if isinstance(layer, RecordVideo):
            layer.name_prefix += f"-env-{index}"
    return env


def set_shaping_gamma(vector: VectorEnv, gamma: float) -> Callable[[], object]:
    """Tell envs with a potential-based reward which discount it is for. Return how to undo that."""
    base, name = vector.unwrapped, "set_shaping_gamma"
    if isinstance(base, AsyncVectorEnv):
        if not all(base.call("has_wrapper_attr", name)):
            return lambda: None
        previous = base.call(name, gamma)[0]
        return lambda: None if base.closed else base.call(name, previous)
    envs: list[Any] = (
        [e.unwrapped for e in base.envs] if isinstance(base, SyncVectorEnv) else [base]
    )
    earlier = [(env, env.set_shaping_gamma(gamma)) for env in envs if hasattr(type(env), name)]

    def undo() -> None:
        for env, previous in earlier:
            env.set_shaping_gamma(previous)

    return undo
