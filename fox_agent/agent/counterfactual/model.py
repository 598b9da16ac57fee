"""The model of an agent that learns from every action's reward.

    Q(x, held, a) = reward(x, a) + continuation(x, a) - cost(held, a)

`x` is the exogenous state, and `held` is the levels (such as a position) that the last action set.
The reward has a distribution, whose atoms the other two terms shift. The continuation value is the
discounted value of the action's levels over that of levels of 0, and is bounded by the cost of
moving between the two. The cost is known, not learned.

The *outcomes* that are forecast are either the actions' rewards, or an asset's one return, from
which each position's reward follows by `Growth`.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fox_agent.agent.counterfactual.growth import Growth
from fox_agent.agent.model.network import checked_size
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.variant import Variant

_CLIP = 4.0  # standard deviations, which bounds each row's leverage
_EXTRA_MEAN_TERMS, _NOISE_TERMS = 64, 32  # the mean also has one term for each input
PRIOR_NOISE_POWER = 0.5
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
        return torch.einsum("tr,mto->mro", self.terms(inputs), self.coefficients)

    def terms(self, inputs: Tensor) -> Tensor:
        """Map (rows, inputs) to (terms, rows)."""
        left, right = self._basis().evaluate(inputs.T.contiguous()).chunk(2)
        return left * right

    def columns(self) -> list[tuple[int, ...]]:
        """Return the inputs on which each term depends: none, one or two."""
        basis = self._basis()
        varies = (basis.slope != 0) | (basis.inside != basis.outside)
        pairs = basis.column.where(varies, -1).view(2, -1).T.tolist()
        return [tuple(sorted({*pair} - {-1})) for pair in pairs]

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
        noise: (rows, 1) the scale of the outcomes' noise, relative to its typical scale.
        signal: (members, rows, components) their mean's scores on `Forecaster.loadings`.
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
        base: (outcomes,) the constant part of their mean.
        loadings: (components, outcomes) their principal components, scaled by the typical noise.
        spreads: (outcomes,) each one's standard deviation, relative to the largest.
        logits: (outcomes, atoms) the unconditional distribution of their noise.
        regression, log_noise: The regressions of the outcomes' mean and of their log scale.
        noise_power: The mean's effects grow as this power of the noise: 0 if they are constant
            returns, and 1 if they are constant Sharpe ratios.
        growth: Set if the one outcome is an asset's return.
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
    noise_power: Tensor
    trust_regression: Tensor
    trust_residual: Tensor
    trust_shape: Tensor

    def __init__(self, entries: int, actions: int, variant: Variant, settings: C51Settings) -> None:
        super().__init__()
        levels, aversion = variant.levels or 0, variant.risk_aversion
        outcomes = actions if aversion is None else 1
        self.entries, self.gamma = entries, settings.gamma
        members, hidden, atoms = settings.members, settings.hidden_sizes, settings.num_atoms
        self.size = checked_size(settings, entries, (1, actions, atoms), copies=members + 2)
        shapes = {
            "center": (entries,),
            "gain": (entries,),
            "levels": (actions, levels),
            "costs": (levels,),
            "base": (outcomes,),
            "loadings": (outcomes, outcomes),
            "spreads": (outcomes,),
            "logits": (outcomes, atoms),
            **{f"trust_{part}": () for part in ("regression", "residual", "shape")},
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("noise_power", torch.tensor(PRIOR_NOISE_POWER))
        self.growth = None if aversion is None else Growth(actions, atoms, aversion)
        self.regression = SparseRegression(entries + _EXTRA_MEAN_TERMS, members, outcomes)
        self.log_noise = SparseRegression(_NOISE_TERMS, members, 1)
        self.residual = EnsembleMLP(members, entries, hidden, outcomes)
        self.shape = EnsembleMLP(1, entries, hidden, outcomes * atoms)
        self.placement = EnsembleMLP(1, entries + actions, hidden, actions)

    def forward(self, parts: list[Tensor]) -> Tensor:
        regressed, values = self.values(parts)
        return self.outputs(regressed, values, self.action_scales)

    def values(self, parts: list[Tensor]) -> tuple[RegressionOutputs, Tensor]:
        """Return the regression outputs, and the (rows, actions) Q-values."""
        regressed = self.regress(parts[0][:, : self.entries])
        held_levels = parts[0][:, self.entries : self.entries + len(self.costs)]
        reward = self.reward(regressed)
        values = self.at_actions(reward + self.continuation(regressed, reward))
        return regressed, values - self.cost(held_levels, self.action_levels)

    def forecast(self, parts: list[Tensor], actions: list[int] | slice) -> Tensor:
        """Like `forward`, for the one-step reward of some actions, before its cost."""
        regressed = self.regress(parts[0][:, : self.entries])
        rewards = self.at_actions(self.reward(regressed, log=True))
        if self.growth is None:
            return self.outputs(regressed, rewards)[:, :, actions]
        return self.outputs(regressed, rewards[:, actions], self.action_scales[actions])

    def at_actions(self, values: Tensor) -> Tensor:
        """Extend values from the rows of `levels` to those of `action_levels`."""
        return values

    @property
    def action_levels(self) -> Tensor:
        return self.levels

    @property
    def scales(self) -> Tensor:
        """The noise of each row of `levels`, in units of its outcome's. A short's is negative."""
        return self.spreads if self.growth is None else self.levels[:, 0]

    @property
    def action_scales(self) -> Tensor:
        return self.spreads if self.growth is None else self.action_levels[:, 0]

    def outputs(
        self, regressed: RegressionOutputs, values: Tensor, scales: Tensor | None = None
    ) -> Tensor:
        logits = self.shrunk_logits(regressed).expand(-1, values.shape[1], -1)
        scales = regressed.noise * (self.scales if scales is None else scales)
        return torch.cat([logits, values.unsqueeze(-1), scales.unsqueeze(-1)], -1).unsqueeze(1)

    def standardised(self, observations: Tensor) -> Tensor:
        return ((observations - self.center) * self.gain).clamp(-_CLIP, _CLIP)

    def noise(self, inputs: Tensor) -> Tensor:
        return self.log_noise(inputs).mean(0).clamp(-_MAX_LOG_NOISE, _MAX_LOG_NOISE).exp()

    def regress(self, observations: Tensor) -> RegressionOutputs:
        inputs = self.standardised(observations)
        noise = self.noise(inputs)
        return RegressionOutputs(inputs, noise, self.regression(inputs) * noise**self.noise_power)

    def mean(self, signal: Tensor) -> Tensor:
        """Map (rows, components) scores to the (rows, outcomes) mean."""
        return self.base + signal @ self.loadings

    def reward(
        self, regressed: RegressionOutputs, signal: Tensor | None = None, log: bool = False
    ) -> Tensor:
        """Return the expected reward, or the `Growth`, of each row of `levels`.

        `signal` is one of `signals` for each row. By default it is their mean.
        """
        mean = self.mean(self.signals(regressed).mean(0) if signal is None else signal)
        if self.growth is None:
            return mean
        probs = self.shrunk_logits(regressed)[:, 0].softmax(-1)
        return self.growth(self.levels[:, 0], mean, regressed.noise, probs, log)

    def signals(self, regressed: RegressionOutputs) -> Tensor:
        """Return each member's shrunk regression plus its shrunk residual network."""
        residual = self.residual(regressed.inputs) * regressed.noise
        return self.trust_regression * regressed.signal + self.trust_residual * residual

    def logit_offsets(self, regressed: RegressionOutputs) -> Tensor:
        """Return each row's offsets to `logits`, before shrinkage: (rows, outcomes, atoms)."""
        return self.shape(regressed.inputs)[0].unflatten(1, self.logits.shape)

    def shrunk_logits(self, regressed: RegressionOutputs) -> Tensor:
        return self.logits + self.trust_shape * self.logit_offsets(regressed)

    def cost(self, held_levels: Tensor, levels: Tensor) -> Tensor:
        """Return the cost of moving to each row of `levels`, from levels shaped (..., levels)."""
        return ((levels - held_levels.unsqueeze(-2)).abs() * self.costs).sum(-1)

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
        if self.growth is not None:
            self.growth.rescale(gain, offset)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Migrate files before version 3, whose `noise_power` was not fitted."""
        state, prefix, *_ = args
        if prefix + "base" in state:
            state.setdefault(prefix + "noise_power", torch.tensor(PRIOR_NOISE_POWER))
        super()._load_from_state_dict(*args, **kwargs)


class InterpolatedForecaster(Forecaster):
    """A `Forecaster` whose `levels` are a few knots in a long list of positions.

    Attributes:
        positions: (actions, 1) the whole list.
        interpolation: (knots, actions) from `interpolation_weights`.
    """

    positions: Tensor
    interpolation: Tensor

    def __init__(self, entries: int, actions: int, variant: Variant, settings: C51Settings) -> None:
        super().__init__(entries, variant.knots, variant, settings)
        self.register_buffer("positions", torch.zeros(actions, 1))
        self.register_buffer("interpolation", torch.zeros(variant.knots, actions))

    def at_actions(self, values: Tensor) -> Tensor:
        return values @ self.interpolation

    @property
    def action_levels(self) -> Tensor:
        return self.positions
