"""The network of an agent that learns from every action's reward.

    value(x, held, a) = reward(x, a) + ahead(x, a) - cost(held, a)

`x` is the world, and `held` the levels that the last action set. The reward has a distribution,
and the other two shift its atoms. `ahead` is how much better placed the action leaves the agent
than levels of 0 would, and no more than the cost of moving there. The cost is known, not learned.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fox_agent.agent.model.members import Members
from fox_agent.agent.model.sizes import checked_size
from fox_agent.agent.model.terms import Terms
from fox_agent.agent.settings import C51Settings

_CLIP = 4.0  # deviations, so that no row has the leverage of many
_MEAN_TERMS, _NOISE_TERMS = 64, 32  # beyond one for each input
_WIDEST_NOISE = 4.0  # the log of the factor by which the noise may be off its usual size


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
