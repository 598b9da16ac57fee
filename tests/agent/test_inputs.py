"""What the network is shown: statistics that outliers do not set, bytes, and discrete values."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch.utils.flop_counter import FlopCounterMode

from fox_agent.agent.distributed import ProcessGroup
from tests.agent.tiny import Cue, small_agent


def shown(space, rounds, probe, **settings):
    """The network's input for `probe`, after those rounds of observations."""
    agent = small_agent(lambda: Cue(space), **settings)
    inputs = agent._policy.inputs
    for rows in rounds:
        inputs.observe([{"part0": rows}], agent.settings, ProcessGroup())
    return inputs({"part0": torch.as_tensor(probe)})[0]


VECTOR, SCALES = spaces.Box(-np.inf, np.inf, (3,)), np.float32([1e-4, 1, 1e4])


def normal(rounds):
    return np.random.default_rng(0).standard_normal((rounds, 200, 3), np.float32) * SCALES


@pytest.mark.parametrize(
    "wild",
    [np.s_[0, 0], np.s_[20, 0], np.s_[::5, 0], np.s_[30, :25]],
    ids=["first", "later", "recurring", "a burst"],
)
def test_outlying_observations_hardly_move_the_scale(wild):
    rounds = normal(60)
    rounds[wild] *= 1e6
    np.testing.assert_allclose(shown(VECTOR, rounds, SCALES), [[1, 1, 1]], atol=0.12)


@pytest.mark.parametrize(("factor", "rounds"), [(1000, 100), (0.1, 500)])
def test_a_true_change_of_scale_is_followed(factor, rounds):
    later = normal(rounds) * np.float32(factor)
    seen = shown(VECTOR, [*normal(100), *later], SCALES * np.float32(factor))
    np.testing.assert_allclose(seen, [[1, 1, 1]], atol=0.2)


def test_an_entry_that_is_constant_at_first_is_scaled_once_it_varies():
    rounds = normal(60)
    rounds[:2] = 0
    np.testing.assert_allclose(shown(VECTOR, rounds, SCALES), [[1, 1, 1]], atol=0.1)


def test_bytes_are_scaled_by_the_codes_that_they_hold():
    space = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    rounds = np.random.default_rng(0).integers([11, 6, 256], size=(3, 40, 7, 7, 3), dtype=np.uint8)
    rounds[1, 0] = 255
    peaks = shown(space, rounds, rounds[0]).amax((0, 2, 3))
    assert peaks.tolist() == [1, 1, 1]


def test_looking_up_equals_multiplying_one_hot_rows():
    parts = [spaces.Discrete(3, start=4), spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 5])]
    agent = small_agent(lambda: Cue(spaces.Tuple(parts)))
    first, numbers, pair = torch.tensor([4, 6]), torch.rand(2, 2), torch.tensor([[1, 0], [0, 4]])
    rows = [F.one_hot(first - 4, 3), numbers, F.one_hot(pair[:, 0], 2), F.one_hot(pair[:, 1], 5)]
    network, layer = agent.network, agent.network.hidden[0]
    hidden = network.hidden[1:](F.linear(torch.cat(rows, 1), layer.weight, layer.bias))
    results = agent((first, numbers, pair)), network.combine(network.last(hidden))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(r.square().sum(), layer.weight) for r in results)
    )


def test_the_cost_of_a_discrete_observation_does_not_grow_with_its_space():
    def flops(size):
        agent = small_agent(lambda: Cue(spaces.Discrete(size)))
        with FlopCounterMode(display=False) as counter:
            agent([0, 1]).sum().backward()
        return counter.get_total_flops()

    assert flops(10_000) == flops(2) > 0
