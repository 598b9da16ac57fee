"""The closed-form part of training, on the whole table: the outcomes' PCA, and two regressions."""

import torch
from torch import Tensor

from fox_agent.agent.counterfactual.cross_validation import (
    out_of_fold,
    regression_shrinkage,
)
from fox_agent.agent.counterfactual.model import PRIOR_NOISE_POWER, Forecaster, RegressionOutputs
from fox_agent.agent.counterfactual.regression import SharedNoise, build_candidates, fit_terms

_EXPLAINED_VARIANCE = 0.99  # by the principal components that are forecast
# Winsorising keeps this central fraction. One outlier then has little effect, while a recurring
# tail stays intact, as it must for the mean to be unbiased.
_WINSOR_COVERAGE = 0.999
_SAMPLE_ROWS = 100_000
_SIGNIFICANT_MEAN = 8.0  # standard errors, beyond which a mean is not shrunk
_CHUNK = 4_096
_POWERS, _POWER_TOLERANCE = torch.linspace(0, 1, 5), 0.1  # a smaller change is not worth a refit


@torch.no_grad()
def initial_fit(
    network: Forecaster,
    observations: Tensor,
    rewards: Tensor,
    zero: float,
    folds: Tensor,
    times: Tensor,
) -> tuple[RegressionOutputs, Tensor]:
    """Fit the input statistics, the mean and noise regressions, and the mean's shrinkage factor.

    Args:
        network: The model to fit, on the CPU.
        observations: (rows, entries).
        rewards: (rows, outcomes), in normalised units.
        zero: A raw reward of 0 in those units, towards which forecasts shrink.
        folds: (rows,) the member that holds each row out.
        times: (rows,) each row's time, counted from 0.

    Returns:
        The regressions' outputs on the table, and the winsorised scores of the rewards on the
        network's `loadings`, (rows, components).
    """
    sample = torch.randperm(len(folds), generator=torch.Generator().manual_seed(0))[:_SAMPLE_ROWS]
    clipped = winsorize(observations[sample])
    network.center.copy_(clipped.mean(0))
    network.gain.copy_(_reciprocal(clipped.std(0)))
    inputs = network.standardised(observations)
    candidates = build_candidates(inputs[sample])
    y = _fit_components(network, rewards, zero, sample)
    count = y.shape[1]

    # Feasible weighted least squares: an unweighted regression gives the residuals, two steps of
    # Fisher scoring fit their log scale, and the regression is refitted with those weights.
    x, ones = inputs[sample], torch.ones(len(sample))
    fit_terms(network.regression, candidates, x, winsorize(y[sample]), ones, folds[sample])
    first_pass = torch.cat([network.regression(part).mean(0) for part in inputs.split(_CHUNK)])
    errors = y - first_pass[:, :count]
    sizes = errors[sample].norm(dim=1, keepdim=True)
    sizes = sizes * _reciprocal(winsorize(sizes).mean())
    noise = torch.ones_like(sizes)
    for _ in range(2):
        scores = noise.log() + winsorize(sizes / noise - 1)
        fit_terms(network.log_noise, candidates, x, scores, ones, folds[sample])
        noise = torch.cat([network.noise(part) for part in x.split(_CHUNK)])
    noise = torch.cat([network.noise(part) for part in inputs.split(_CHUNK)])

    errors = winsorize(errors / noise)
    deviations = errors.std(0).clamp(min=1e-3)
    y = (first_pass[:, :count] + errors * noise) / deviations
    network.loadings[:count] *= deviations.unsqueeze(1)
    shared, power = SharedNoise.estimate(times, errors / deviations), PRIOR_NOISE_POWER
    for _ in range(2):
        row_scales = noise[:, 0] ** (power - 1)
        fit_terms(network.regression, candidates, inputs, y / noise, row_scales, folds, shared)
        parts = [network.regression(part)[..., :count] for part in inputs.split(_CHUNK)]
        signal = torch.cat(parts, 1)
        network.noise_power.fill_(used := power)
        power = _noise_power(out_of_fold(signal, folds), y, noise, shared)
        if abs(power - used) < _POWER_TOLERANCE:
            break
    fitted = RegressionOutputs(inputs, noise, signal * noise**network.noise_power)
    held_out = (shared.whiten(each / noise) for each in (out_of_fold(fitted.signal, folds), y))
    network.trust_regression.copy_(regression_shrinkage(*held_out))
    return fitted, y


def _noise_power(forecasts: Tensor, y: Tensor, noise: Tensor, shared: SharedNoise) -> float:
    """Return the posterior mean of the power of the noise that scales the held-out `forecasts`."""
    outcomes, evidence = shared.whiten(y / noise), []
    for power in _POWERS:
        x = shared.whiten(forecasts * noise ** (power - 1))
        evidence.append((x * outcomes).sum().clamp(min=0) ** 2 / (2 * x.square().sum() + 1e-12))
    return float(torch.stack(evidence).softmax(0) @ _POWERS)


def _fit_components(network: Forecaster, rewards: Tensor, zero: float, sample: Tensor) -> Tensor:
    """Set `base`, `loadings` and `spreads` by PCA, and return the rewards' component scores."""
    clipped = winsorize(rewards[sample]).double()
    mean, spreads = clipped.mean(0) - zero, clipped.std(0)
    _, sizes, directions = torch.linalg.svd(clipped - clipped.mean(0), full_matrices=False)
    variances = sizes.square()
    count = max(
        int((variances.cumsum(0) - variances < _EXPLAINED_VARIANCE * variances.sum()).sum()), 1
    )
    directions, sizes = directions[:count], sizes[:count] / len(clipped) ** 0.5
    sizes = sizes.where(sizes > 0, 1.0)
    mean_scores = directions @ mean
    is_insignificant = mean_scores.abs() * len(clipped) ** 0.5 < _SIGNIFICANT_MEAN * sizes
    network.base.copy_(zero + mean - (mean_scores * is_insignificant) @ directions)
    network.loadings.zero_()[:count] = sizes.unsqueeze(1) * directions
    network.spreads.copy_(spreads * _reciprocal(spreads.max()))
    return (rewards - network.base) @ (directions.T / sizes).float()


def winsorize(values: Tensor) -> Tensor:
    """Clamp each column to its central `_WINSOR_COVERAGE`, and at least past its two extremes."""
    cut = int(len(values) * (1 - _WINSOR_COVERAGE) / 2) + 1
    low = values.kthvalue(min(cut + 1, len(values)), 0).values
    return values.clamp(low, values.kthvalue(max(len(values) - cut, 1), 0).values.maximum(low))


def _reciprocal(values: Tensor) -> Tensor:
    return torch.where(values > 0, 1 / values, 0.0)
