"""An agent on an env that tells every action's reward."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from fox_agent import C51
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.errors import InvalidInputError
from tests.agent.shop import Shop
from tests.agent.tiny import RESUMES_WITHOUT_ITS_CALLBACK, assert_same_weights
from tests.envs.samples import bars_from
from tests.trainers import quiet_trainer

SMALL = {"seed": 0, "steps_per_epoch": 640, "batch_size": 64, "hidden_sizes": (16,)}
SUNNY, GREY, RAINY = [1.5, 0.0], [0.0, 0.0], [-1.5, 0.0]
OBS = np.array([[*day, held] for day in (SUNNY, GREY, RAINY) for held in (0, 1)], np.float32)


def fitted(env=Shop, epochs=3, **settings):
    agent = C51(env, **SMALL | settings)
    quiet_trainer(max_epochs=epochs).fit(agent)
    return agent


@pytest.fixture(scope="module")
def agent():
    return fitted(epochs=5)


def test_it_follows_the_signal_and_holds_within_the_cost(agent):
    assert agent.update_path == "counterfactual"
    assert agent.predict(OBS).tolist() == [1, 1, 0, 1, 0, 0]


def test_the_cost_shifts_values_exactly(agent):
    q = agent.q_values(OBS)
    np.testing.assert_allclose(q[0::2] - q[1::2], [[0.2, -0.2]] * 3, atol=1e-5)


def test_the_distribution_has_the_values_as_its_means(agent):
    atoms, probabilities = agent.return_distribution(OBS)
    np.testing.assert_allclose(probabilities @ atoms, agent.q_values(OBS), atol=1e-4)


def test_the_forecast_has_the_rewards_mean_and_spread(agent):
    atoms, probabilities = (each[::2, 1] for each in agent.forecast(OBS))
    means = (atoms * probabilities).sum(1)
    shop = Shop()
    line = np.polyfit(shop.weather[:-1, 0], shop.takings, 1)
    np.testing.assert_allclose(means, np.polyval(line, [1.5, 0, -1.5]), atol=0.1)
    variances = ((atoms - means[:, None]) ** 2 * probabilities).sum(1)
    np.testing.assert_allclose(variances, 1, atol=0.25)


def test_the_callbacks_have_acted(agent):
    logged = agent.trainer.callback_metrics
    assert logged["atoms/min"] < -2 < 2 < logged["atoms/max"]
    assert logged["popart/scale"] != 1
    assert logged["val/return"] > 100


@pytest.mark.parametrize("scale", [1e-4, 1e5])
def test_the_rewards_units_do_not_matter(agent, scale):
    scaled = fitted(partial(Shop, scale=scale), epochs=5)
    np.testing.assert_allclose(scaled.q_values(OBS) / scale, agent.q_values(OBS), atol=0.05)


def test_with_nothing_to_learn_it_keeps_what_it_holds():
    agent = fitted(partial(Shop, signal=0.0))
    assert agent.predict(OBS).tolist() == [0, 1] * 3


def test_cvar_stays_out_of_a_risk_that_pays_little(agent):
    mild = np.array([0.25, 0, 0], np.float32)
    gain = [np.diff(agent.cvar(mild, level))[0] for level in (1.0, 0.5, 0.05)]
    assert gain[0] > gain[1] > gain[2]
    assert gain[0] == pytest.approx(np.diff(agent.q_values(mild))[0])


def test_levels_and_costs_may_be_left_out():
    def plain(table):
        return {"observations": np.pad(table["observations"], [(0, 0), (0, 1)])} | {
            "rewards": table["rewards"]
        }

    assert fitted(partial(Shop, change=plain)).predict(OBS[[0, 4]]).tolist() == [1, 0]


@RESUMES_WITHOUT_ITS_CALLBACK
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    keep = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole, resumed = C51(Shop, **SMALL), C51(Shop, **SMALL)
    quiet_trainer(max_epochs=4, callbacks=[keep], enable_checkpointing=True).fit(whole)
    quiet_trainer(max_epochs=4).fit(resumed, ckpt_path=tmp_path / "epoch=1.ckpt")
    assert_same_weights(whole, resumed)


def test_saved_and_exported_agents_answer_the_same(agent, tmp_path):
    agent.save(tmp_path / "agent.ckpt")
    for load in (C51.load_from_checkpoint, StoredAgent):
        np.testing.assert_array_equal(
            load(tmp_path / "agent.ckpt").q_values(OBS), agent.q_values(OBS)
        )
    assert agent.export().module()(torch.from_numpy(OBS)).tolist() == agent.predict(OBS).tolist()
    agent.to_onnx(tmp_path / "agent.onnx")
    (actions,) = onnxruntime.InferenceSession(tmp_path / "agent.onnx").run(None, {"obs": OBS})
    assert actions.tolist() == agent.predict(OBS).tolist()


def test_a_checkpoint_of_the_ordinary_agent_resumes_as_one(tmp_path):
    old = fitted(counterfactual=False, learning_starts=64, eval_episodes=0, epochs=1)
    old.trainer.save_checkpoint(tmp_path / "old.ckpt")
    new = C51(Shop, **SMALL, learning_starts=64, eval_episodes=0)
    quiet_trainer(max_epochs=2).fit(new, ckpt_path=tmp_path / "old.ckpt")
    assert (new.update_path, new.env_steps) == ("fused", 2 * old.env_steps)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table["rewards"], "a dict with observations and rewards"),
        (lambda table: table | {"reward": 1}, "'reward'"),
        (lambda table: table | {"rewards": table["rewards"][:, :1]}, r"rewards .* \(600, 2\)"),
        (lambda table: table | {"rewards": table["rewards"] + np.nan}, "NaN"),
        (lambda table: table | {"costs": [-1]}, "at least 0"),
        (lambda table: table | {"ends": [True]}, "ends"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(change, message):
    with pytest.raises(InvalidInputError, match=message):
        C51(partial(Shop, change=change))


def test_a_wrapper_that_may_change_rewards_rules_them_out():
    def doubled():
        return gym.wrappers.TransformReward(Shop(), lambda reward: 2 * reward)

    assert C51(lambda: gym.wrappers.TimeLimit(Shop(), 50)).settings.counterfactual
    assert not C51(doubled).settings.counterfactual
    with pytest.raises(InvalidInputError, match="offers none"):
        C51(doubled, counterfactual=True)


def test_the_users_own_parts_keep_the_ordinary_agent():
    assert not C51(Shop, encoder=nn.Identity()).settings.counterfactual
    assert not C51(Shop, head="scalar").settings.counterfactual
    with pytest.raises(InvalidInputError, match="does not support an encoder"):
        C51(Shop, encoder=nn.Identity(), counterfactual=True)


def test_settings_that_it_has_no_use_for_are_named():
    with pytest.warns(UserWarning, match="n_steps, epsilon_end.*counterfactual=False"):
        C51(Shop, epsilon_end=0.3, n_steps=1)


def test_too_short_a_table_is_named():
    with pytest.warns(UserWarning, match="at least 15 steps"):
        assert not C51(partial(Shop, days=10)).settings.counterfactual


def test_the_trading_env_gets_it_by_its_id(tmp_path):
    bars_from(*[(100, 101), (101, 100)] * 100).to_csv(tmp_path / "bars.csv")
    env_kwargs = {"bars": str(tmp_path / "bars.csv"), "episode_length": 100}
    agent = fitted("fox_envs:FoxTrading-v0", env_kwargs=env_kwargs, epochs=2)
    assert agent.update_path == "counterfactual"
    assert agent.evaluate(episodes=2).min() > 100 * 0.008  # each bar's 1%, less the fee to turn


@pytest.mark.parametrize("sources", [2, 3, 4])
def test_a_table_of_any_rank_is_learned(sources):
    """Each of five actions but the first earns a slope times the signal, plus one of the noises."""
    slopes = np.array([0, 1, -1, 0.3, -0.3])

    class Table(gym.Env):
        observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(5)

        def counterfactuals(self):
            draws = np.random.default_rng(0).standard_normal((1_000, sources))
            signal, noise = draws[:, :1], draws[:, 1 + np.arange(5) % (sources - 1)]
            return {"observations": signal, "rewards": slopes * signal + 2 * slopes * noise}

    agent = fitted(Table, epochs=1)
    assert agent.predict([[1.0], [-1.0]]).tolist() == [1, 2]
    np.testing.assert_allclose(agent.q_values([1.0]), slopes, atol=0.25)
