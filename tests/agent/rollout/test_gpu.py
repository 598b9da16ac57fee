"""The work of a training step on the emulated GPU, and envs that give tensors on the CPU."""

import pytest
import torch
from gymnasium.vector import AutoresetMode

from tests.gpu.overlap import Clocks, Overlap, assert_holds_the_clocks_transitions, fitted
from tests.gpu.rig import Rig
from tests.gpu.whole_update import SMALL


class TestOverlap(Overlap):
    pass


def test_the_default_update_has_at_most_59_graph_nodes(backend):
    def nodes(fused):
        sizes = SMALL | {"hidden_sizes": (128, 128)}
        rig = Rig(backend, graph=True, fused=fused, clip=False, **sizes)
        for _ in range(4):
            rig.update()
        return len(rig.update._graphed._captured[0].operations)

    assert nodes(True) <= 59 < 100 < nodes(False)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_on_the_cpu_an_env_of_tensors_gets_its_actions_as_tensors(mode):
    agent = fitted("cpu", Clocks("cpu", mode), 14, n_steps=1, eval_episodes=2)
    assert_holds_the_clocks_transitions(agent)
    assert agent.update_path == "fused"


def test_an_env_that_gives_tensors_and_takes_arrays_still_gets_arrays():
    class TakesArrays(Clocks):
        def step(self, actions):
            return super().step(torch.from_numpy(actions))

    assert_holds_the_clocks_transitions(fitted("cpu", TakesArrays("cpu"), 14, n_steps=1))
