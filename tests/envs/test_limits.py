"""Each size beyond its limit is refused, in a process with little memory and time."""

import itertools
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest

from fox_envs import Features, Refusal
from tests.envs.samples import random_walk
from tests.replay.test_guard import in_a_fork

BARS = {"bars": random_walk(50)}
MANY = np.linspace(0.01, 0.9, 1000)
CASES = [
    ("Trading", 10**9, BARS, "num_envs must be at most 65,536"),
    ("Regime", 10**9, {}, "num_envs must be at most 65,536"),
    ("Regime", 8, {"episode_length": 10**11}, "episode_length must be at most 100,000,000"),
    ("Trading", 1, BARS | {"positions": itertools.count()}, "at most 100,000 values"),
    ("Trading", 1, BARS | {"episode_length": 10**400}, "episode_length must be at most"),
    ("BracketTrading", 1, BARS | {"sizes": MANY, "stop_losses": MANY}, "100,000 combinations"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_every_size_is_refused_by_name_under_a_cap_of_512_mib_and_5_seconds():
    def try_all():
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**29,) * 2)
        process.rlimit(psutil.RLIMIT_CPU, (5, 5))
        for name, num_envs, settings, message in CASES:
            with pytest.raises(Refusal, match=message):
                gym.make_vec(f"fox_envs:Fox{name}-v0", num_envs, **settings)
        with pytest.raises(Refusal, match="lookback must be at most 100,000"):
            Features.fit(BARS["bars"], lookback=10**30)
        return len(CASES)

    gym.make("fox_envs:FoxTrading-v0", **BARS)  # compiles the features, which is not on trial
    assert in_a_fork(try_all) == 6
