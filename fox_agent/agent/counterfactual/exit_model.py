"""The model for actions that can exit within a step, as a stop-loss or a take-profit does.

    Q(x, s, a) = reward(x, h) - cost(s, h) + continuation(x, s, a) + exit_gain(x, s, a)

Action `a` holds `h`, one of the table's columns, until it exits. The state `s` is the levels and
the path entries, such as a position and its trade's return. The continuation value includes what
an exit is known to cost: closing, and the forecast reward that it forgoes. The exit gain is the
rest, which is zero on a martingale, so it counts only as far as held-out rows confirm it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fox_agent.agent.counterfactual.cross_validation import out_of_fold
from fox_agent.agent.counterfactual.model import (
    EnsembleMLP,
    Forecaster,
    RegressionOutputs,
    SparseRegression,
)
from fox_agent.agent.model.network import checked_size
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.variant import Variant

GAIN_COMPONENTS, _GAIN_TERMS = 4, 32
KNOTS, _SPLINE = 17, 4.0  # the second is the height of a basis function
_GAIN_WIDTH, _SHAPE_WIDTH = 64, 32
# Times the standard deviation of a holding's reward: the scale of the noise in its exit gains, and
# what is added to its cost for the scale of its continuation values.
_GAIN_SCALE, _CONTINUATION_SCALE = 0.3, 0.03


class Context(NamedTuple):
    """What the exogenous state contributes at some rows.

    Attributes:
        reward: (rows, holdings), expected.
        summary: (members, rows, features) forecasts of the reward, its noise and the exit gains.
    """

    regressed: RegressionOutputs
    reward: Tensor
    summary: Tensor


class ExitForecaster(Forecaster):
    """A `Forecaster` of the holdings, with an output for every action. `forecast` is by holding.

    Attributes:
        holds: (actions,) the holding of each.
        deviations: (holdings,) each reward's standard deviation.
        idle: The reward of holding nothing, which is 0 in raw units.
        knots: (holdings, path entries, KNOTS) quantiles of those entries.
        gain_regression: Forecasts the principal components of the exit gains of new trades.
        exit_gain: The networks that learn each action's exit gain, shrunk by `trust_exit`.
        exit_shape: The network that adds each action's offsets to its holding's logits.
    """

    holds: Tensor
    deviations: Tensor
    idle: Tensor
    knots: Tensor
    trust_exit: Tensor

    def __init__(self, entries: int, actions: int, variant: Variant, settings: C51Settings) -> None:
        super().__init__(entries, variant.holdings, variant, settings)
        members, hidden, atoms = settings.members, settings.hidden_sizes, settings.num_atoms
        self.size = max(self.size, checked_size(settings, entries, (1, actions, atoms)))
        self.register_buffer("holds", torch.zeros(actions, dtype=torch.int64))
        self.register_buffer("deviations", torch.zeros(variant.holdings))
        self.register_buffer("idle", torch.zeros(()))
        self.register_buffer("knots", torch.zeros(variant.holdings, variant.path_entries, KNOTS))
        self.register_buffer("trust_exit", torch.zeros(()))
        width = 2 * (variant.holdings + variant.path_entries * KNOTS) + 1 + GAIN_COMPONENTS
        narrow = [min(each, _GAIN_WIDTH) for each in hidden]
        self.gain_regression = SparseRegression(_GAIN_TERMS, members, GAIN_COMPONENTS)
        self.placement = EnsembleMLP(1, entries + width, hidden, actions)
        self.exit_gain = EnsembleMLP(members, width, narrow, actions)
        self.exit_shape = EnsembleMLP(1, width, [_SHAPE_WIDTH], actions * atoms)

    def forward(self, parts: list[Tensor]) -> Tensor:
        context, states = self._split(parts)
        return self.order_outputs(context, states, self.order_values(context, states))

    def values(self, parts: list[Tensor]) -> tuple[RegressionOutputs, Tensor]:
        context, states = self._split(parts)
        return context.regressed, self.order_values(context, states)

    def context(self, regressed: RegressionOutputs, reward: Tensor) -> Context:
        advantage = (reward - self.idle) / self.continuation_scale.max().clamp(min=1e-12)
        shared = torch.cat([torch.asinh(4 * advantage), 2 * regressed.noise.log()], 1)
        gains = 4 * self.gain_regression(regressed.inputs)
        return Context(regressed, reward, torch.cat([shared.expand(len(gains), -1, -1), gains], 2))

    def nearest_holdings(self, states: Tensor) -> Tensor:
        return (self.levels - states[:, None, : self.levels.shape[1]]).abs().sum(-1).argmin(1)

    def features(self, context: Context, states: Tensor) -> Tensor:
        """Return (members, rows, features): the summary, the holding, and the path entries.

        An exit is a sharp function of those entries, so each is given as a linear spline basis. Its
        knots are quantiles, so holdings that differ only in size can share it. Signs do not.
        """
        nearest = self.nearest_holdings(states)
        held = nearest.unsqueeze(1) == torch.arange(len(self.levels), device=states.device)
        path, knots = states[:, self.levels.shape[1] :, None], self.knots[nearest]
        ramps = ((path - knots[..., :-1]) / knots.diff().clamp(min=1e-12)).clamp(0, 1)
        basis = (F.pad(ramps, (1, 0), value=1.0) - F.pad(ramps, (0, 1))).flatten(1)
        side = self.levels[nearest].sum(1, keepdim=True)
        own = torch.cat(
            [held.float(), _SPLINE * basis * (side > 0), _SPLINE * basis * (side < 0)], 1
        )
        return torch.cat([context.summary, own.expand(len(context.summary), -1, -1)], 2)

    @property
    def exit_costs(self) -> Tensor:
        """(actions,) the cost of closing each one's holding."""
        return (self.levels.abs() * self.costs).sum(-1)[self.holds]

    @property
    def held_deviations(self) -> Tensor:
        """(actions,) `deviations` of each one's holding, and 0 for a holding without levels."""
        has_levels = self.levels.abs().sum(-1) > 0
        return (self.deviations * has_levels)[self.holds]

    @property
    def continuation_scale(self) -> Tensor:
        """(actions,) the unit of `placement`'s outputs."""
        return self.exit_costs + _CONTINUATION_SCALE * self.held_deviations

    def gain_scale(self, noise: Tensor) -> Tensor:
        """Return (rows, actions) the unit of `exit_gain`'s outputs."""
        return _GAIN_SCALE * noise * self.held_deviations

    def scaled_continuation(self, context: Context, features: Tensor) -> Tensor:
        return self.placement(torch.cat([context.regressed.inputs / 4, features.mean(0)], 1))[0]

    def order_values(self, context: Context, states: Tensor, folds: Tensor | None = None) -> Tensor:
        """Return the (rows, actions) Q-values. With `folds`, the exit gains are out of fold."""
        features = self.features(context, states)
        gains = self.exit_gain(features)
        gain = gains.mean(0) if folds is None else out_of_fold(gains, folds)
        held = context.reward - self.cost(states[:, : self.levels.shape[1]], self.levels)
        return (
            held[:, self.holds]
            + self.continuation_scale * self.scaled_continuation(context, features)
            + self.trust_exit * self.gain_scale(context.regressed.noise) * gain
        )

    def order_logits(self, logits: Tensor, features: Tensor) -> Tensor:
        """Map the outcomes' logits to (rows, actions, atoms)."""
        logits = logits.expand(*logits.shape[:-2], len(self.levels), -1)
        offsets = self.exit_shape(features.mean(0))[0].unflatten(1, (len(self.holds), -1))
        return logits[..., self.holds, :] + offsets

    def order_outputs(self, context: Context, states: Tensor, values: Tensor) -> Tensor:
        held = self.outputs(context.regressed, context.reward)[:, 0]
        logits = self.order_logits(held[..., :-2], self.features(context, states))
        return torch.cat([logits, values.unsqueeze(-1), held[:, self.holds, -1:]], -1).unsqueeze(1)

    @torch.no_grad()
    def rescale(self, gain: float, offset: float) -> None:
        super().rescale(gain, offset)
        self.deviations.mul_(gain)
        self.idle.mul_(gain).add_(offset)

    def _split(self, parts: list[Tensor]) -> tuple[Context, Tensor]:
        regressed = self.regress(parts[0][:, : self.entries])
        return self.context(regressed, self.reward(regressed)), parts[0][:, self.entries :]
