"""Bracket orders and the shaped reward, learned from every action's outcome."""

import numpy as np
import pytest
import torch

from benchmarks.shared import known_series
from fox_agent import C51
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_envs import BracketTradingEnv, Features, TradingEnv
from tests.agent.tiny import assert_same_weights
from tests.emulator.machine import emulated_accelerator, emulated_machine
from tests.trainers import quiet_trainer

BRACKETS = "fox_envs:FoxBracketTrading-v0"
MENU = {"sizes": (0.5, 1.0), "stop_losses": (0.01, 0.05), "take_profits": (0.02, 0.1)}
LONG, TIGHT, WIDE = 2, 0, 1


def agent_on(bars, env=BRACKETS, terms=MENU, **settings):
    keywords = {"bars": bars, "features": Features.fit(bars), "fee": 3e-4, **terms}
    options = {"seed": 0, "hidden_sizes": (32, 32), "eval_episodes": 0} | settings
    return C51(env, env_kwargs=keywords, **options), keywords


def fitted(bars, epochs=6, **settings):
    agent, keywords = agent_on(bars, **settings)
    quiet_trainer(max_epochs=epochs).fit(agent)
    return agent, np.pad(keywords["features"].transform(bars)[100:], [(0, 0), (0, 2)])


@pytest.fixture(scope="module")
def on_cascades():
    return fitted(known_series.with_paths("cascades", 100, 4_000).bars)


def test_it_sets_a_tight_stop_where_falls_go_on(on_cascades):
    agent, flat = on_cascades
    actions = agent.predict(flat)
    assert agent.update_path == "counterfactual"
    assert agent.network.trust_exit > 0.5
    assert np.mean((actions[:, 0] == LONG) & (actions[:, 2] == TIGHT)) > 0.9


def test_on_a_martingale_path_it_believes_no_gain_and_keeps_its_levels_wide():
    series = known_series.make("reversal", 100, 4_000, fair=True)
    agent, flat = fitted(series.bars)
    actions = agent.predict(flat)
    trading = actions[actions[:, 0] != 1]
    assert agent.network.trust_exit < 0.2
    assert len(trading) > 500
    assert np.mean(trading[:, 2] == WIDE) > 0.8


def test_a_stop_cuts_the_lower_tail_of_its_orders_distribution(on_cascades):
    agent, flat = on_cascades
    long = flat[:200] + np.eye(flat.shape[1])[-2]
    atoms, probabilities = (each[2] for each in agent.return_distribution(long))
    tight, wide = probabilities[..., atoms < -0.02].sum(-1).mean(0)
    assert tight < wide / 3


def test_every_way_of_asking_gives_the_same_order(on_cascades, tmp_path):
    agent, flat = on_cascades
    obs, expected = flat[:16], agent.predict(flat[:16])
    agent.save(path := tmp_path / "agent.ckpt")
    np.testing.assert_array_equal(StoredAgent(path).predict(obs), expected)
    np.testing.assert_array_equal(C51.load_from_checkpoint(path).actor().reset(obs), expected)
    np.testing.assert_array_equal(agent.export().module()(torch.from_numpy(obs)), expected)
    best = np.column_stack([each.argmax(1) for each in agent.q_values(obs)])
    np.testing.assert_array_equal(best, expected)
    assert agent.forecast(obs).atoms.shape == (16, 5, 51)


def test_the_shaped_reward_gives_the_policy_of_the_log_return():
    bars = known_series.make("reversal", 100, 1_500).bars
    options = {"env": "fox_envs:FoxTrading-v0", "epochs": 2}
    (plain, flat), (shaped, _) = (
        fitted(bars, terms={"reward": r}, **options) for r in ("log_return", "shaped")
    )
    flat[:, -2:] = 1, -3
    np.testing.assert_array_equal(shaped.q_values(flat), plain.q_values(flat[:, :-1]))


@pytest.mark.parametrize("settings", [{}, {"cvar": 0.25}])
def test_a_resumed_run_equals_an_unbroken_one(settings, tmp_path):
    bars = known_series.with_paths("spikes", 100, 400).bars
    settings = settings | {"steps_per_epoch": 200, "total_steps": 600, "buffer_size": 2_000}
    trainer, (resumed, _) = quiet_trainer(max_epochs=2), agent_on(bars, **settings)
    trainer.fit(agent_on(bars, **settings)[0])
    trainer.save_checkpoint(path := tmp_path / "half.ckpt")
    quiet_trainer(max_epochs=3).fit(resumed, ckpt_path=path)
    assert_same_weights(resumed, fitted(bars, 3, **settings)[0])


def test_it_trains_on_the_emulated_cuda_kernels():
    bars = known_series.with_paths("spikes", 100, 200).bars
    agent, _ = agent_on(bars, steps_per_epoch=32, batch_size=16, buffer_size=400, num_atoms=11)
    with emulated_machine(), emulated_accelerator() as accelerator:
        quiet_trainer(max_epochs=1, accelerator=accelerator).fit(agent)
    assert agent.network.placement.last.any()


class Wrong(BracketTradingEnv):
    def __init__(self, bars, **changes):
        super().__init__(bars)
        self.changes = changes

    def counterfactuals(self):
        return super().counterfactuals() | self.changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"holds": np.full(81, 7)}, "holds from 0 to 6"),
        ({"holds": [0]}, r"holds as finite numbers shaped \(81,\)"),
        ({"exits": 3}, "exits as a function"),
        ({"exits": lambda rows, states: (rows, rows, rows)}, "three finite arrays"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(changes, message):
    bars = known_series.make("noise", 100, 200).bars
    with pytest.raises(ValueError, match=message):
        quiet_trainer(max_epochs=1).fit(C51(lambda: Wrong(bars, **changes), eval_episodes=0))


def test_the_agent_gives_a_shaped_env_its_discount_and_scores_the_log_return():
    bars = known_series.make("drift", 100, 200).bars
    env, seen = TradingEnv(bars, reward="shaped", gamma=0.3), []
    step = env.step
    env.step = lambda action: (seen.append(env._simulation.gamma), step(action))[1]
    agent = C51(
        env,
        gamma=0.8,
        counterfactual=False,
        steps_per_epoch=20,
        learning_starts=10,
        eval_episodes=0,
    )
    quiet_trainer(max_epochs=1).fit(agent)
    assert (set(seen), env._simulation.gamma) == ({0.8}, 0.3)
    agent._policy.tried.mask[0, :2] = False  # so that it is always long
    agent._policy.tried.merge(np.array([[False, False, True]]))
    (score,) = agent.evaluate(env, episodes=1)
    held = bars["close"].iloc[-1] / bars["open"].iloc[1] / (1 + 5e-4)
    assert score == pytest.approx(np.log(held), rel=1e-6)
