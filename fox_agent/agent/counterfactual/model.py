"""The model of an agent that learns from every action's reward.

    Q(x, held, a) = reward(x, a) + continuation(x, a) - cost(held, a)

`x` is the exogenous state, and `held` is the levels (such as a position) that the last action set.
The reward has a distribution, whose atoms the other two terms shift. The continuation value is the
discounted value of the action's levels over that of levels of 0, and is bounded by the cost of
moving between the two. The cost is known, not learned.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fox_agent.agent.model.network import checked_size
from fox_agent.agent.settings import C51Settings

_CLIP = 4.0  # standard deviations, which bounds each row's leverage
_EXTRA_MEAN_TERMS, _NOISE_TERMS = 64, 32  # the mean also has one term for each input
_MAX_LOG_NOISE = 4.0  # bounds the log of the noise's scale over its typical scale


class BasisFunctions(NamedTuple):
    """Functions of one input each: `slope * x + (inside if low < x <= high else outside)`.

    That covers a constant, the input itself, a step, a sign and the indicator of a discrete value.
    Each field is (functions,), and `column` selects the input.
    """

    column: Tensor
    slope: Tensor
    low: Tensor
    high: Tensor
    inside: Tensor
    outside: Tensor

    def evaluate(self, inputs: Tensor) -> Tensor:
        """Map (inputs, rows) to (functions, rows). With rows last, selecting an input is a copy."""
        x = inputs.index_select(0, self.column)
        slope, low, high, inside, outside = (each.unsqueeze(1) for each in self[1:])
        return torch.where((x > low) & (x <= high), inside, outside).addcmul(slope, x)

    def select(self, which: Tensor) -> "BasisFunctions":
        return BasisFunctions(*(each[which] for each in self))


class SparseRegression(nn.Module):
    """A linear model on `count` terms, each the product of two basis functions.

    The members share the terms, and each has its own coefficients, which start at 0.
    """

    coefficients: Tensor

    def __init__(self, count: int, members: int, outputs: int) -> None:
        super().__init__()
        for name in BasisFunctions._fields:
            dtype = torch.int64 if name == "column" else torch.float32
            self.register_buffer(name, torch.zeros(2 * count, dtype=dtype))
        self.register_buffer("coefficients", torch.zeros(members, count, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (rows, inputs) to (members, rows, outputs)."""
        left, right = self._basis().evaluate(inputs.T.contiguous()).chunk(2)
        return torch.einsum("tr,mto->mro", left * right, self.coefficients)

    def set(self, left: BasisFunctions, right: BasisFunctions, coefficients: Tensor) -> None:
        """Set the terms and their (members, terms, outputs) coefficients. Any others become 0."""
        _, count, outputs = coefficients.shape
        for own, first, second in zip(self._basis(), left, right, strict=True):
            own.view(2, -1)[:, :count] = torch.stack([first, second])
        self.coefficients.zero_()[:, :count, :outputs] = coefficients

    def _basis(self) -> BasisFunctions:
        return BasisFunctions(*map(self.get_buffer, BasisFunctions._fields))


