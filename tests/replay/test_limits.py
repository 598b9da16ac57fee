"""Each size beyond its limit is refused, in a process with little memory and time."""

import sys

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from fox_agent.errors import Refusal
from fox_agent.replay import PrioritizedReplay
from fox_agent.replay.transitions import TransitionReplay
from fox_agent.sb3 import PrioritizedReplayBuffer
from tests.replay.contract import filled
from tests.replay.test_guard import in_a_fork

SPACES = spaces.Box(0, 1, (2,)), spaces.Discrete(2), "cpu"


def with_a_row_of(size):
    replay = PrioritizedReplay(2)
    replay.add(x=np.broadcast_to(np.uint8(0), (1, size)))
    return replay


def with_long_windows():
    replay, zeros = TransitionReplay(10**6, num_envs=40, n_steps=10_000), np.zeros(40)
    replay.add({"o": zeros}, np.zeros((40, 1_000)), zeros, {"o": zeros}, zeros, zeros)


CASES = [
    (lambda: PrioritizedReplay(2**31), "above 2,147,483,616"),
    (lambda: PrioritizedReplay(10**8), "Lower the capacity"),
    (lambda: PrioritizedReplay(9, cooldown=10**12), "cooldown .* at most 2,147,483,616"),
    (lambda: filled(None, 9).sample(10**10), "batch_size .* at most 16,777,216"),
    (lambda: with_a_row_of(10**4).sample(10**6), "Lower batch_size"),
    (lambda: with_a_row_of(2**31), "limit is 1,073,741,824"),
    (lambda: TransitionReplay(10**9, n_steps=10**8), "n_steps .* at most 10,000"),
    (lambda: TransitionReplay(10**9, num_envs=10**8), "num_envs .* at most 65,536"),
    (with_long_windows, "Lower n_steps or num_envs"),
    (lambda: PrioritizedReplayBuffer(9, *SPACES, n_envs=10**9), "n_envs .* at most 65,536"),
    (lambda: PrioritizedReplayBuffer(9, *SPACES, n_steps=10**9), "n_steps .* at most 10,000"),
    (lambda: PrioritizedReplayBuffer(10**12, *SPACES), "above 2,147,483,616"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_every_size_is_refused_under_a_cap_of_512_mib_and_5_seconds():
    def try_all():
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**29,) * 2)
        process.rlimit(psutil.RLIMIT_CPU, (5, 5))
        for call, message in CASES:
            with pytest.raises(Refusal, match=message):
                call()
        return len(CASES)

    with_a_row_of(4)  # loads the kernels, whose compilation is not on trial
    assert in_a_fork(try_all) == 12


def test_steps_beyond_the_end_cannot_overflow_betas_clock():
    replay = PrioritizedReplay(4)
    for _ in range(3):
        replay.step(2**62)
    assert replay.beta == 1
