import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from fox_agent import C51Settings
from fox_agent.agent.rollout.env_source import EnvSource
from fox_agent.agent.rollout.returns import discounted_returns
from tests.agent.tiny import REGIME, Counting, Cue, small_agent, trained
from tests.trainers import quiet_trainer


def transitions(runner, steps):
    """Each env's real transitions, as (obs, reward, next obs, terminated, truncated)."""
    runner.reset(0)
    taken = [runner.step(np.zeros((runner.count, 1), int)) for _ in range(steps)]
    return [
        [
            (
                s.obs["part0"][i, 0],
                s.reward[i],
                s.next_obs["part0"][i, 0],
                s.terminated[i],
                s.truncated[i],
            )
            for s in taken
            if s.valid[i]
        ]
        for i in range(runner.count)
    ]


TWO_STEPS = [(0, 1, 1, False, False), (1, 2, 2, True, False)]
THREE_STEPS = [(0, 1, 1, False, False), (1, 2, 2, False, False), (2, 3, 3, False, True)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_autoreset_mode_gives_the_same_real_transitions(mode):
    makers = [lambda: Counting(2, reuse=False), lambda: Counting(3, truncate=True, reuse=False)]
    env = SyncVectorEnv(makers, autoreset_mode=mode, copy=False)
    SyncVectorEnv(makers, autoreset_mode=AutoresetMode.NEXT_STEP)  # may share env's metadata
    short, long = transitions(EnvSource(C51Settings(), env).open(2), 9)
    assert short[:6] == TWO_STEPS * 3
    assert long[:6] == THREE_STEPS * 2


def test_an_env_that_reuses_its_array_keeps_its_observations_the_final_one_too():
    assert transitions(EnvSource(C51Settings(), Counting, {"truncate": True}).open(1), 6) == [
        THREE_STEPS * 2
    ]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_replay_holds_only_real_n_step_transitions_in_each_mode(mode):
    makers = [lambda: Counting(2, reuse=False), lambda: Counting(3, truncate=True, reuse=False)]
    env = SyncVectorEnv(makers, autoreset_mode=mode)
    agent = trained(
        env, num_envs=None, epochs=1, gamma=0.5, n_steps=2, use_per=False, cut_returns=False
    )
    batch = agent.replay.sample(500)
    reached = batch.next_obs["part0"][:, 0] * (batch.discount > 0)
    rows = zip(batch.obs["part0"][:, 0], batch.reward, batch.discount, reached, strict=True)
    assert {tuple(map(float, row)) for row in rows} == {
        (0, 2, 0, 0),
        (1, 2, 0, 0),
        (0, 2, 0.25, 2),
        (1, 3.5, 0.25, 3),
        (2, 3, 0.5, 3),
    }


def test_returns_stop_at_an_end_and_go_on_from_the_value_given_there():
    rewards = np.array([[1.0], [2.0], [100.0], [4.0]])
    ended = np.array([[False], [True], [False], [False]])
    after = np.array([0, 10.0, 0, 8.0]).reshape(4, 1, 1)
    assert discounted_returns(rewards, ended, after, 0.5).ravel().tolist() == [4.5, 7, 104, 8]


@pytest.mark.parametrize(
    ("make", "envs"),
    [
        (lambda: "CartPole-v1", 8),
        (lambda: "FoxRegime-v0", 8),
        (lambda: Cue, 8),
        (lambda: gym.make("CartPole-v1"), 1),
        (lambda: gym.make_vec("CartPole-v1", 2), 2),
        (lambda: lambda: gym.make_vec("CartPole-v1", 5), 5),
    ],
)
def test_every_way_to_give_an_env_trains_and_validates(make, envs):
    agent, trainer = small_agent(make(), num_envs=None), quiet_trainer(max_epochs=1)
    trainer.fit(agent)
    assert (agent._envs.num_envs, agent.env_steps) == (envs, 80)
    assert np.isfinite(float(trainer.callback_metrics["val/return"]))


def test_envs_in_other_processes_give_the_same_transitions():
    runner = EnvSource(C51Settings(), Counting, {"length": 2}).open(2, asynchronous=True)
    assert isinstance(runner.env, AsyncVectorEnv)
    assert transitions(runner, 4) == [TWO_STEPS * 2] * 2
    runner.close()
    assert not any(process.is_alive() for process in runner.env.processes)


def test_validation_never_steps_the_users_training_env_nor_closes_it():
    env = Counting(length=1000)
    trained(env, num_envs=None, epochs=1)
    assert (env.count[0], env.closed) == (80, False)


def test_evaluation_cuts_an_endless_episode_and_says_so():
    agent = small_agent(lambda: Counting(length=np.inf), eval_max_steps=4)
    with pytest.warns(UserWarning, match="eval_max_steps"):
        assert agent.evaluate(episodes=3).tolist() == [10, 10, 10]


def test_evaluation_does_not_favour_short_episodes():
    env = SyncVectorEnv([lambda: Counting(1), lambda: Counting(10)])
    assert small_agent(Counting).evaluate(env, episodes=4).tolist() == [1, 55, 1, 55]


def test_the_arguments_of_gym_make_apply_to_an_env_with_a_vector_form():
    kwargs = {"max_episode_steps": 5, "disable_env_checker": True}
    assert trained(REGIME, env_kwargs=kwargs).trainer.callback_metrics["train/episodes"] == 32


@pytest.mark.parametrize(("epsilon", "lengths"), [(1.0, {1}), (0.3, {1, 2, 3})])
def test_n_step_returns_stop_before_a_random_action(epsilon, lengths):
    settings = {"epsilon_start": epsilon, "epsilon_end": epsilon, "exploration_repeat": 1}
    agent = trained(lambda: Counting(50), gamma=0.5, n_steps=3, eval_episodes=0, **settings)
    assert set(-np.log2(agent.replay.outcomes()[2])) == lengths
