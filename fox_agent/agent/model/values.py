"""A policy's Q-values and return distributions, as NumPy arrays in the env's reward units."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.model.policy import Policy, check_finite, scores
from fox_agent.agent.spaces.layout import Fields

PerBranch = NDArray[np.float64] | list[NDArray[np.float64]]


class ReturnDistribution(NamedTuple):
    """`atoms` is (atoms,) and `probabilities` is (..., actions, atoms); lists for MultiDiscrete.

    With a head whose atoms depend on the observation, such as quantiles, both have that shape.
    """

    atoms: PerBranch
    probabilities: PerBranch


def values_at(policy: Policy, fields: Fields, single: bool, cvar: float | None = None) -> PerBranch:
    values = scores(policy.head, policy.outputs(fields), cvar)
    return _per_branch(policy, policy.branches_to_raw(values), single)


def distribution_at(policy: Policy, fields: Fields, single: bool = False) -> ReturnDistribution:
    outputs = policy.outputs(fields)
    if policy.support is None:
        points, probs = torch.broadcast_tensors(*policy.head.distribution(outputs))
        own = _per_branch(policy, policy.to_raw(points), single)
        return ReturnDistribution(own, _per_branch(policy, renormalised(probs), single))
    atoms, probs = policy.categorical(outputs)
    rows = check_finite(policy.branches_to_raw(atoms.expand(probs.shape[1], -1)))
    shared = list(rows) if policy.layout.actions.shape else rows[0]
    return ReturnDistribution(shared, _per_branch(policy, renormalised(probs), single))


def _per_branch(policy: Policy, values: NDArray[np.float64], single: bool) -> PerBranch:
    actions = policy.layout.actions
    rows = 0 if single else slice(None)
    branches = [
        check_finite(values[rows, branch, :size]) for branch, size in enumerate(actions.sizes)
    ]
    return branches if actions.shape else branches[0]


def renormalised(probs: Tensor) -> NDArray[np.float64]:
    """Return the probabilities in float64, summing to 1 at that precision."""
    exact = probs.detach().cpu().double().numpy()
    normalised: NDArray[np.float64] = exact / exact.sum(-1, keepdims=True)
    return normalised