class EnsembleMLP(nn.Module):
    """A batch of MLPs, each with a linear skip connection. Their outputs start at 0."""

    def __init__(self, members: int, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__()
        widths = [inputs, *hidden]
        self.weights = nn.ParameterList(
            torch.randn(members, before, after) / math.sqrt(before)
            for before, after in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, width) for width in hidden)
        self.last = nn.Parameter(torch.zeros(members, widths[-1], outputs))
        self.linear = nn.Parameter(torch.zeros(members, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (rows, inputs) to (members, rows, outputs)."""
        values = inputs = inputs.expand(len(self.bias), -1, -1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            values = F.relu(torch.baddbmm(bias, values, weight), inplace=True)
        return self.bias.baddbmm(inputs, self.linear).baddbmm(values, self.last)

    def penalty(self) -> Tensor:
        """Return the L1 norm of the output weights, summed over members."""
        return self.last.abs().sum() + self.linear.abs().sum()


class RegressionOutputs(NamedTuple):
    """The outputs of the mean and noise regressions on some rows, with their inputs.

    Attributes:
        inputs: (rows, entries), standardised.
        noise: (rows, 1) the scale of the reward's noise, relative to its typical scale.
        signal: (members, rows, components) the expected reward's scores on `Forecaster.loadings`.
    """

    inputs: Tensor
    noise: Tensor
    signal: Tensor


class Forecaster(nn.Module):
    """Returns (batch, 1, actions, atoms + 2): the logits, the Q-value and the atoms' scale.

    The names of the buffers and submodules are state-dict keys.

    Attributes:
        center, gain: (entries,) the inputs' mean and reciprocal standard deviation.
        levels, costs: Those of the `CounterfactualTable`, with the costs in normalised units.
        base: (actions,) the constant part of the expected reward.
        loadings: (components, actions) the principal components of the rewards, scaled by their
            typical noise. A long and a short position share one.
        spreads: (actions,) each reward's standard deviation, relative to the largest.
        logits: (actions, atoms) the unconditional distribution of the rewards' noise.
        regression, log_noise: The regressions of the rewards' mean and of their log scale.
        residual: The networks that learn the residuals of `regression`.
        shape: The network that adds each row's offsets to `logits`.
        placement: The network that learns the continuation value.
        trust_regression, trust_residual, trust_shape: The shrinkage factors of `regression`,
            `residual` and `shape`, set by cross-validation.
    """

    center: Tensor
    gain: Tensor
    levels: Tensor
    costs: Tensor
    base: Tensor
    loadings: Tensor
    spreads: Tensor
    logits: Tensor
    trust_regression: Tensor
    trust_residual: Tensor
    trust_shape: Tensor

    def __init__(self, entries: int, levels: int, actions: int, settings: C51Settings) -> None:
        super().__init__()
        self.entries, self.gamma = entries, settings.gamma
        members, hidden, atoms = settings.members, settings.hidden_sizes, settings.num_atoms
        self.size = checked_size(settings, entries, (1, actions, atoms), copies=members + 2)
        shapes = {
            "center": (entries,),
            "gain": (entries,),
            "levels": (actions, levels),
            "costs": (levels,),
            "base": (actions,),
            "loadings": (actions, actions),
            "spreads": (actions,),
            "logits": (actions, atoms),
            **{f"trust_{part}": () for part in ("regression", "residual", "shape")},
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.regression = SparseRegression(entries + _EXTRA_MEAN_TERMS, members, actions)
        self.log_noise = SparseRegression(_NOISE_TERMS, members, 1)
        self.residual = EnsembleMLP(members, entries, hidden, actions)
        self.shape = EnsembleMLP(1, entries, hidden, actions * atoms)
        self.placement = EnsembleMLP(1, entries + actions, hidden, actions)

    def forward(self, parts: list[Tensor]) -> Tensor:
        return self.outputs(*self.values(parts))

    def values(self, parts: list[Tensor]) -> tuple[RegressionOutputs, Tensor]:
        """Return the regression outputs, and the (rows, actions) Q-values."""
        regressed = self.regress(parts[0][:, : self.entries])
        held_levels = parts[0][:, self.entries : self.entries + len(self.costs)]
        reward = self.reward(regressed)
        return regressed, reward + self.continuation(regressed, reward) - self.cost(held_levels)

    def forecast(self, parts: list[Tensor]) -> Tensor:
        """Like `forward`, for the one-step reward before its cost."""
        regressed = self.regress(parts[0][:, : self.entries])
        return self.outputs(regressed, self.reward(regressed))

    def outputs(self, regressed: RegressionOutputs, values: Tensor) -> Tensor:
        logits = self.logits + self.trust_shape * self.logit_offsets(regressed)
        spreads = regressed.noise * self.spreads
        return torch.cat([logits, values.unsqueeze(-1), spreads.unsqueeze(-1)], -1).unsqueeze(1)

    def standardised(self, observations: Tensor) -> Tensor:
        return ((observations - self.center) * self.gain).clamp(-_CLIP, _CLIP)

    def noise(self, inputs: Tensor) -> Tensor:
        return self.log_noise(inputs).mean(0).clamp(-_MAX_LOG_NOISE, _MAX_LOG_NOISE).exp()

    def regress(self, observations: Tensor) -> RegressionOutputs:
        """Run both regressions.

        Some signals grow with the noise and others do not, so the mean scales with its square root.
        """
        inputs = self.standardised(observations)
        noise = self.noise(inputs)
        return RegressionOutputs(inputs, noise, self.regression(inputs) * noise.sqrt())

    def reward(self, regressed: RegressionOutputs) -> Tensor:
        """Return each action's expected reward, averaged over the members: (rows, actions)."""
        return self.base + self.signals(regressed).mean(0) @ self.loadings

    def signals(self, regressed: RegressionOutputs) -> Tensor:
        """Return each member's shrunk regression plus its shrunk residual network."""
        residual = self.residual(regressed.inputs) * regressed.noise
        return self.trust_regression * regressed.signal + self.trust_residual * residual

    def logit_offsets(self, regressed: RegressionOutputs) -> Tensor:
        """Return each row's offsets to `logits`, before shrinkage: (rows, actions, atoms)."""
        return self.shape(regressed.inputs)[0].unflatten(1, self.logits.shape)

    def cost(self, held_levels: Tensor) -> Tensor:
        """Return the cost of each action, from levels shaped (..., levels)."""
        return ((self.levels - held_levels.unsqueeze(-2)).abs() * self.costs).sum(-1)

    @property
    def continuation_bound(self) -> Tensor:
        """(actions,) the bound on the magnitude of the continuation value."""
        return self.gamma * (self.levels.abs() * self.costs).sum(-1)

    def continuation(self, regressed: RegressionOutputs, reward: Tensor) -> Tensor:
        return self.continuation_bound * self.continuation_ratio(regressed, reward).clamp(-1, 1)

    def continuation_ratio(self, regressed: RegressionOutputs, reward: Tensor) -> Tensor:
        """Return the continuation value divided by its bound, before clamping to [-1, 1].

        It is a steep function of the reward, which is therefore an input, compressed by asinh.
        """
        bound = self.continuation_bound.max().clamp(min=1e-12)
        advantage = (reward - reward.mean(1, keepdim=True)) / bound
        inputs = torch.cat([regressed.inputs / 2, 2 * torch.asinh(4 * advantage)], 1)
        return self.placement(inputs)[0]

    @torch.no_grad()
    def rescale(self, gain: float, offset: float) -> None:
        """Apply a PopArt update, which maps each reward x to `gain * x + offset`."""
        self.base.mul_(gain).add_(offset)
        self.loadings.mul_(gain)
        self.costs.mul_(gain)
