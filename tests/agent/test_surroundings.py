import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from fox_agent import C51
from fox_agent.errors import InvalidInputError
from tests.agent.tiny import Cue, small_agent, trained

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
    around = small_agent(sides, grid_reach=2)._policy.network.encoder.surroundings["0"]
    boards = [board((0, 1), (1, 0), (5, 6)), board((4, 5), (5, 4), (0, 0))]
    features = around(torch.tensor(np.stack(boards)).movedim(-1, 1).float())
    weight = around.weight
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
