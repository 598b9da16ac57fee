"""Every way of training, validating, saving, loading and predicting, on a second device."""

import copy
import pickle
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fox_agent import C51, Logs
from fox_envs import BracketTradingEnv, PortfolioEnv, TradingEnv
from tests.agent.dqn.test_fused import Boards, ManyBranches
from tests.agent.shop import Shop
from tests.agent.tiny import Corridor, Counting
from tests.envs.samples import random_walk
from tests.gpu.overlap import Clocks, Screens
from tests.gpu.whole_fit import SMALL
from tests.trainers import quiet_trainer

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = SMALL | {"steps_per_epoch": 24, "learning_starts": 16, "num_atoms": 11}


def example(file, name):
    return runpy.run_path(str(EXAMPLES / f"{file}.py"))[name]


class Masked(Counting):
    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.array([True, False])}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.array([True, True])}


def logs():
    random, env = np.random.default_rng(0), Counting()
    obs = random.random((61, 1), np.float32)
    ended = np.arange(60) % 5 == 4
    return Logs(
        obs[:-1], random.integers(2, size=60), random.random(60), obs[1:], ended,
        observation_space=env.observation_space, action_space=env.action_space,
    )  # fmt: skip


def portfolio():
    return PortfolioEnv([random_walk(100), random_walk(100, 1)])


# The env, and a function from the device to the agent's other arguments.
WAYS = {
    "vectors": (Counting, lambda _: {}),
    "scalar head": (Corridor, lambda _: {"head": "scalar"}),
    "grids": (Boards, lambda _: {"grid_reach": 2}),
    "screens": (Screens, lambda _: {"history": 2}),
    "stages": (ManyBranches, lambda _: {}),
    "masks": (Masked, lambda _: {"action_mask": True}),
    "CVaR": (Counting, lambda _: {"cvar": 0.3}),
    "memory": (Counting, lambda _: {"memory": True, "exploration": "deep"}),
    "prefilled": (Counting, lambda _: {"logs": logs(), "cuda_graph": False}),
    "own encoder": (Counting, lambda device: {"encoder": nn.Linear(1, 4).to(device)}),
    "own head": (Counting, lambda _: {"head": example("quantile_head", "QuantileHead")(5)}),
    "table": (lambda: Shop(100), lambda _: {}),
    "prices": (
        lambda: TradingEnv(random_walk(100), positions=np.linspace(-1, 1, 21)),
        lambda _: {},
    ),
    "brackets": (lambda: BracketTradingEnv(random_walk(40)), lambda _: {}),
    "portfolio": (portfolio, lambda _: {}),
}


def trainer(device, **options):
    return quiet_trainer(accelerator=device, devices=1, num_sanity_val_steps=0, **options)


@pytest.fixture(autouse=True)
def restored_determinism(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("way", WAYS)
def test_the_whole_life_of_an_agent(device, way):
    env, arguments = WAYS[way]
    agent = C51(env, **TINY | arguments(device))
    first = trainer(device, max_epochs=2, deterministic=True)
    first.fit(agent)
    assert first.strategy.root_device.type == device
    assert agent._training.updates > 0

    # Lightning has moved the agent back to the host.
    score, obs = agent.validate(), env().reset(seed=0)
    assert score == pytest.approx(first.validate(agent, verbose=False)[0]["val/return"], rel=1e-4)
    first.save_checkpoint("last.ckpt")
    expected = answers(agent, *obs)
    agent.to(device).save("agent.ckpt")
    assert agent.validate() == pytest.approx(score, rel=1e-4)
    parts = {k: v for k, v in arguments(device).items() if k in ("encoder", "head")}
    loaded = C51.load_from_checkpoint("agent.ckpt", device, env=env, **parts)
    assert loaded.device.type == device
    for each in (agent, loaded, copy.deepcopy(agent)):
        np.testing.assert_allclose(answers(each, *obs), expected, rtol=1e-5, atol=1e-7)

    resumed = C51(env, **TINY | arguments(device))
    trainer(device, max_epochs=3).fit(resumed, ckpt_path="last.ckpt")
    trainer("cpu", max_epochs=1).fit(agent)  # its replay and its optimiser's state move too
    assert resumed.env_steps == agent.env_steps == 3 * 24


def answers(agent, obs, info):
    mask = {"action_mask": info.get("action_mask")}
    found = [agent.actor().reset(obs, **mask), agent.evaluate(episodes=1)]
    if not (agent.settings.memory or agent.settings.history > 1):
        found += [agent.predict(obs, **mask), agent.q_values(obs)]
        if agent.settings.head != "scalar":
            found += agent.return_distribution(obs)
    return np.concatenate([np.ravel(each) for each in tree_leaves(found)])


def test_learning_offline_and_from_envs_on_the_device(device):
    for env, width in ((logs(), 1), (Clocks(device), 3)):
        agent = C51(env, **TINY | {"eval_episodes": 0})
        trainer(device, max_epochs=2).fit(agent)
        assert agent._training.updates > 0
        assert np.isfinite(pickle.loads(pickle.dumps(agent)).q_values(np.ones(width))).all()


@pytest.mark.parametrize("desk", ["FoxHedging-v0", "FoxMarketMaking-v0", "FoxExecution-v0"])
def test_a_desk_runs_wholly_on_the_device(device, desk):
    if device == "mps":
        with pytest.raises(ValueError, match="device must be one where torch has float64"):
            gym.make_vec(f"fox_envs:{desk}", 2, device=device)
        return
    agent = C51(f"fox_envs:{desk}", env_kwargs={"device": device}, **TINY)
    trainer(device, max_epochs=2, limit_val_batches=0).fit(agent)
    assert agent._training.updates > 0
    assert np.isfinite(agent.validate())


def test_a_loss_of_ones_own_and_the_exported_policy(device):
    agent = example("munchausen", "Munchausen")("CartPole-v1", **TINY)
    trainer(device, max_epochs=2, gradient_clip_val=1.0).fit(agent)
    obs = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    exported = agent.to(device).export().module()
    assert exported(torch.from_numpy(obs)).tolist() == agent.predict(obs).tolist()
    assert len(agent.predicted_returns(gym.make("CartPole-v1"), episodes=1)[0])
