import itertools

import gymnasium as gym
import numpy as np
import pytest

from tests.envs.samples import random_walk

BARS = {"bars": random_walk(50)}
MANY = np.linspace(0.01, 0.9, 1000)


@pytest.mark.parametrize(
    ("name", "num_envs", "settings", "message"),
    [
        ("Trading", 10**9, BARS, "num_envs must be at most 65,536"),
        ("Regime", 10**9, {}, "num_envs must be at most 65,536"),
        ("Regime", 8, {"episode_length": 10**11}, "episode_length must be at most 100,000,000"),
        ("Trading", 1, BARS | {"positions": itertools.count()}, "at most 100,000 values"),
        ("Trading", 1, BARS | {"episode_length": 10**400}, "episode_length must be at most"),
        ("BracketTrading", 1, BARS | {"sizes": MANY, "stop_losses": MANY}, "100,000 combinations"),
    ],
)
def test_a_size_beyond_its_limit_is_refused_by_name(name, num_envs, settings, message):
    with pytest.raises(ValueError, match=message):
        gym.make_vec(f"fox_envs:Fox{name}-v0", num_envs, **settings)
