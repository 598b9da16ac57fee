"""What holds for all three desks."""

import copy
import json
import subprocess
import sys

import array_api_strict
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from scipy import stats
from stable_baselines3.common.env_checker import check_env as check_for_sb3

from fox_envs import Refusal
from fox_envs._desks import envs as desks
from fox_envs._desks.arrays import Arrays, Streams
from tests.envs.desks.playing import EXECUTION, HEDGING, MARKET_MAKING, bars_with_volume

BARS = bars_with_volume()
CASES = {
    "lognormal": (HEDGING, {}),
    "stochastic": (HEDGING, {"paths": "stochastic", "option": "put", "penalty": 0.1}),
    "replayed": (HEDGING, {"bars": BARS}),
    "quotes": (MARKET_MAKING, {"adverse_selection": 0.1, "max_inventory": 2}),
    "denoised quotes": (MARKET_MAKING, {"reward": "denoised"}),
    "order": (EXECUTION, {}),
    "denoised order": (EXECUTION, {"reward": "denoised"}),
    "order on bars": (EXECUTION, {"bars": BARS, "reward": "denoised"}),
}
every_case = pytest.mark.parametrize(("env_id", "terms"), CASES.values(), ids=CASES)


def short(env_id, terms, count=3, **options):
    return gym.make_vec(env_id, count, **options, **terms, steps=4)


def rollout(envs, steps, seed=0, convert=np.asarray):
    envs.action_space.seed(seed)
    return [envs.step(convert(envs.action_space.sample()))[:4] for _ in range(steps)]


@every_case
@pytest.mark.filterwarnings("ignore:.*Not able to test alternative render modes")
def test_it_passes_both_checkers(env_id, terms):
    check_env(gym.make(env_id, **terms).unwrapped)
    check_for_sb3(gym.make(env_id, **terms))


@every_case
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_vector_env_equals_single_envs_in_each_mode(env_id, terms, mode):
    native = short(env_id, terms, autoreset_mode=mode)
    singles = short(
        env_id, terms, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode}
    )
    assert data_equivalence(native.reset(seed=5), singles.reset(seed=5), exact=True)
    native.action_space.seed(0)
    for step in range(14):
        actions = native.action_space.sample()
        (*ours, info), (*theirs, their_info) = native.step(actions), singles.step(actions)
        np.testing.assert_allclose(np.column_stack(ours), np.column_stack(theirs), atol=1e-9)
        np.testing.assert_allclose(info["profit"], their_info["profit"], atol=1e-9)
        if "final_obs" in their_info:
            np.testing.assert_allclose(
                info["final_obs"][ours[2]], np.stack(their_info["final_obs"][ours[2]])
            )
        mask = np.array([True, False, False]) & (step == 1) | ours[2] & (
            mode is AutoresetMode.DISABLED
        )
        for envs in (native, singles) if mask.any() else ():  # The first puts them out of phase.
            envs.reset(options={"reset_mask": mask})


@every_case
def test_a_saved_state_resumes_exactly_and_a_copy_is_independent(env_id, terms):
    envs, fresh = short(env_id, terms), short(env_id, terms)
    envs.reset(seed=0)
    rollout(envs, 6)
    fresh.load_state_dict(json.loads(json.dumps(envs.state_dict())))
    twin, expected = copy.deepcopy(envs), rollout(envs, 9)
    assert data_equivalence([rollout(fresh, 9), rollout(twin, 9)], [expected] * 2, exact=True)
    with pytest.raises(ValueError, match="saved by another env"):
        short(env_id, terms, count=2).load_state_dict(envs.state_dict())
    with pytest.raises(ValueError, match="not what an env's state_dict"):
        fresh.load_state_dict(envs.state_dict() | {"state": {"time": [1]}})


@every_case
def test_torch_and_the_strict_array_api_step_the_same_episodes(env_id, terms, monkeypatch):
    def results(envs, convert):
        envs.reset(seed=3)
        return [
            np.column_stack([np.from_dlpack(x) for x in step])
            for step in rollout(envs, 11, 0, convert)
        ]

    class Strict(Arrays):
        def __init__(self, device):
            self.xp, self.device = array_api_strict, None

    expected = results(short(env_id, terms), np.asarray)
    np.testing.assert_allclose(
        results(short(env_id, terms, device="cpu"), torch.tensor), expected, atol=1e-4
    )
    monkeypatch.setattr(desks, "Arrays", Strict)
    np.testing.assert_allclose(results(short(env_id, terms), np.asarray), expected, atol=1e-9)


