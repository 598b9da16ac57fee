"""The agent's whole update, on the emulated kernels and the stand-in for CUDA graphs."""

import pytest
import torch

from tests.emulator.machine import emulated_machine
from tests.gpu.whole_update import WholeUpdate


@pytest.fixture
def backend():
    with emulated_machine() as backend:
        yield backend


class TestWholeUpdate(WholeUpdate):
    pass


def test_the_stand_in_freezes_numbers_and_addresses_as_a_graph_does(backend):
    held = {"scale": 2.0, "rebound": torch.ones(3), "in place": torch.tensor([3.0, 1.0, 2.0])}
    graph, count = torch.cuda.CUDAGraph(), torch.zeros(())
    with torch.cuda.graph(graph):
        result = backend.sort(held["in place"]) * held["scale"] + held["rebound"]
        count += 1
        with pytest.raises(RuntimeError, match="capturing"):
            count.item()
    assert count == 0
    held["in place"].mul_(10)
    held |= {"scale": 0.0, "rebound": torch.zeros(3)}
    graph.replay()
    assert (result.tolist(), count) == ([21, 41, 61], 1)
