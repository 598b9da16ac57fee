"""The policy and the head of an agent that learns from every action's reward."""

import dataclasses
import math
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.counterfactual.exit_model import ExitForecaster
from fox_agent.agent.counterfactual.growth import RUINED
from fox_agent.agent.counterfactual.model import Forecaster, InterpolatedForecaster
from fox_agent.agent.model.heads import CategoricalHead
from fox_agent.agent.model.inputs import Inputs
from fox_agent.agent.model.policy import Policy, check_finite
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields, Layout
from fox_agent.agent.spaces.masks import MASK
from fox_agent.agent.spaces.stages import Stages
from fox_agent.agent.variant import Variant
from fox_callbacks import Normalizer
from fox_kernels import project

_MAX_GAMMA = 0.9999  # replaces a discount of 1, at which the future variance is infinite
_BISECTIONS = 12
_MAX_DISTRIBUTIONS = 2**16  # rows times actions in one pass


class LocationScaleHead(CategoricalHead):
    """Each action's atoms are the support's, scaled by its noise and centred on its Q-value.

    Attributes:
        usual: The largest standard deviation of any action's reward over the whole table.
    """

    outputs_are_values = True
    usual: Tensor

    def __init__(self, num_atoms: int, gamma: float) -> None:
        super().__init__(num_atoms)
        gamma = min(gamma, _MAX_GAMMA)
        self._future_std_ratio = gamma / math.sqrt(1 - gamma**2)
        self.register_buffer("usual", torch.ones(()))

    def rescale(self, gain: float, offset: float) -> None:
        self.usual.mul_(gain)

    def values(self, outputs: Tensor) -> Tensor:
        return outputs[..., -2]

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        atoms, probs = self.support.atoms[0], outputs[..., :-2].softmax(-1)
        deviations = atoms - (probs * atoms).sum(-1, keepdim=True)
        return outputs[..., -2:-1] + outputs[..., -1:] * deviations, probs

    def on_shared_atoms(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Project `distribution` onto the support, with its ends extended to preserve the means."""
        points, probs = self.distribution(outputs)
        atoms = self.support.atoms.clone()
        if points.numel():
            atoms[0, 0] = atoms[0, 0].minimum(points.min())
            atoms[0, -1] = atoms[0, -1].maximum(points.max())
        rows = (-1, 1, atoms.shape[1])
        return atoms, project(atoms, points.reshape(rows), probs.reshape(rows)).view_as(probs)

    def cvar(self, outputs: Tensor, level: float) -> Tensor:
        """Return what the action adds to the CVaR of the discounted return.

        Future steps are modelled as normal noise with standard deviation `usual`. Without them, one
        step's mean is so small beside its spread that the riskless action would win at every level.
        """
        values = self.values(outputs)
        if level >= 1:
            return values
        points, probs = self.distribution(outputs)
        points = points - values.unsqueeze(-1)
        future_std = (self.usual * self._future_std_ratio).clamp(min=1e-6)
        # Bisect for the sum's quantile, within Cantelli's bounds. The CVaR is the maximum over q of
        # `q - E[max(q - sum, 0)] / level`, so it is insensitive to a small error in q.
        std = ((probs * points.square()).sum(-1, keepdim=True) + future_std**2).sqrt()
        odds = math.sqrt(level / (1 - level))
        quantile, step = std * (odds - 1 / odds) / 2, std * (odds + 1 / odds) / 4
        for _ in range(_BISECTIONS):
            below = (probs * _normal_cdf((quantile - points) / future_std)).sum(-1, keepdim=True)
            quantile, step = quantile + step * (level - below).sign(), step / 2
        z = (quantile - points) / future_std
        shortfall = future_std * (
            z * _normal_cdf(z) + (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
        )
        normal = NormalDist()
        future_cvar = -future_std * normal.pdf(normal.inv_cdf(level)) / level
        return values + (quantile[..., 0] - (probs * shortfall).sum(-1) / level - future_cvar)


class LogReturnHead(LocationScaleHead):
    """The support's atoms are the noise of an asset's return, and an action's are of a position's
    log return. Its scale is the position times the noise's.

    Attributes:
        unit: A normalised 1 in raw units.
    """

    unit: Tensor

    def __init__(self, num_atoms: int, gamma: float) -> None:
        super().__init__(num_atoms, gamma)
        self.register_buffer("unit", torch.ones(()))

    def rescale(self, gain: float, offset: float) -> None:
        super().rescale(gain, offset)
        self.unit.div_(gain)

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        atoms, probs = self.support.atoms[0], outputs[..., :-2].softmax(-1)
        scales, unit = outputs[..., -1:], self.unit
        deviations = atoms - (probs * atoms).sum(-1, keepdim=True)
        logs = (scales * unit * deviations).clamp(min=RUINED).log1p() / unit
        points = outputs[..., -2:-1] + logs - (probs * logs).sum(-1, keepdim=True)
        return points.where(scales >= 0, points.flip(-1)), probs.where(scales >= 0, probs.flip(-1))


def _normal_cdf(z: Tensor) -> Tensor:
    return (1 + torch.erf(z / math.sqrt(2))) / 2


class ForecastPolicy(Policy):
    """A policy over a `Forecaster`, which has an output for each combination of any branches."""

    network: Forecaster  # type: ignore[assignment]
    head: LocationScaleHead

    def __init__(self, layout: Layout, settings: C51Settings, variant: Variant) -> None:
        unscaled = dataclasses.replace(settings, normalize_observations=False)
        super().__init__(layout, unscaled, variant)
        self.normalizer.preserve(self.head)

    def _build_stages(self) -> Stages | None:
        actions = self.layout.actions
        return Stages(actions.sizes, max_width=math.inf) if actions.shape else None

    def _build_model(
        self, inputs: Inputs, settings: C51Settings, encoder: nn.Module | None, head: object
    ) -> tuple[Forecaster, Normalizer, LocationScaleHead]:
        (leaf,), (actions,), variant = (
            self.layout.observations.leaves.values(),
            self.sizes,
            self.variant,
        )
        entries = leaf.shape[0] - (variant.levels or 0) - variant.path_entries
        kind = InterpolatedForecaster if variant.knots else Forecaster
        network = (ExitForecaster if variant.holdings else kind)(
            entries, actions, variant, settings
        )
        head = LocationScaleHead if variant.risk_aversion is None else LogReturnHead
        return network, Normalizer(), head(settings.num_atoms, settings.gamma)

    def categorical(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.head.on_shared_atoms(outputs)

    @torch.no_grad()
    def forecast(self, fields: Fields, actions: list[int] | slice) -> Tensor:
        """Return (batch, 1, actions, outputs), for the one-step reward of the table's columns."""
        return self.network.forecast(self.inputs(self.on_device(fields)), actions)

    @torch.no_grad()
    def greedy(self, fields: Fields, cvar: float | None = None) -> NDArray[np.int64]:
        if cvar or self.cvar or MASK in fields:
            rows, size = (
                len(next(iter(fields.values()))),
                max(_MAX_DISTRIBUTIONS // self.sizes[0], 1),
            )
            parts = [
                {name: each[first : first + size] for name, each in fields.items()}
                for first in range(0, max(rows, 1), size)
            ]
            return np.concatenate([Policy.greedy(self, each, cvar) for each in parts])
        # skips the distributions, which would double the cost
        _, values = self.network.values(self.inputs(self.on_device(fields)))
        actions = check_finite(values.cpu().double().numpy()).argmax(-1)
        return actions[:, None] if self.stages is None else self.stages.combinations[0][actions]

    def act(self, fields: Fields, choose: object = None) -> NDArray[np.int64]:
        return self.greedy(fields)
