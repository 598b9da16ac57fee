"""What every env owes to Gymnasium, to Stable-Baselines3 and to a run that resumes."""

import json
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode

from tests.envs.samples import random_walk

SERIES = [random_walk(60), random_walk(40, seed=1)]
# The leverage is high enough that episodes also end in ruin, at different times.
SETTINGS = {
    "FoxTrading-v0": {"bars": SERIES, "positions": (-80, 0, 0.5), "reward": "shaped"},
    "FoxBracketTrading-v0": {
        "bars": SERIES,
        "sizes": (1, 80),
        "borrow_rate": 0.1,
        "reward": lambda info: info["log_return"] + info["time"].day,
    },
    "FoxPortfolio-v0": {
        "bars": [SERIES[0], SERIES[1][5::2], random_walk(50, seed=2)],
        "positions": (-150, 0, 1),
        "max_net": 90,
        "cash_rate": 0.1,
    },
    "FoxRegime-v0": {"reward": "shaped"},
}
every_env = pytest.mark.parametrize("name", SETTINGS)


def make(name, count=None, **more):
    settings = SETTINGS[name] | {"episode_length": 7} | more
    if count is None:
        return gym.make(f"fox_envs:{name}", **settings)
    return gym.make_vec(f"fox_envs:{name}", count, **settings)


def plain(name, **more):
    bars = {} if "Regime" in name else {"bars": random_walk().tz_localize("UTC")}
    if "Portfolio" in name:
        bars = {"bars": [random_walk(seed=seed).tz_localize("UTC") for seed in range(3)]}
    return gym.make(f"fox_envs:{name}", **bars, **more)


TERMS = {
    "contract": {"multiplier": 50, "tick": 0.25, "commission": 2, "margin": 4_000},
    "session": {"open": "00:00", "close": "12:00", "flat": True},
    "cash_rate": 0.1,
    "max_leverage": 3,
    "impact": 0.01,
}


def test_with_every_term_the_checkers_pass_and_the_vector_env_equals_single_ones():
    check_env(plain("FoxTrading-v0", **TERMS).unwrapped)
    pytest.importorskip("stable_baselines3.common.env_checker").check_env(
        plain("FoxTrading-v0", **TERMS)
    )
    terms = TERMS | {"positions": (-3, 0, 2)}
    singles = gym.vector.SyncVectorEnv([lambda: make("FoxTrading-v0", **terms)] * 4)
    native = make("FoxTrading-v0", 4, **terms)
    np.testing.assert_array_equal(native.reset(seed=0)[0], singles.reset(seed=0)[0])
    for actions in np.random.default_rng(0).integers(3, size=(30, 4)):
        (*ours, info), (*theirs, other) = native.step(actions), singles.step(actions)
        assert data_equivalence(ours, theirs, exact=True)
        assert_equal_infos(info, other)


@every_env
def test_both_checkers_pass_without_warnings(name):
    check_env(plain(name).unwrapped)
    pytest.importorskip("stable_baselines3.common.env_checker").check_env(plain(name))


@every_env
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_stable_baselines_trains(name, algorithm):
    sb3 = pytest.importorskip("stable_baselines3")
    if algorithm == "DQN" and "Portfolio" in name:
        pytest.skip("DQN takes no action with several branches")
    flat = {"flat_actions": True} if algorithm == "DQN" and "Bracket" in name else {}
    options = {"n_steps": 64, "n_epochs": 1} if algorithm == "PPO" else {"buffer_size": 200}
    env = plain(name, episode_length=30, **flat)
    model = getattr(sb3, algorithm)("MlpPolicy", env, seed=0, device="cpu", **options)
    before = model.policy.parameters_to_vector()
    after = model.learn(128).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (after != before).any()


@every_env
def test_stable_baselines_can_make_copies_by_id(name):
    make_vec_env = pytest.importorskip("stable_baselines3.common.env_util").make_vec_env
    with warnings.catch_warnings():  # it first asks for pictures, which the regime does not draw
        warnings.filterwarnings("ignore", ".*not in the possible render_modes")
        envs = make_vec_env(f"fox_envs:{name}", 2, env_kwargs=SETTINGS[name])
    assert envs.reset().shape == (2, *envs.observation_space.shape)


