"""Input normalisation, discrete inputs, and relative-position features on grids."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fox_agent import C51
from fox_agent.agent.distributed import ProcessGroup
from fox_agent.errors import InvalidInputError
from tests.agent.tiny import Cue, small_agent, trained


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


GRID = spaces.Box(0, 1, (6, 7, 2), bool)


def board(player, *enemies):
    cells = np.zeros(GRID.shape, bool)
    cells[(*player, 0)] = True
    for enemy in enemies:
        cells[(*enemy, 1)] = True
    return cells


def sides():
    return Cue(GRID, [board((2, 3), (2, 2)), board((2, 3), (2, 4))])


def test_features_are_the_weights_of_the_pairs_in_reach_wherever_they_are():
    relative = small_agent(sides, grid_reach=2)._policy.network.encoder.surroundings["0"]
    boards = [board((0, 1), (1, 0), (5, 6)), board((4, 5), (5, 4), (0, 0))]
    features = relative(torch.tensor(np.stack(boards)).movedim(-1, 1).float())
    weight = relative.weight
    player = weight[0, 0, 2, 2] + weight[0, 1, 3, 1]
    enemies = (2 * weight[1, 1, 2, 2] + weight[1, 0, 1, 3]) / 2
    torch.testing.assert_close(features, torch.cat([player, enemies]).expand(2, -1))


def test_a_saved_agent_keeps_its_reach(tmp_path):
    agent, cues = trained(sides, grid_reach=2), np.stack(sides().cues)
    agent.save(tmp_path / "agent.ckpt")
    loaded = C51.load_from_checkpoint(tmp_path / "agent.ckpt")
    np.testing.assert_array_equal(loaded.q_values(cues), agent.q_values(cues))
    with pytest.raises(InvalidInputError, match="grid_reach"):
        C51.load_from_checkpoint(tmp_path / "agent.ckpt", grid_reach=1)


@pytest.mark.parametrize(
    ("space", "encoder", "message"),
    [
        (spaces.Box(0, 1, (3,)), None, "hold none"),
        (spaces.Box(0, 255, (16, 16, 3), np.uint8), None, "hold none"),
        (GRID, nn.Flatten(), "default encoder"),
        (spaces.Box(0, 1, (8, 8, 2_000), bool), None, "limit is 25,000,000"),
    ],
)
def test_a_reach_that_cannot_be_used_is_refused(space, encoder, message):
    with pytest.raises(InvalidInputError, match=message):
        small_agent(lambda: Cue(space), grid_reach=2, encoder=encoder)
