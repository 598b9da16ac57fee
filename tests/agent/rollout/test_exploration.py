import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from fox_agent import EpsilonGreedy

GREEDY = -1


def decided(epsilon, greedy, random):
    return SimpleNamespace(epsilon=epsilon, greedy=greedy, random=random, action_mask=None)


def explored(epsilon, longest, sizes=(1000,), steps=500, envs=200):
    exploration, greedy = EpsilonGreedy(longest), np.full((envs, len(sizes)), GREEDY)
    decision = decided(epsilon, greedy, np.random.default_rng(0))
    exploration.reset(envs, sizes)
    return np.stack([exploration.act(decision) for _ in range(steps)])


@pytest.mark.parametrize("longest", [1, 100])
@pytest.mark.parametrize("epsilon", [0.0, 0.1, 0.5, 1.0])
def test_epsilon_is_the_share_of_random_steps_however_long_they_are_held(epsilon, longest):
    assert (explored(epsilon, longest) != GREEDY).mean() == pytest.approx(epsilon, rel=0.08)


def test_a_random_action_is_held_for_a_heavy_tailed_time_up_to_the_limit():
    envs = explored(1.0, 4, sizes=(10**9,))[..., 0].T
    lengths = [len(list(run)) for env in envs for _, run in itertools.groupby(env)]
    chances = np.arange(1, 5) ** -1.5
    shares = np.bincount(lengths)[1:] / len(lengths)
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.01)


def test_each_branch_draws_from_its_own_actions():
    choices = explored(1.0, 3, sizes=(2, 5), steps=10)
    assert [set(choices[..., branch].flat) for branch in (0, 1)] == [{0, 1}, set(range(5))]


def held(unchanged, reward_at, epsilon=1.0):
    """The choices of an adaptive exploration, in envs that pay `reward_at(step)`."""
    exploration, envs, choices = EpsilonGreedy(100, adaptive=True), 100, []
    greedy, random = np.full((envs, 1), GREEDY), np.random.default_rng(0)
    exploration.reset(envs, (10**9,))
    for step in range(300):
        choices.append(exploration.act(decided(epsilon, greedy, random)))
        rewards, ended = np.full(envs, reward_at(step)), np.zeros(envs, bool)
        exploration.observe(SimpleNamespace(rewards=rewards, ended=ended, unchanged=unchanged))
    return np.stack(choices)[..., 0]


@pytest.mark.parametrize(
    ("unchanged", "reward_at", "longest"),
    [(False, lambda step: -1.0, 100), (True, lambda step: -1.0, 1), (False, lambda step: -step, 2)],
    ids=["moving at a steady cost", "against a wall", "paying more and more"],
)
def test_an_action_is_let_go_once_it_changes_nothing_or_pays_less(unchanged, reward_at, longest):
    envs = held(unchanged, reward_at).T
    lengths = [len(list(run)) for env in envs for _, run in itertools.groupby(env)]
    assert 0.9 * longest < max(lengths) <= longest
    assert (held(unchanged, reward_at, 0.3) != GREEDY).mean() == pytest.approx(0.3, rel=0.1)
