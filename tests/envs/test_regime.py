import itertools

import gymnasium as gym
import numpy as np
import pytest

from fox_envs._envs.regime import POSITIONS, SIGNALS, STATIONARY, TRANSITIONS

ENV = gym.make("fox_envs:FoxRegime-v0").unwrapped


def hold(observations):
    return np.full(len(observations), 2)


def follow_sign(observations):
    return np.sign(observations[:, 0]).astype(int) + 1


def one_step_greedy(observations):
    signal, position = observations[:, :1], observations[:, 1:2]
    return (2e-4 * signal * POSITIONS - 1e-4 * np.abs(POSITIONS - position)).argmax(axis=1)


def patient(observations):
    """Follow a signal of 0.4 or more, and otherwise stay put."""
    signal, position = observations[:, 0], observations[:, 1]
    return np.where(np.abs(signal) > 0.3, np.sign(signal), position).astype(int) + 1


def simulate(policy, episodes, **settings):
    envs = gym.make_vec("fox_envs:FoxRegime-v0", episodes, **settings)
    observations, _ = envs.reset(seed=0)
    signals, rewards, over = [], [], False
    while not np.any(over):
        signals.append(observations[:, 0])
        observations, reward, _, over, info = envs.step(policy(observations))
        rewards.append(reward)
    assert over.all()
    if settings.get("reward") != "shaped" or settings.get("gamma") == 1:
        np.testing.assert_allclose(np.sum(rewards, axis=0), info["profit"], rtol=0, atol=1e-14)
    return np.array(signals), np.array(rewards)


@pytest.mark.parametrize(
    ("policy", "share"),
    [(hold, -0.007), (follow_sign, 0.798), (one_step_greedy, 0.855), (patient, 1.0)],
)
def test_costs_matter_and_the_exact_profit_agrees_with_simulation(policy, share):
    exact = ENV.expected_profit(policy)
    assert exact / ENV.optimal_profit() == pytest.approx(share, abs=1e-3)
    assert exact <= ENV.optimal_profit()
    profits = simulate(policy, 2000)[1].sum(axis=0)
    assert profits.mean() == pytest.approx(exact, abs=3.5 * profits.std() / 2000**0.5)


def test_the_optimum_equals_an_exhaustive_search_of_two_bars():
    def profit(signal, held, target):
        return 2e-4 * signal * target - 1e-4 * abs(target - held)

    best = np.full(len(SIGNALS), -np.inf)
    for level, first in itertools.product(range(len(SIGNALS)), POSITIONS):
        later = [max(profit(signal, first, second) for second in POSITIONS) for signal in SIGNALS]
        best[level] = max(
            best[level], profit(SIGNALS[level], 0, first) + TRANSITIONS[level] @ later
        )
    env = gym.make("fox_envs:FoxRegime-v0", episode_length=2).unwrapped
    assert env.optimal_profit() == pytest.approx(STATIONARY @ best, rel=1e-12)


def test_the_signal_persists_and_the_noise_has_rare_jumps():
    signals, rewards = simulate(hold, 500)
    assert len(signals) == 250
    assert len(np.unique(signals)) == 11
    assert np.corrcoef(signals[1:].ravel(), signals[:-1].ravel())[0, 1] == pytest.approx(
        0.88, abs=0.01
    )
    shocks = np.abs(rewards - 2e-4 * signals)[1:]
    assert np.median(shocks) == pytest.approx(0.6745 * 2e-4, rel=0.02)
    assert (shocks > 1e-3).mean() == pytest.approx(0.005 * 0.62, rel=0.2)


def test_the_shaped_reward_has_two_modes_and_the_same_total():
    plain, shaped = (
        simulate(patient, 50, reward=kind, gamma=1)[1] for kind in ("profit", "shaped")
    )
    np.testing.assert_allclose(shaped.sum(axis=0), plain.sum(axis=0), rtol=0, atol=1e-14)
    small = np.isclose(shaped, 0.1 * plain, rtol=1e-9, atol=0)
    assert 0.9 < small.mean() < 0.99
    assert np.abs(shaped[~small]).mean() > 30 * np.abs(shaped[small]).mean()


def test_the_shaped_reward_has_the_same_discounted_return():
    plain, shaped = (simulate(patient, 5, reward=kind)[1] for kind in ("profit", "shaped"))
    discounts = 0.99 ** np.arange(len(plain))
    np.testing.assert_allclose(discounts @ shaped, discounts @ plain, rtol=0, atol=1e-14)


def test_the_estimate_under_the_shaped_reward_is_near_the_exact_profit():
    shaped = gym.make("fox_envs:FoxRegime-v0", reward="shaped").unwrapped
    assert shaped.expected_profit(patient) == pytest.approx(ENV.expected_profit(patient), rel=0.015)


def test_a_bad_policy_or_setting_is_refused():
    for policy in (lambda observations: 1, lambda observations: np.sign(observations[:, 0])):
        with pytest.raises(ValueError, match="one action"):
            ENV.expected_profit(policy)
    for settings in ({"cost": -1}, {"reward": "x"}, {"episode_length": 0}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            gym.make("fox_envs:FoxRegime-v0", **settings)
