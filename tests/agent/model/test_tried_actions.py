"""An action with no data is neither chosen nor bootstrapped from."""

import dataclasses

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from pytorch_lightning.callbacks import LambdaCallback

from fox_agent import C51, Exploration, Logs
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.agent.training import Optimization
from tests.agent.dqn.test_fused import assert_equal_to_plain, sgd
from tests.agent.tiny import Cue, small_agent, trained
from tests.emulator.machine import emulated_accelerator, emulated_machine
from tests.trainers import quiet_trainer

OBS = np.random.default_rng(0).normal(size=(301, 2)).astype(np.float32)


def losing_logs(shape=(), **fields):
    """Actions 0 and 2 cost 1 at every step. Action 1 is never taken, in the first branch."""
    actions = np.random.default_rng(0).integers(3, size=(300, *shape))
    first = actions.reshape(300, -1)[:, 0]
    first[first == 1] = 2
    return Logs(OBS[:-1], actions, np.full(300, -1.0), OBS[1:], np.zeros(300), **fields)


def flatter(agent, action=1):
    """Make the first branch's action look best in every state, to both networks."""
    with torch.no_grad():
        for network in (agent.network, agent._learner.target):
            network.last.bias.view(network.shape)[0, network.dueling + action, -1] += 50
    return agent


def first_branch(values):
    return values[0] if isinstance(values, list) else values


class Walk(gym.Env):
    """Pays 1 for action 1, so a return of 0 shows that it was never taken."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.row = 0
        return OBS[0], {}

    def step(self, action):
        self.row += 1
        return OBS[self.row], float(action == 1), self.row == 20, False, {}


@pytest.fixture(scope="module")
def agent():
    return flatter(trained(losing_logs(), eval_epsilon=0.5))


@pytest.mark.parametrize(
    ("shape", "settings"), [((), {}), ((2,), {}), ((), {"head": "scalar"}), ((), {"cvar": 0.3})]
)
def test_predict_never_chooses_it(shape, settings):
    agent = flatter(trained(losing_logs(shape), **settings))
    assert (first_branch(agent.q_values(OBS)).argmax(1) == 1).all()
    actions = agent.predict(OBS).reshape(len(OBS), -1)
    assert 1 not in actions[:, 0]
    if shape:  # the other branch has data for all of its own
        np.testing.assert_array_equal(actions[:, 1], agent.q_values(OBS)[1].argmax(1))


def test_nor_does_evaluation_even_at_random(agent):
    assert agent.evaluate(Walk, episodes=3).tolist() == [0, 0, 0]


def test_nor_does_a_stored_or_exported_agent(agent, tmp_path):
    expected = 2 * agent.q_values(OBS)[:, ::2].argmax(1)
    agent.save(tmp_path / "small.ckpt")
    agent.trainer.save_checkpoint(tmp_path / "whole.ckpt")
    for name in ("small.ckpt", "whole.ckpt"):
        for load in (C51.load_from_checkpoint, StoredAgent):
            np.testing.assert_array_equal(load(tmp_path / name).predict(OBS), expected)
    np.testing.assert_array_equal(agent.export().module()(torch.from_numpy(OBS)), expected)
    agent.to_onnx(tmp_path / "agent.onnx")
    (actions,) = onnxruntime.InferenceSession(tmp_path / "agent.onnx").run(None, {"obs": OBS})
    np.testing.assert_array_equal(actions, expected)


def test_with_a_mask_it_is_chosen_only_if_nothing_else_is_legal():
    everything = np.ones((300, 3), bool)
    logs = losing_logs(action_masks=everything, next_action_masks=everything)
    agent = flatter(trained(logs, action_mask=True))
    masks = np.array([[1, 1, 0], [0, 1, 1], [0, 1, 0]], bool)
    assert agent.predict(OBS[:3], action_mask=masks).tolist() == [0, 2, 1]
    exported = agent.export().module()
    assert exported(torch.from_numpy(OBS[:3]), torch.from_numpy(masks)).tolist() == [0, 2, 1]


def assert_targets_follow_tried_actions(agent, update):
    """The flattered action has all its probability on the last atom, and the others do not."""
    assert agent(OBS, target=True).softmax(-1)[:, 0, 1, -1].min() > 0.99
    assert update().probs[:, 0, -1].max() < 0.5


@pytest.mark.parametrize("double_q", [True, False])
def test_no_target_bootstraps_from_it_on_the_plain_or_the_fused_path(double_q):
    agent = flatter(trained(losing_logs((2,)), double_q=double_q))
    learner, optimization = agent._learner, Optimization(sgd(agent.network.parameters()))
    assert_targets_follow_tried_actions(agent, lambda: learner.update(optimization))
    assert_equal_to_plain(agent, sgd)


def test_nor_in_a_cuda_graph():
    def check(trainer, agent, *_):
        if trainer.global_step == 7:
            assert_targets_follow_tried_actions(agent, agent._training._updater.latest)
            checked.append(agent.update_path)

    agent, checked = flatter(small_agent(losing_logs(), atom_warm_start=False)), []
    with emulated_machine(), emulated_accelerator() as name:
        callback = LambdaCallback(on_train_batch_start=check)
        quiet_trainer(max_epochs=2, accelerator=name, callbacks=[callback]).fit(agent)
    assert checked == ["cuda_graph"]


def test_once_an_env_has_tried_it_it_can_be_chosen():
    assert (flatter(trained(Walk, 1, logs=losing_logs())).predict(OBS) == 1).all()


def test_an_action_that_exploration_never_takes_is_not_chosen():
    class Narrow(Exploration):
        def act(self, decision):
            return decision.random.choice([0, 2], (4, 1))

    agent = trained(lambda: Cue(actions=spaces.Discrete(3)), 1, exploration=Narrow())
    assert 1 not in flatter(agent).predict([0, 1])


def test_what_the_user_adds_to_replay_counts_as_data():
    agent = trained(losing_logs(), 1)
    step = {"part0": OBS[:4]}, np.ones((4, 1), int), np.zeros(4), {"part0": OBS[:4]}
    agent.replay.add(*step, np.ones(4, bool), np.zeros(4, bool))
    quiet_trainer(max_epochs=1).fit(agent)
    assert (flatter(agent).predict(OBS) == 1).all()


def test_the_actions_above_the_largest_logged_one_are_not_chosen():
    logs = dataclasses.replace(losing_logs(), action_space=spaces.Discrete(5))
    assert 4 not in flatter(trained(logs, 1), 4).predict(OBS)
