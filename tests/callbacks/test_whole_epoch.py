"""An epoch with more values than a pool holds still has its own statistics."""

import numpy as np
import pytest
import torch

from fox_agent import C51
from fox_callbacks import AtomWarmStart, Normalizer, RobustPopArt, Support

RISING = torch.arange(1_000_000.0)


@pytest.mark.parametrize("batch", [1_000_000, 70_000, 4_096])
def test_the_statistics_stand_for_all_of_an_epoch_and_for_no_earlier_one(batch):
    normalizer, support = Normalizer(), Support(5)
    for start in (-5e6, 0):
        for values in (start + RISING).split(batch):
            normalizer.observe(values)
            support.observe(values)
        RobustPopArt().fit(normalizer)
        AtomWarmStart(grid_share=0).fit(support)
    assert [float(normalizer.center), float(normalizer.scale)] == pytest.approx([5e5] * 2, abs=1e4)
    np.testing.assert_allclose(support.atoms[0], np.linspace(0, 1e6, 5), atol=1e4)


def test_a_state_saved_in_mid_epoch_goes_on_to_the_same_statistics():
    first, resumed = Normalizer(), Normalizer()
    first.observe(RISING[:1_000])
    RobustPopArt().fit(first)
    first.observe(RISING[:300_000])
    resumed.load_state_dict(first.state_dict())
    for each in (first, resumed):
        each.observe(RISING[300_000:])
    assert torch.equal(first.pool.rows(), resumed.pool.rows())


def test_the_agent_sorts_every_reward_of_a_long_epoch():
    agent = C51("CartPole-v1", steps_per_epoch=len(RISING))
    agent.normalizer.observe(RISING)
    agent.head.support.observe_rewards(RISING)
    RobustPopArt().fit(agent.normalizer)
    assert float(agent.normalizer.center) == 499_999.5
    assert torch.equal(agent.head.support.rewards.rows()[:, 0], RISING)