def assert_equal_infos(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in (key for key in ours if not key.startswith("_")):
        mask = theirs["_" + key]
        np.testing.assert_array_equal(ours["_" + key], mask)
        if key == "final_info":
            assert_equal_infos(ours[key], theirs[key])
        else:
            expected = np.array(list(theirs[key][mask]))
            np.testing.assert_array_equal(np.array(list(ours[key][mask])), expected)


@every_env
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_vector_env_equals_single_envs_step_for_step(name, mode):
    native = make(name, 4, autoreset_mode=mode)
    singles = gym.vector.SyncVectorEnv([lambda: make(name)] * 4, autoreset_mode=mode)
    assert native.metadata["autoreset_mode"] is mode
    assert not isinstance(native, gym.vector.SyncVectorEnv)

    def both(method, *arguments, **keywords):
        *ours, our_infos = getattr(native, method)(
            *arguments, **pickle.loads(pickle.dumps(keywords))
        )
        *theirs, their_infos = getattr(singles, method)(*arguments, **keywords)
        for one, other in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(one, other, strict=True)
        assert_equal_infos(our_infos, their_infos)
        return ours

    both("reset", seed=3)
    native.action_space.seed(0)
    ruins = 0
    for _ in range(30):
        _, _, terminated, truncated = both("step", native.action_space.sample())
        ruins += terminated.sum()
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            both("reset", options={"reset_mask": terminated | truncated})
    assert ruins or "Regime" in name


def run(env, steps):
    env.action_space.seed(steps)
    results = []
    for _ in range(steps):
        results.append(env.step(env.action_space.sample()))
        if isinstance(env, gym.Env) and any(results[-1][2:4]):
            results.append(env.reset())
    return results


@every_env
@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize("saved_at", [4, 7])
def test_a_saved_state_resumes_bit_for_bit(name, count, saved_at):
    env, resumed = make(name, count), make(name, count)
    env.reset(seed=0)
    run(env, saved_at)
    state = env.unwrapped.state_dict()
    assert repr(json.loads(json.dumps(state))) == repr(state)
    expected = run(env, 25)
    resumed.reset(seed=99)
    resumed.unwrapped.load_state_dict(state)
    assert data_equivalence(run(resumed, 25), expected, exact=True)


def test_a_state_from_elsewhere_is_refused_and_changes_nothing():
    def state_of(*arguments, **settings):
        env = make(*arguments, **settings)
        env.reset(seed=5)
        return env.unwrapped.state_dict()

    env = make("FoxTrading-v0", 2)
    env.reset(seed=0)
    own, valid = env.state_dict(), state_of("FoxTrading-v0", 2)
    astray = valid | {"simulation": valid["simulation"] | {"cursors": [[500, 507, 0]] * 2}}
    for state, message in (
        (state_of("FoxTrading-v0", 3), "another env"),
        (state_of("FoxTrading-v0", 2, fee=0), "another env"),
        (state_of("FoxTrading-v0", 2, bars=SERIES[::-1]), "another env"),
        (state_of("FoxRegime-v0", 2), "another env"),
        (valid | {"version": 4}, "upgrade"),
        (astray, "damaged"),
        ({}, "state_dict"),
    ):
        with pytest.raises(ValueError, match=message):
            env.load_state_dict(state)
        assert env.state_dict() == own


@every_env
def test_an_env_can_be_pickled_in_mid_episode(name):
    env = plain(name)
    env.reset(seed=0)
    run(env, 3)
    copy = pickle.loads(pickle.dumps(env))
    assert data_equivalence(run(copy, 5), run(env, 5), exact=True)


@every_env
def test_a_vector_env_refuses_bad_actions_and_a_step_with_no_episode(name):
    envs = make(name, 2, autoreset_mode="Disabled")
    good = np.zeros(envs.action_space.shape, int)
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(good)
    envs.reset(seed=0)
    for bad in (good - 1, good + 3, good + 0.5, good[:1]):
        with pytest.raises(ValueError, match="2 actions"):
            envs.step(bad)
    with pytest.raises(gym.error.ResetNeeded):
        run(envs, 8)


def test_a_vector_env_renders_each_copy():
    envs = make("FoxTrading-v0", 2, render_mode="rgb_array")
    envs.reset(seed=0)
    first, second = envs.render()
    assert first.shape == second.shape == (400, 640, 3)
    assert (first != second).any()
