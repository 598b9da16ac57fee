"""`cvar=` maximises the CVaR of whole episodes, and the actor carries what that needs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from fox_agent import C51, Logs
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.agent.spaces.layout import THRESHOLD
from tests.agent.tiny import REGIME, Counting, assert_same_weights, small_agent, trained
from tests.trainers import quiet_trainer


class Windfall(gym.Env):
    """The first step pays 0 or 10, unseen. Then action 1 bets: it wins 6 or loses 2.

    The worst half of episodes are those with no windfall if they do not bet, for a CVaR of 0, and
    if they do bet, for a CVaR of 2. Judged by its own worst half, the bet is -2. At a level of a
    quarter the bet pays only after the windfall.
    """

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stage = 0
        return 0, {}

    def step(self, action):
        heads, self.stage = self.np_random.random() < 0.5, self.stage + 1
        if self.stage == 1:
            return 1, 10.0 * heads, False, False, {}
        return 1, action * (6.0 if heads else -2.0), True, False, {}


def fitted(level, **settings):
    options = {"steps_per_epoch": 800, "batch_size": 64, "learning_rate": 3e-3, "gamma": 1.0}
    return trained(Windfall, epochs=8, cvar=level, eval_episodes=0, **options | settings)


def bets(agent):
    """Whether it bets without a windfall, and with one."""
    actor = agent.actor()
    actor.reset(np.array([0, 0]))
    return actor.step(np.array([1, 1]), [0.0, 10.0]).tolist()


@pytest.fixture(scope="module")
def cautious():
    return fitted(0.25)


def test_it_takes_a_bet_that_is_bad_alone_and_good_for_the_episode():
    agent = fitted(0.5)
    assert agent.update_path == "fused"
    assert bets(agent) == [1, 1]


def test_the_best_action_depends_on_the_rewards_so_far(cautious):
    assert bets(cautious) == [0, 1]


def test_with_an_encoder_of_ones_own_the_threshold_still_ranks_the_actions():
    class OneHot(nn.Module):
        def forward(self, obs):
            return nn.functional.one_hot(obs.flatten(), 2).float()

    assert bets(fitted(0.25, encoder=OneHot())) == [0, 1]


def test_evaluate_follows_the_actor(cautious):
    assert set(cautious.evaluate(episodes=100)) == {0, 8, 16}


def test_predict_and_the_export_act_as_if_the_episode_began_there(cautious):
    assert cautious.predict(1) == 0
    assert cautious.predict(1, cvar=1.0) == 1
    assert cautious.export().module()(torch.tensor([1, 1])).tolist() == [0, 0]


def test_values_stay_in_the_envs_reward_units(cautious):
    np.testing.assert_allclose(cautious.q_values(1), [0, 2], atol=0.6)


def test_a_saved_agent_keeps_its_threshold(cautious, tmp_path):
    cautious.save(path := tmp_path / "agent.ckpt")
    assert bets(C51.load_from_checkpoint(path)) == bets(StoredAgent(path)) == [0, 1]


def test_an_episode_start_resets_the_rewards_of_that_env_alone(cautious):
    actor, second = cautious.actor(), np.array([1, 1])
    actor.reset(np.array([0, 0]))
    actor.step(second, [10.0, 10.0])
    actor.step(np.array([0, 1]), [6.0, 0.0], episode_start=[True, False])
    assert actor.step(second, [0.0, 0.0]).tolist() == [0, 1]


def test_the_threshold_in_replay_falls_by_each_reward():
    batch = trained(Counting, cvar=0.5, n_steps=1).replay.sample(64)
    goes_on = batch.discount > 0
    fallen = (batch.obs[THRESHOLD] - batch.next_obs[THRESHOLD])[:, 0]
    assert goes_on.any()
    torch.testing.assert_close(fallen[goes_on], batch.reward[goes_on], rtol=0, atol=1e-4)


def test_logs_get_thresholds_along_their_episodes():
    obs = np.tile(np.float32([[0], [1], [2]]), (40, 1))
    rewards = np.random.default_rng(0).integers(1, 9, 120).astype(float)
    logs = Logs(obs, np.arange(120) % 2, rewards, obs + 1, obs[:, 0] == 2)
    agent = trained(logs, cvar=0.5, n_steps=1, eval_episodes=0)
    batch = agent.replay.sample(64)
    fallen, goes_on = (batch.obs[THRESHOLD] - batch.next_obs[THRESHOLD])[:, 0], batch.discount > 0
    torch.testing.assert_close(fallen[goes_on], batch.reward[goes_on])
    assert agent._policy.start_threshold.is_set


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    settings = {"cvar": 0.2, "total_steps": 320, "env_kwargs": {"episode_length": 7}}
    first, trainer = small_agent(REGIME, **settings), quiet_trainer(max_epochs=2)
    trainer.fit(first)
    trainer.save_checkpoint(path := tmp_path / "half.ckpt")
    resumed = small_agent(REGIME, **settings)
    quiet_trainer(max_epochs=4).fit(resumed, ckpt_path=path)
    assert_same_weights(resumed, trained(REGIME, epochs=4, **settings))


def test_the_actor_stacks_a_history_as_training_does():
    agent, env = trained(history=3), gym.make("CartPole-v1")
    stacked, actor = gym.wrappers.FrameStackObservation(env, 3), agent.actor()
    stack, _ = stacked.reset(seed=0)
    action = actor.reset(stack[-1])
    for _ in range(6):
        assert action == agent.predict(stack)
        np.testing.assert_array_equal(next(iter(actor._fields.values()))[0], stack)
        stack, reward, *_ = stacked.step(action)
        action = actor.step(stack[-1], reward)


@pytest.mark.parametrize(
    ("obs", "reward", "message"),
    [
        ([1, 1, 1], [0, 0, 0], "reset with 2"),
        ([1, 1], 0.0, "each of the 2"),
        ([1, 1], [0, np.nan], "finite"),
    ],
)
def test_the_actor_refuses_what_does_not_fit(cautious, obs, reward, message):
    actor = cautious.actor()
    with pytest.raises(ValueError, match=r"actor\.reset"):
        actor.step(np.array(obs), reward)
    actor.reset(np.array([0, 0]))
    with pytest.raises(ValueError, match=message):
        actor.step(np.array(obs), reward)
