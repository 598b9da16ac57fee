"""The defaults that follow the number of envs."""

import gymnasium as gym
import pytest

from fox_agent import C51, C51Settings
from fox_agent.experiment.config.resolution import resolve

NAMES = ("steps_per_epoch", "learning_starts", "batch_size", "buffer_size")


def scaled(settings):
    return tuple(getattr(settings, name) for name in NAMES)


@pytest.mark.parametrize("envs", [None, 1, 8])
def test_up_to_eight_envs_keep_the_usual_defaults(envs):
    assert scaled(C51("CartPole-v1", num_envs=envs).settings) == (2_000, 1_000, 128, 100_000)


def test_a_setting_and_a_vector_env_scale_them_alike():
    by_setting, by_env = C51("CartPole-v1", num_envs=1024), C51(gym.make_vec("CartPole-v1", 1024))
    assert scaled(by_setting.settings) == (256_000, 32_768, 1_024, 1_024_000)
    assert scaled(by_env.settings) == scaled(by_setting.settings)


def test_what_the_user_gives_stays_and_the_rest_fit_around_it():
    agent = C51("CartPole-v1", num_envs=1024, batch_size=128, steps_per_epoch=10_000)
    assert scaled(agent.settings) == (10_000, 10_000, 128, 1_024_000)


@pytest.mark.parametrize(("steps", "rate"), [(None, 2), (2_000, 16), (100, 16), (10**6, 2)])
def test_a_short_epoch_keeps_its_updates(steps, rate):
    agent = C51("CartPole-v1", num_envs=64, steps_per_epoch=steps)
    assert agent._training._updates_per_step(64) == rate


def test_large_observations_do_not_grow_the_buffer_past_a_gibibyte():
    assert C51Settings().for_envs(1024, 4 * 84 * 84).buffer_size == 100_000
    assert C51Settings().for_envs(1024, 4_096).buffer_size == 262_144


def test_a_runs_budget_follows_too():
    config = resolve({"env": "CartPole-v1", "num_envs": 1024})
    assert (config.epochs, config.agent.batch_size) == (25, 1_024)
