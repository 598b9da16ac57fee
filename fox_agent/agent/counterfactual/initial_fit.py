"""What is solved for at once, on the whole table, before any gradient step."""

import torch
from torch import Tensor

from fox_agent.agent.counterfactual.cross_validation import (
    out_of_fold,
    regression_trust,
)
from fox_agent.agent.counterfactual.model import Forecaster, World
from fox_agent.agent.counterfactual.regression import SharedNoise, candidates_for, fit_terms

_EXPLAINED = 0.99  # of the rewards' variance, by the components that are forecast
# Values past this quantile are cut to it. One freak step then counts for little, while a tail
# that keeps coming back stays whole, as it must for the mean to be right.
_KEPT = 0.999
_NOISE_ROWS = 100_000
_PLAIN_MEAN = 8.0  # standard errors, past which a mean needs no shrinking
_CHUNK = 4_096


@torch.no_grad()
def first_fit(
    network: Forecaster,
    observations: Tensor,
    rewards: Tensor,
    zero: float,
    folds: Tensor,
    moments: Tensor,
) -> tuple[World, Tensor]:
    """Fit the inputs' units and both regressions, and say how far the first is to be trusted.

    Args:
        network: What is fitted, on the CPU.
        observations: (rows, entries).
        rewards: (rows, actions), in the network's units.
        zero: A reward of nothing in those units, which is what forecasts shrink to.
        folds: (rows,) the member that holds each row out.
        moments: (rows,) each row's time, numbered from 0.

    Returns:
        The table as the regressions see it, and its rewards along the network's `loadings`, less
        their freak values.
    """
    sample = torch.randperm(len(folds), generator=torch.Generator().manual_seed(0))[:_NOISE_ROWS]
    usual = trimmed(observations[sample])
    network.center.copy_(usual.mean(0))
    network.gain.copy_(_reciprocal(usual.std(0)))
    inputs = network.standardised(observations)
    candidates = candidates_for(inputs[sample])
    y = _components(network, rewards, zero, sample)
    count = y.shape[1]

    # A first, unweighted regression says what is noise. Then the noise's size is fitted, by two
    # steps of Fisher scoring, and the regression again with the noisier rows counting less.
    x, ones = inputs[sample], torch.ones(len(sample))
    fit_terms(network.regression, candidates, x, trimmed(y[sample]), ones, folds[sample])
    rough = torch.cat([network.regression(part).mean(0) for part in inputs.split(_CHUNK)])
    errors = y - rough[:, :count]
    sizes = errors[sample].norm(dim=1, keepdim=True)
    sizes = sizes * _reciprocal(trimmed(sizes).mean())
    noise = torch.ones_like(sizes)
    for _ in range(2):
        scores = noise.log() + trimmed(sizes / noise - 1)
        fit_terms(network.log_noise, candidates, x, scores, ones, folds[sample])
        noise = torch.cat([network.noise(part) for part in x.split(_CHUNK)])
    noise = torch.cat([network.noise(part) for part in inputs.split(_CHUNK)])

    errors = trimmed(errors / noise)
    deviations = errors.std(0).clamp(min=1e-3)
    y = (rough[:, :count] + errors * noise) / deviations
    network.loadings[:count] *= deviations.unsqueeze(1)
    shared, gains = SharedNoise.of(moments, errors / deviations), noise[:, 0].rsqrt()
    fit_terms(network.regression, candidates, inputs, y / noise, gains, folds, shared)
    signal = torch.cat([network.regression(part)[..., :count] for part in inputs.split(_CHUNK)], 1)
    world = World(inputs, noise, signal * noise.sqrt())
    held_out = (shared.removed(each / noise) for each in (out_of_fold(world.signal, folds), y))
    network.trust_regression.copy_(regression_trust(*held_out))
    return world, y


def _components(network: Forecaster, rewards: Tensor, zero: float, sample: Tensor) -> Tensor:
    """Set `base`, `loadings` and `spreads`, and give the rewards along the loadings."""
    usual = trimmed(rewards[sample]).double()
    mean, spreads = usual.mean(0) - zero, usual.std(0)
    _, sizes, directions = torch.linalg.svd(usual - usual.mean(0), full_matrices=False)
    variances = sizes.square()
    count = max(int((variances.cumsum(0) - variances < _EXPLAINED * variances.sum()).sum()), 1)
    directions, sizes = directions[:count], sizes[:count] / len(usual) ** 0.5
    sizes = sizes.where(sizes > 0, 1.0)
    along = directions @ mean
    in_doubt = along.abs() * len(usual) ** 0.5 < _PLAIN_MEAN * sizes
    network.base.copy_(zero + mean - (along * in_doubt) @ directions)
    network.loadings.zero_()[:count] = sizes.unsqueeze(1) * directions
    network.spreads.copy_(spreads * _reciprocal(spreads.max()))
    return (rewards - network.base) @ (directions.T / sizes).float()


def trimmed(values: Tensor) -> Tensor:
    """Each column with its most extreme values cut to the next."""
    cut = int(len(values) * (1 - _KEPT) / 2) + 1
    low = values.kthvalue(min(cut + 1, len(values)), 0).values
    return values.clamp(low, values.kthvalue(max(len(values) - cut, 1), 0).values.maximum(low))


def _reciprocal(values: Tensor) -> Tensor:
    return torch.where(values > 0, 1 / values, 0.0)
