"""Env states of format 2, each saved after five steps, with the equity that its next step gave."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import fox_envs
from fox_envs import PortfolioEnv, TradingEnv
from tests.envs.samples import random_walk

FILE = Path(__file__).with_name("fixtures") / "states-v2.json"
SESSION = {"open": "01:00", "close": "20:00", "flat": True}
ENVS = {
    "plain": lambda: TradingEnv(random_walk(40)),
    "contract": lambda: TradingEnv(
        random_walk(40, freq="h"), contract={"multiplier": 2, "margin": 900}, session=SESSION
    ),
    "neutral": lambda: PortfolioEnv([random_walk(40), random_walk(20, 1)], max_net=0),
    "portfolio": lambda: PortfolioEnv([random_walk(40), random_walk(40, 1)[2:]]),
    "two lengths": lambda: PortfolioEnv([random_walk(40, freq="h"), random_walk(20, 1, "2h")]),
}


@pytest.mark.parametrize("name", ENVS)
def test_a_state_of_version_2_goes_on(name):
    saved, env = json.loads(FILE.read_text())[name], ENVS[name]()
    env.load_state_dict(saved["state"])
    equity = env.step(np.full(env.action_space.shape, 2))[4]["equity"]
    assert equity == pytest.approx(saved["equity"], rel=1e-2 if name == "two lengths" else 1e-12)


@pytest.mark.parametrize(
    ("module", "name"), [("fox_envs._features", "Features"), ("fox_envs._prices.load", "load_bars")]
)
def test_a_name_that_stored_feature_functions_pickle_still_resolves(module, name):
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is getattr(fox_envs, name)
