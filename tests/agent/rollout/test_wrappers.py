import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

from tests.agent.tiny import WORKER_RAISES, Counting, Cue, assert_same_weights, small_agent, trained


class Whiten(NormalizeObservation):
    pass


def frozen():
    env = NormalizeObservation(Counting())
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: NormalizeObservation(Counting()), "NormalizeObservation"),
        (lambda: lambda: gym.wrappers.TimeLimit(NormalizeReward(Counting()), 5), "NormalizeReward"),
        (lambda: vector.NormalizeObservation(gym.make_vec("CartPole-v1", 2)), "NormalizeObs"),
        (lambda: SyncVectorEnv([lambda: Whiten(Counting())]), "Whiten"),
    ],
)
def test_a_wrapper_with_running_statistics_is_named(make, name):
    with pytest.warns(UserWarning, match=f"wrapper {name}.*running statistics"):
        small_agent(make(), num_envs=None)


def test_frozen_statistics_and_other_wrappers_pass():
    env = gym.wrappers.FrameStackObservation(gym.wrappers.RecordEpisodeStatistics(frozen()), 2)
    assert small_agent(env).evaluate(episodes=1) == [6]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_as_a_list_train_the_same_agent(mode):
    def envs():
        return SyncVectorEnv(
            [lambda: Counting(truncate=True, reuse=False)] * 4, autoreset_mode=mode
        )

    assert_same_weights(trained(vector.DictInfoToList(envs()), 1), trained(envs(), 1))


class Shrinking(Counting):
    observation_space = spaces.Box(0, 100, (3,))

    def __init__(self, at=2):
        super().__init__()
        self.at = at

    def _show(self):
        return np.zeros(1 if self.count[0] == self.at else 3, np.float32)


@WORKER_RAISES
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Shrinking, {}),
        (lambda: Shrinking(at=0), {}),
        (Shrinking, {"eval_episodes": 0}),
        (Shrinking, {"eval_episodes": 0, "async_envs": True, "num_envs": 1}),
        (lambda: SyncVectorEnv([Shrinking] * 4), {}),
        (lambda: SyncVectorEnv([lambda: Shrinking(3)] * 4, autoreset_mode="SameStep"), {}),
    ],
)
def test_an_observation_of_the_wrong_shape_names_the_env_and_both_shapes(env, settings):
    with pytest.raises(ValueError, match=r"env Shrinking .* shape \(1,\), but .* \(3,\)"):
        trained(env, **settings)


def test_a_wrong_part_of_an_observation_is_named():
    space, cue = spaces.Dict(a=spaces.Box(0, 1, (2,))), {"a": np.zeros(5, np.float32)}
    with pytest.raises(ValueError, match=r"env Cue .*\['a'\] has shape \(5,\), but .* \(2,\)"):
        trained(lambda: Cue(space, [cue, cue]))


@pytest.mark.parametrize("episodes", [1, 3, 20])
def test_evaluation_begins_only_the_episodes_that_it_reports(episodes):
    """`RecordVideo` starts a video at each reset."""
    begun, steps = [], []

    class Recorded(Counting):
        def reset(self, *, seed=None, options=None):
            self.length = 1 + seed % 3
            begun.append(seed)
            return super().reset(seed=seed)

        def step(self, action):
            steps.append(action)
            return super().step(action)

    returns = small_agent(Counting).evaluate(Recorded, episodes)
    assert begun == list(range(episodes))
    assert returns.tolist() == [(1, 3, 6)[seed % 3] for seed in begun]
    assert len(steps) == sum(1 + seed % 3 for seed in begun)