@every_case
def test_a_step_on_a_device_never_reads_a_value(env_id, terms):
    envs = short(env_id, terms, device="meta")  # Its tensors have no values to read.
    envs.reset(seed=0)
    steps = rollout(envs, 11, convert=lambda actions: torch.tensor(actions, device="meta"))
    assert {part.device.type for step in steps for part in step} == {"meta"}


@every_case
def test_each_rule_takes_one_observation_or_a_batch(env_id, terms):
    envs = short(env_id, terms)
    obs, _ = envs.reset(seed=0)
    for rule in envs.baselines.values():
        assert rule(obs) in envs.action_space
        assert np.array_equal(rule(obs[1]), rule(obs)[1])


def test_streams_are_normal_and_independent_across_nearby_seeds_and_draws():
    draws = Streams(Arrays(), Streams.counters_of([*range(20_000)])).normal(7)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    for values in (np.c_[draws[1:], draws[:-1]], np.c_[draws[1:], draws[:-1]] ** 2):
        assert np.abs(np.corrcoef(values.T) - np.eye(14)).max() < 0.03


def test_no_torch_is_imported():
    script = f"import sys, gymnasium; gymnasium.make('fox_envs:{HEDGING}').reset()"
    script += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize(
    ("env_id", "terms", "message"),
    [
        (HEDGING, {"option": "straddle"}, "option must be 'call' or 'put'"),
        (HEDGING, {"fee": 0.5}, "fee must be"),
        (HEDGING, {"strike": 100}, "strike must be"),
        (HEDGING, {"volatility": 20}, "volatility must be"),
        (HEDGING, {"steps": 2.5}, "steps must be an integer"),
        (HEDGING, {"fees": 0}, "no setting 'fees'"),
        (HEDGING, {"jump_rate": 1}, "jump_rate has no effect on lognormal"),
        (HEDGING, {"paths": "stochastic", "correlation": -2}, "correlation must be"),
        (HEDGING, {"bars": BARS, "volatility": 0.3}, "volatility has no effect with bars"),
        (HEDGING, {"warm_up": 100}, "warm_up has no effect without bars"),
        (HEDGING, {"bars": BARS[:80]}, "bars must hold over 85"),
        (HEDGING, {"bars": [BARS, BARS]}, "bars must be one series"),
        (HEDGING, {"device": "abacus"}, "device must be"),
        (HEDGING, {"num_envs": 65_536, "steps": 1_000}, "num_envs must be at most 20,000"),
        (MARKET_MAKING, {"penalty": -1}, "penalty must be"),
        (MARKET_MAKING, {"decay": 0}, "decay must be above 0"),
        (MARKET_MAKING, {"max_inventory": 0}, "max_inventory must be"),
        (MARKET_MAKING, {"arrivals": float("nan")}, "arrivals must be finite"),
        (MARKET_MAKING, {"reward": "shaped"}, "reward must be"),
        (EXECUTION, {"lots": 10**9}, "lots must be at most"),
        (EXECUTION, {"impact": "high"}, "impact must be a number"),
        (EXECUTION, {"persistence": 1}, "persistence must be"),
        (EXECUTION, {"permanent_impact": 1e3}, "permanent_impact must be"),
        (EXECUTION, {"bars": BARS.assign(volume=0.0)}, "bars must have volume"),
    ],
)
def test_bad_terms_are_refused_by_name(env_id, terms, message):
    with pytest.raises(Refusal, match=message):
        gym.make_vec(env_id, **terms)


def test_bad_actions_and_a_finished_episode_are_refused():
    env = gym.make(HEDGING, steps=1).unwrapped
    env.reset(seed=0)
    for action in (11, -1, 0.5, [1]):
        with pytest.raises(ValueError, match="Discrete"):
            env.step(action)
    env.step(0)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize("env_id", [HEDGING, EXECUTION])
def test_no_observation_knows_a_later_bar(env_id):
    changed = BARS.copy()
    changed.iloc[201:] *= np.random.default_rng(0).uniform(0.9, 1.1, (len(BARS) - 201, 1))
    seen = []
    for bars in (BARS, changed):
        env = gym.make(env_id, bars=bars, steps=60)
        first = env.reset(options={"window": 170 - 64})[0]  # At the close of bar 170.
        seen.append(np.array([first, *(env.step(4)[0] for _ in range(31))]))
    np.testing.assert_array_equal(seen[0][:31], seen[1][:31])
    assert not np.array_equal(seen[0][31], seen[1][31])
