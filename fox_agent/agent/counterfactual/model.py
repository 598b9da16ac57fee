"""The network of an agent that learns from every action's reward.

    value(x, held, a) = reward(x, a) + ahead(x, a) - cost(held, a)

`x` is the world, and `held` the levels that the last action set. The reward has a distribution,
and the other two shift its atoms. `ahead` is how much better placed the action leaves the agent
than levels of 0 would, and no more than the cost of moving there. The cost is known, not learned.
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

_CLIP = 4.0  # deviations, so that no row has the leverage of many
_MEAN_TERMS, _NOISE_TERMS = 64, 32  # beyond one for each input
_WIDEST_NOISE = 4.0  # the log of the factor by which the noise may be off its usual size


class Factors(NamedTuple):
    """Functions of one input each: `slope * x`, plus `inside` if `low < x <= high` or `outside`.

    That covers a constant, the input itself, a step, a sign and one level of a discrete input.
    Each field is shaped (factors,).
    """

    column: Tensor
    slope: Tensor
    low: Tensor
    high: Tensor
    inside: Tensor
    outside: Tensor

    def of(self, inputs: Tensor) -> Tensor:
        """(inputs, rows) to (factors, rows). Rows go last, where picking a column is a copy."""
        x = inputs.index_select(0, self.column)
        slope, low, high, inside, outside = (each.unsqueeze(1) for each in self[1:])
        return torch.where((x > low) & (x <= high), inside, outside).addcmul(slope, x)

    def at(self, which: Tensor) -> "Factors":
        return Factors(*(each[which] for each in self))


class Terms(nn.Module):
    """`count` products of two factors, with each member's coefficients on them. All start at 0."""

    coefficients: Tensor

    def __init__(self, count: int, members: int, outputs: int) -> None:
        super().__init__()
        for name in Factors._fields:
            dtype = torch.int64 if name == "column" else torch.float32
            self.register_buffer(name, torch.zeros(2 * count, dtype=dtype))
        self.register_buffer("coefficients", torch.zeros(members, count, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """(rows, inputs) to (members, rows, outputs)."""
        left, right = self._factors().of(inputs.T.contiguous()).chunk(2)
        return torch.einsum("tr,mto->mro", left * right, self.coefficients)

    def set(self, left: Factors, right: Factors, coefficients: Tensor) -> None:
        """Take coefficients shaped (members, terms, outputs). Further terms and outputs are 0."""
        _, count, outputs = coefficients.shape
        for own, first, second in zip(self._factors(), left, right, strict=True):
            own.view(2, -1)[:, :count] = torch.stack([first, second])
        self.coefficients.zero_()[:, :count, :outputs] = coefficients

    def _factors(self) -> Factors:
        return Factors(*map(self.get_buffer, Factors._fields))


class Members(nn.Module):
    """Each member is a multilayer perceptron beside a linear path, and starts by giving 0."""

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
        """(rows, inputs) to (members, rows, outputs)."""
        values = inputs = inputs.expand(len(self.bias), -1, -1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            values = F.relu(torch.baddbmm(bias, values, weight), inplace=True)
        return self.bias.baddbmm(inputs, self.linear).baddbmm(values, self.last)

    def penalty(self) -> Tensor:
        """The L1 norm of the weights that lead to the outputs, summed over members."""
        return self.last.abs().sum() + self.linear.abs().sum()


class World(NamedTuple):
    """What the regressions make of some rows.

    Attributes:
        inputs: (rows, entries), standardised.
        noise: (rows, 1) the size of the reward's noise, over its usual size.
        signal: (members, rows, components) the expected reward, along `Forecaster.loadings`.
    """

    inputs: Tensor
    noise: Tensor
    signal: Tensor


class Forecaster(nn.Module):
    """Gives (batch, 1, actions, atoms + 2): logits, then the value and the spread of the atoms.

    Attributes:
        base: (actions,) the part of the expected reward that is the same at every step.
        loadings: (components, actions) the ways in which the actions' rewards move together, as
            large as their usual noise. A long and a short position share one.
        spreads: (actions,) how far each action's reward varies, over the widest.
        logits: (actions, atoms) of the rewards' noise over the whole table.
        trust_regression: How much of its forecasts the rows that members held out bear out.
        trust_residual: The same for the networks that learn what the regression misses.
        trust_shape: The same for the network that fits the logits to each row.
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
        self.regression = Terms(entries + _MEAN_TERMS, members, actions)
        self.log_noise = Terms(_NOISE_TERMS, members, 1)
        self.residual = Members(members, entries, hidden, actions)
        self.shape = Members(1, entries, hidden, actions * atoms)
        self.placement = Members(1, entries + actions, hidden, actions)

    def forward(self, parts: list[Tensor]) -> Tensor:
        return self.outputs(*self.values(parts))

    def values(self, parts: list[Tensor]) -> tuple[World, Tensor]:
        world, held = self.world(parts[0][:, : self.entries]), parts[0][:, self.entries :]
        reward = self.reward(world)
        return world, reward + self.ahead(world, reward) - self.cost(held)

    def forecast(self, parts: list[Tensor]) -> Tensor:
        """As `forward`, for the step's reward alone, before its cost."""
        world = self.world(parts[0][:, : self.entries])
        return self.outputs(world, self.reward(world))

    def outputs(self, world: World, values: Tensor) -> Tensor:
        logits = self.logits + self.trust_shape * self.reshaping(world)
        spreads = world.noise * self.spreads
        return torch.cat([logits, values.unsqueeze(-1), spreads.unsqueeze(-1)], -1).unsqueeze(1)

    def standardised(self, observations: Tensor) -> Tensor:
        return ((observations - self.center) * self.gain).clamp(-_CLIP, _CLIP)

    def noise(self, inputs: Tensor) -> Tensor:
        return self.log_noise(inputs).mean(0).clamp(-_WIDEST_NOISE, _WIDEST_NOISE).exp()

    def world(self, observations: Tensor) -> World:
        """Some signals grow with the noise and others do not, so these grow with its root."""
        inputs = self.standardised(observations)
        noise = self.noise(inputs)
        return World(inputs, noise, self.regression(inputs) * noise.sqrt())

    def reward(self, world: World) -> Tensor:
        """Each action's expected reward, by the mean of the members: (rows, actions)."""
        return self.base + self.signals(world).mean(0) @ self.loadings

    def signals(self, world: World) -> Tensor:
        residual = self.residual(world.inputs) * world.noise
        return self.trust_regression * world.signal + self.trust_residual * residual

    def reshaping(self, world: World) -> Tensor:
        """What these rows add to `logits`."""
        return self.shape(world.inputs)[0].unflatten(1, self.logits.shape)

    def cost(self, held: Tensor) -> Tensor:
        """Of each action, from levels shaped (..., levels)."""
        return ((self.levels - held.unsqueeze(-2)).abs() * self.costs).sum(-1)

    @property
    def reach(self) -> Tensor:
        """The most by which `ahead` can differ from 0, for each action."""
        return self.gamma * (self.levels.abs() * self.costs).sum(-1)

    def ahead(self, world: World, reward: Tensor) -> Tensor:
        return self.reach * self.placing(world, reward).clamp(-1, 1)

    def placing(self, world: World, reward: Tensor) -> Tensor:
        """`ahead` over `reach`, before it is bounded. It is a steep function of the reward."""
        lead = (reward - reward.mean(1, keepdim=True)) / self.reach.max().clamp(min=1e-12)
        inputs = torch.cat([world.inputs / 2, 2 * torch.asinh(4 * lead)], 1)
        return self.placement(inputs)[0]

    @torch.no_grad()
    def rescale(self, gain: float, offset: float) -> None:
        """Follow a change of the rewards' units."""
        self.base.mul_(gain).add_(offset)
        self.loadings.mul_(gain)
        self.costs.mul_(gain)
