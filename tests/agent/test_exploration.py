import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from fox_agent import EpsilonGreedy

GREEDY = -1


def explored(epsilon, longest, sizes=(1000,), steps=500, envs=200):
    exploration, greedy = EpsilonGreedy(longest), np.full((envs, len(sizes)), GREEDY)
    decision = SimpleNamespace(epsilon=epsilon, greedy=greedy, random=np.random.default_rng(0))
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
