"""The atoms follow the learned values, under outliers, rare losses and sparse rewards."""

import itertools
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from fox_agent import C51
from fox_agent.agent.dqn.learner import surprise
from fox_agent.agent.rollout.returns import RewardLimit
from tests.agent.tiny import Cue, small_agent, trained
from tests.trainers import quiet_trainer

QUICK = {"steps_per_epoch": 400, "rollout_length": 20, "batch_size": 32, "learning_rate": 5e-3}
QUICK |= {"eval_episodes": 0, "learning_starts": 200}


def test_the_step_into_the_goal_of_the_cliff_is_worth_what_it_pays():
    agent = C51("CliffWalking-v1", seed=0, eval_episodes=0, hidden_sizes=(64,), batch_size=64)
    quiet_trainer(max_epochs=5).fit(agent)
    assert agent.q_values(35)[2] == pytest.approx(-1, abs=0.5)
    assert agent.return_distribution(35).atoms[0] > -400  # exploring returns reach -6,000


@pytest.fixture(scope="module")
def branched():
    def pay(cue, action, random):
        return 3.0 * (action[0] == cue) + action[1] + random.normal()

    return trained(
        lambda: Cue(actions=spaces.MultiDiscrete([2, 3]), pay=pay),
        epochs=3,
        joint_actions=False,
        **QUICK,
    )


@pytest.mark.parametrize(("stretch", "shift"), [(2.0, 0.0), (1.5, 1.0), (1.0, -0.2)])
def test_both_networks_keep_their_values_when_the_atoms_move(branched, stretch, shift):
    def values():
        with torch.no_grad():
            both = [branched.head.values(branched([0, 1], target=each)) for each in (False, True)]
        return branched.normalizer.denormalize(torch.stack(both))[..., ~branched._policy.padding]

    saved, before = {k: v.clone() for k, v in branched.state_dict().items()}, values()
    atoms = np.stack(branched.return_distribution(0).atoms)
    branched.head.support.place(stretch * (atoms - 2.5) + 2.5 + shift)
    after = values()
    branched.load_state_dict(saved)
    torch.testing.assert_close(after, before, rtol=0, atol=0.08)


def test_atoms_that_still_fit_stay_where_they_are():
    agent = trained(Cue, epochs=3, **QUICK)
    before = agent.return_distribution(0).atoms
    quiet_trainer(max_epochs=2).fit(agent)
    np.testing.assert_allclose(agent.return_distribution(0).atoms, before, atol=1e-5)


@pytest.mark.parametrize("head", ["categorical", "scalar"])
@pytest.mark.parametrize(("size", "at"), [(1e6, 50), (-1e12, 600)])
def test_one_outlying_reward_is_named_and_sets_neither_scale_nor_atoms(size, at, head):
    steps = itertools.count()

    def pay(cue, action, random):
        return size if next(steps) == at else float(action == cue)

    with pytest.warns(UserWarning, match=r"A reward of -?1e\+\d+ is an outlier"):
        agent = trained(lambda: Cue(pay=pay), epochs=5, head=head, buffer_size=500, **QUICK)
    np.testing.assert_allclose(agent.q_values([0, 1]), np.eye(2), atol=0.1)
    assert agent.normalizer.scale < 20
    if head == "categorical":
        assert np.abs(agent.return_distribution(0).atoms).max() < 2


def test_a_size_that_comes_again_is_real_and_a_first_reward_is_no_outlier():
    limit = RewardLimit()
    with warnings.catch_warnings(action="error"):
        limit.observe(np.array([0, 0, 0, 1.0]))
        assert limit.for_sums(1) > 1e30
        limit.observe(np.array([1, 1, -500.0]))
        assert limit.for_sums(1) == 10
        limit.observe(np.array([500, 500.0]))
    assert limit.for_sums(1) == 5_000


def test_a_loss_that_is_rare_in_replay_stays_in_range_and_keeps_its_weight():
    gambles = itertools.count(1)

    def pay(cue, action, random):
        return 0.0 if action == 0 else -50.0 if next(gambles) % 20 == 0 else 1.0

    settings = QUICK | {"per_beta_annealing_steps": 100, "buffer_size": 10_000, "batch_size": 64}
    agent = trained(lambda: Cue(cues=(0, 0), pay=pay), epochs=14, curriculum=False, **settings)
    assert (agent.replay.outcomes()[1] == -50).mean() < 0.005
    assert agent.return_distribution(0).atoms[0] <= -50
    safe, gamble = agent.q_values(0)
    assert gamble - safe == pytest.approx(-1.55, rel=0.3)


def test_expected_noise_is_no_surprise():
    errors = torch.tensor([0.0, 3.0, 10.0, 30.0, 0.6])
    deviations = torch.tensor([5.0, 5.0, 5.0, 5.0, 0.1])
    torch.testing.assert_close(surprise(errors, deviations), torch.tensor([1.0, 1, 1, 9, 9]))


def test_surprise_has_no_units_and_is_what_replay_is_told():
    agent = small_agent(lambda: Cue(pay=lambda *args: args[2].normal()), **QUICK)
    quiet_trainer(max_epochs=2).fit(agent)
    before = agent.replay.metrics()
    assert before["priority_min"] == pytest.approx(1, abs=1e-3)
    agent.normalizer.set_statistics(center=0.0, scale=100.0)
    assert agent.replay.metrics() == before


def test_a_move_is_followed_with_no_replay_to_go_by(branched, tmp_path):
    branched.trainer.save_checkpoint(tmp_path / "agent.ckpt", weights_only=True)
    agent = C51.load_from_checkpoint(tmp_path / "agent.ckpt")
    before, atoms = agent.q_values([0, 1])[1], np.stack(agent.return_distribution(0).atoms)
    agent.head.support.place(1.5 * atoms)
    np.testing.assert_allclose(agent.q_values([0, 1])[1], before, atol=0.2)


class Search(gym.Env):
    """Pays `cost` a step. From step `found` on, the goal pays 5 or ends the episode."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, cost, found=10**9, ends=False):
        self.cost, self.found, self.ends, self.steps = cost, found, ends, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.steps += 1
        goal = self.steps >= self.found
        reward = 5.0 if goal and not self.ends else self.cost
        return int(action), reward, goal and self.ends, self.steps % 15 == 0, {}


@pytest.mark.parametrize("cost", [-1.0, -1e-6, 1e6])
def test_atoms_span_all_from_never_ending_to_ending_now(cost):
    agent = trained(lambda: Search(cost), epochs=4, eval_episodes=0)
    atoms = agent.return_distribution(0)[0] / (cost / (1 - agent.settings.gamma))
    assert (atoms.min(), atoms.max()) == pytest.approx((-0.1, 1.1), abs=0.03)


@pytest.mark.parametrize("head", ["categorical", "scalar"])
@pytest.mark.parametrize(("cost", "ends"), [(0.0, False), (-1.0, False), (-1.0, True)])
def test_epsilon_falls_only_once_the_goal_has_been_found(cost, ends, head):
    agent = small_agent(lambda: Search(cost, 50, ends), head=head, total_steps=80, eval_episodes=0)
    for epochs, epsilon in ((2, 1.0), (4, 0.02)):
        trainer = quiet_trainer(max_epochs=epochs)
        trainer.fit(agent)
        assert float(trainer.callback_metrics["train/epsilon"]) == pytest.approx(epsilon)
