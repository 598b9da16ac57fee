"""A MultiDiscrete action is chosen in stages, so that branches agree."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from fox_agent import C51
from fox_agent.agent.spaces.stages import Stages, stage_spans
from tests.agent.tiny import Counting, Cue, assert_same_weights, small_agent, trained
from tests.emulator.machine import emulated_accelerator, emulated_machine
from tests.trainers import quiet_trainer

# Claus and Boutilier's climbing game: the best pair pays 11, and either of them alone loses 30.
CLIMB = np.array([[11, -30, 0], [-30, 7, 6], [0, 0, 5]])
SIZES = [3, 4, 2, 3]


def climbing():
    """The first branch and the last, which are in different stages, play it."""
    return Cue(actions=spaces.MultiDiscrete(SIZES), pay=lambda _, a, __: float(CLIMB[a[0], a[3]]))


def fitted(**settings):
    options = {"steps_per_epoch": 600, "batch_size": 64, "learning_rate": 3e-3, "eval_episodes": 0}
    return trained(climbing, epochs=8, exploration_fraction=0.5, **options | settings)


@pytest.fixture(scope="module")
def agent():
    return fitted()


def test_stages_hold_as_many_branches_as_fit():
    spans = stage_spans([3, 4, 2, 3, 40, 2])
    assert [(span.start, span.stop) for span in spans] == [(0, 2), (2, 4), (4, 5), (5, 6)]


def test_actions_that_pay_only_together_are_found_and_independent_branches_miss_them(agent):
    assert (agent.update_path, agent.settings.joint_actions) == ("fused", True)
    assert agent.predict(0)[[0, 3]].tolist() == [0, 0]
    assert fitted(joint_actions=False).predict(0)[[0, 3]].tolist() != [0, 0]


def test_a_branchs_values_are_of_the_best_whole_actions_after_the_earlier_choices(agent):
    values = agent.q_values(0)
    assert [len(each) for each in values] == SIZES
    np.testing.assert_allclose(values[0], CLIMB.max(1), atol=3)
    np.testing.assert_allclose(values[3], CLIMB[0], atol=3)
    atoms, probabilities = agent.return_distribution(0)
    np.testing.assert_allclose(probabilities[3] @ atoms[3], values[3], atol=1e-3)
    assert agent(0).shape == (1, 4, 4, agent.settings.num_atoms)


def test_acting_predicting_and_the_export_agree(agent, tmp_path):
    obs = np.array([0, 1])
    expected, (fields, _) = agent.predict(obs), agent._policy.layout.fields(obs)
    np.testing.assert_array_equal(agent._policy.act(fields), expected)
    np.testing.assert_array_equal(agent.export().module()(torch.from_numpy(obs)), expected)
    agent.save(path := tmp_path / "agent.ckpt")
    np.testing.assert_array_equal(C51.load_from_checkpoint(path).predict(obs), expected)


def test_a_mask_on_a_branch_rules_out_every_combination_with_that_action(agent):
    mask = np.ones(sum(SIZES), bool)
    mask[0] = False
    assert agent.predict(0, action_mask=mask)[0] != 0
    legal = np.random.default_rng(0).random((50, 4, 4)) < 0.7
    stages, choices = Stages(tuple(SIZES)), np.zeros((50, 4), np.int64)
    found = stages.fields({"action_mask": legal}, choices, 1)["action_mask"][:, 0]
    expected = (legal[:, 2, :2, None] & legal[:, 3, None, :3]).reshape(50, 6)
    np.testing.assert_array_equal(found, np.pad(expected, [(0, 0), (0, 6)]))


class Branched(Counting):
    action_space = spaces.MultiDiscrete([5, 5, 5])


def test_values_are_discounted_by_env_steps_and_not_by_stages():
    agent = trained(Branched, epochs=25, gamma=0.5, learning_rate=5e-3, eval_episodes=0)
    np.testing.assert_allclose(agent.q_values(np.zeros(1)), 1 + 2 / 2 + 3 / 4, atol=0.15)


def test_a_checkpoint_of_independent_branches_resumes_as_one(tmp_path):
    old, trainer = small_agent(Branched, joint_actions=False), quiet_trainer(max_epochs=1)
    trainer.fit(old)
    trainer.save_checkpoint(path := tmp_path / "old.ckpt")
    resumed = small_agent(Branched)
    quiet_trainer(max_epochs=1).fit(resumed, ckpt_path=path)
    assert not resumed.settings.joint_actions
    assert_same_weights(resumed, old)


def test_custom_code_keeps_the_envs_branches():
    assert not small_agent(Branched, encoder=nn.Identity()).settings.joint_actions
    with pytest.raises(ValueError, match="joint_actions=True does not support an encoder"):
        small_agent(Branched, encoder=nn.Identity(), joint_actions=True)


def test_stages_and_thresholds_run_as_a_cuda_graph_and_learn_as_without_one():
    def fit(**settings):
        options = {"steps_per_epoch": 40, "learning_starts": 20, "batch_size": 8, "num_atoms": 5}
        agent = small_agent(
            Branched, cvar=0.5, updates_per_step=1, eval_episodes=0, **options | settings
        )
        with emulated_machine(), emulated_accelerator() as accelerator:
            quiet_trainer(max_epochs=1, accelerator=accelerator).fit(agent)
        return agent

    graphed, plain = fit(), fit(cuda_graph=False, fused=False)
    assert (graphed.update_path, plain.update_path) == ("cuda_graph", "plain")
    torch.testing.assert_close(
        graphed.network.state_dict(), plain.network.state_dict(), rtol=0, atol=1e-4
    )
