from operator import methodcaller

import numpy as np
import pytest

from fox_agent.sb3 import PrioritizedReplayBuffer
from tests.replay.interrupting import check_all_or_nothing
from tests.sb3.test_buffer import CHOICE, VECTOR, stream
from tests.sb3.test_frames import STACK
from tests.sb3.test_frames import steps as stacked

pytestmark = pytest.mark.filterwarnings("ignore:The priorities of PrioritizedReplayBuffer")


@pytest.mark.parametrize(
    ("compact", "size", "space"),
    [(False, 12, VECTOR), (True, 12, VECTOR), (True, 4, VECTOR), (True, 8, STACK)],
)
def test_an_interrupted_call_happens_or_does_not(compact, size, space):
    def make():
        options = {"n_steps": 2, "seed": 0, "beta_annealing_steps": 99}
        return PrioritizedReplayBuffer(size, space, CHOICE, "cpu", 2, compact, **options)

    def look(buffer):
        replay = buffer._replay
        return (
            buffer.pos,
            len(replay),
            replay.state_dict(),
            replay._sampler.head,
            replay._sampler.beta_steps,
        )

    rng = np.random.default_rng(0)
    steps = stacked(250) if space is STACK else stream(VECTOR, CHOICE, 2, 250)
    kinds = [
        *[lambda: methodcaller("add", *next(steps))] * 8,
        *[lambda: lambda buffer: buffer.size() and buffer.sample(5)] * 3,
        lambda: methodcaller("update_priorities", np.arange(400), rng.random(400)),
        lambda: lambda buffer: buffer._replay.set_progress(buffer.pos / 12),
        lambda: lambda buffer: buffer._replay.cut(),
        lambda: methodcaller("reset"),
    ]
    check_all_or_nothing(make, [kinds[rng.integers(len(kinds))]() for _ in range(250)], look, rng)
