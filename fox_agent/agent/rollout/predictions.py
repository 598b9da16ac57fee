"""The return distributions that an agent predicts in greedy episodes, and the returns it gets."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.model.policy import Policy
from fox_agent.agent.model.values import distribution_at
from fox_agent.agent.rollout.envs import greedy_steps
from fox_agent.agent.rollout.runner import EnvRunner
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields

_STEPS_SCORED = 1_000  # of each episode
# Beyond a time limit, the return is a draw from the agent's own prediction. A step is scored only
# if that draw is discounted to this weight or less, which is a ninth of the variance.
_MAX_TAIL_WEIGHT = 1 / 3


class PredictedReturns(NamedTuple):
    """One row for each step that is scored, in the env's reward units.

    Attributes:
        episode: (steps,) its episode's number.
        atoms, probabilities: (steps, atoms) the predicted return of the action taken.
        realised: (steps,) the discounted return that followed.
    """

    episode: NDArray[np.intp]
    atoms: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    realised: NDArray[np.float64]


def predicted_returns(
    policy: Policy, runner: EnvRunner, episodes: int, seed: int, settings: C51Settings
) -> PredictedReturns:
    """Steps are chosen by their time alone. Choosing by how an episode ends would bias them."""
    random, limit, gamma = np.random.default_rng(seed), settings.eval_max_steps, settings.gamma
    lengths, tails, shortest_cut = np.zeros(episodes, int), np.zeros(episodes), np.inf
    rewards, predictions = [], []
    for numbers, rows, choices, step in greedy_steps(policy, runner, episodes, seed, limit):
        time = lengths[numbers[0]]
        lengths[numbers] += 1
        rewards.append((numbers, step.reward[rows], time))
        if time < _STEPS_SCORED:
            predictions.append([part[rows] for part in _taken(policy, step.obs, choices)])
        is_cut = (step.truncated | (time + 1 == limit))[rows] & ~step.terminated[rows]
        if is_cut.any():
            best = policy.greedy(policy.with_tried_mask(step.next_obs))
            atoms, probabilities = (x[rows[is_cut]] for x in _taken(policy, step.next_obs, best))
            drawn = random.multinomial(1, probabilities)
            tails[numbers[is_cut]], shortest_cut = (
                (drawn * atoms).sum(1),
                min(shortest_cut, time + 1),
            )

    outcomes = []
    for numbers, reward, time in reversed(rewards):
        tails[numbers] = reward + gamma * tails[numbers]
        if time < _STEPS_SCORED:
            outcomes.append([numbers, tails[numbers], np.full(len(numbers), time)])
    episode, realised, times = map(np.concatenate, zip(*reversed(outcomes), strict=True))
    atoms, probabilities = map(np.concatenate, zip(*predictions, strict=True))
    kept = np.isinf(shortest_cut) | (gamma ** (shortest_cut - times).clip(0) <= _MAX_TAIL_WEIGHT)
    return PredictedReturns(episode[kept], atoms[kept], probabilities[kept], realised[kept])


def _taken(
    policy: Policy, fields: Fields, choices: NDArray[np.int64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The distribution of the last branch's choice, which with stages knows the whole action."""
    atoms, probabilities = (
        x[-1] if isinstance(x, list) else x for x in distribution_at(policy, fields)
    )
    chosen = np.arange(len(choices)), choices[:, -1]
    return np.broadcast_to(atoms, probabilities.shape)[chosen], probabilities[chosen]
