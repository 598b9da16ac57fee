"""Keeps envs that record their episodes from writing over each other's files."""

import re

import gymnasium as gym
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, RecordVideo

from fox_agent.agent.rollout.wrappers import layers_of

_RECORDER = re.compile("Record|Monitor|Collector")
_DEFAULT_SCHEDULE = "capped_cubic_video_schedule"  # by name, as its module needs MoviePy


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
