"""In which mode each pass runs, a head with parameters, and the public features and batches."""

import runpy

import numpy as np
import pytest
import torch
from torch import nn

from fox_agent import C51
from tests.agent.test_examples import EXAMPLES
from tests.agent.tiny import SMALL, Cue, small_agent, trained
from tests.trainers import quiet_trainer

IQN = runpy.run_path(str(EXAMPLES / "implicit_quantiles.py"))["ImplicitQuantileHead"]
Noisy = runpy.run_path(str(EXAMPLES / "noisy_nets.py"))["Noisy"]


@pytest.mark.parametrize("fused", [True, False])
def test_ones_own_layers_act_in_training_mode_and_torchs_do_not(fused):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.scale = nn.BatchNorm1d(4), nn.Parameter(torch.ones(()))

        def forward(self, x):
            seen.add((len(x), torch.is_grad_enabled(), self.training, self.norm.training))
            return self.norm(x) * self.scale

    seen = set()
    agent = trained(
        encoder=Probe(),
        fused=fused,
        eval_episodes=3,
        num_envs=5,
        steps_per_epoch=100,
        batch_size=20,
    )
    by_rows = {rows: {each[1:] for each in seen if each[0] == rows} for rows in (5, 20, 3)}
    assert (False, True, False) in by_rows[5]  # acting
    assert by_rows[20] == {(True, True, True), (False, False, False)}  # the loss, and its target
    assert by_rows[3] == {(False, False, False)}  # validation
    assert not agent._policy.is_exploring


def test_a_noisy_layer_explores_and_predicts_without_noise():
    torch.manual_seed(0)
    settings = SMALL | {"hidden_sizes": (16, 16), "learning_rate": 1e-6, "epsilon_end": 0}
    taken = {}
    for kind in (C51, Noisy):
        agent = kind(lambda: Cue(cues=(0, 0), pay=lambda *_: 1.0), **settings, epsilon_start=0)
        quiet_trainer(max_epochs=1).fit(agent)
        taken[kind] = len(np.unique(agent.replay.actions()[-40:]))
    assert taken == {C51: 1, Noisy: 2}
    np.testing.assert_array_equal(agent.q_values(0), agent.q_values(0))


def test_a_heads_parameters_have_a_target_copy_that_follows_them_and_is_saved(tmp_path):
    torch.manual_seed(0)
    head = IQN()
    first = head.embed.weight.detach().clone()
    agent = trained(head=head, target_update_rate=0.1)
    online, target = head.embed.weight, head.target.embed.weight
    assert not target.requires_grad
    assert 0 < (target - first).norm() < (online - first).norm()
    agent.trainer.save_checkpoint(tmp_path / "whole.ckpt")
    agent.save(tmp_path / "small.ckpt")
    for name, expected in (("whole", target), ("small", online)):
        loaded = C51.load_from_checkpoint(tmp_path / f"{name}.ckpt", head=IQN())
        assert torch.equal(loaded.head.target.embed.weight, expected)
    assert small_agent().head.target.support is not None  # With no parameters, it is the head.


def test_popart_preserves_the_values_of_a_head_that_rescales_itself():
    agent, obs = small_agent(head=IQN()), np.ones(4, np.float32)
    agent.normalizer.set_statistics(0.0, 1.0)  # The first leave the outputs alone.
    before = agent.q_values(obs)
    agent.normalizer.set_statistics(0.5, 7.0)
    np.testing.assert_allclose(agent.q_values(obs), before, atol=1e-2)


@pytest.mark.parametrize("settings", [{}, {"cvar": 0.5}, {"memory": True}])
def test_features_and_a_prepared_batch_give_the_agents_own_outputs_and_loss(settings):
    agent = trained(**settings)
    batch = agent.prepare_batch(agent.replay.sample(6))
    features = agent.features(batch.obs)
    assert (features.shape, features.requires_grad) == ((6, 32), True)
    torch.testing.assert_close(
        agent.network.combine(agent.network.last(features)), agent(batch.obs)
    )
    assert not agent.features(batch.obs, target=True).requires_grad
    assert agent.compute_loss(batch).losses.shape == (6,)
