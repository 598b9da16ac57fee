"""A change of PopArt's statistics is a change of units, and nothing else."""

import numpy as np
import pytest
import torch

from fox_agent.agent.training import Optimization
from tests.agent.tiny import trained

OBS = np.random.default_rng(0).normal(0, 0.1, (5, 4))


@pytest.mark.parametrize("dueling", [True, False])
@pytest.mark.parametrize("head", ["categorical", "scalar"])
def test_both_networks_outputs_and_the_errors_keep_their_meaning(head, dueling):
    agent = trained(head=head, dueling=dueling, per_signal="td")
    learner, policy = agent._learner, agent._policy
    batch = learner.replay.sample(32)

    def in_reward_units():
        with torch.no_grad():
            target = policy.head.values(learner.target(policy.inputs(batch.obs)))
        scale = float(policy.normalizer.scale)
        errors = learner.loss(batch, Optimization(None)).td_errors.numpy() * scale
        highest = learner.replay.metrics()["priority_max"] * scale
        return agent.q_values(OBS), policy.to_raw(target), errors, highest

    before = in_reward_units()
    policy.normalizer.set_statistics(center=-0.3, scale=7.0)
    for new, old in zip(in_reward_units(), before, strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("head", ["categorical", "scalar"])
def test_a_weight_multiplies_its_own_samples_loss_and_never_its_priority(head):
    agent = trained(head=head, curriculum=False, per_signal="td")
    learner, reported = agent._learner, []
    batch = learner.replay.sample(2)._replace(weights=torch.tensor([0.0, 0.5]))
    learner.replay.sample = lambda size: batch
    learner.replay.update_priorities = lambda indices, errors: reported.append(errors)
    expected = learner.loss(batch, Optimization(None))
    update = learner.update(Optimization(torch.optim.SGD(learner.policy.parameters(), 0.0)))
    torch.testing.assert_close(update.loss, expected.losses[1].detach() * 0.5 / 2)
    torch.testing.assert_close(reported[0], expected.td_errors)
