"""The policy of an agent that learns from every action's reward."""

import dataclasses
import math
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.counterfactual.model import Forecaster
from fox_agent.agent.model.heads import CategoricalHead
from fox_agent.agent.model.inputs import Inputs
from fox_agent.agent.model.policy import Policy, sound
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields, Layout
from fox_agent.agent.spaces.masks import MASK
from fox_callbacks import Normalizer
from fox_kernels import project

_LONGEST = 0.9999  # the discount that stands in for 1
_HALVINGS = 12


class ShiftedHead(CategoricalHead):
    """Each action's atoms are the support's, stretched by its spread and moved to its value.

    Attributes:
        usual: The deviation of the widest reward over the whole table.
    """

    outputs_are_values = True
    usual: Tensor

    def __init__(self, num_atoms: int, gamma: float) -> None:
        super().__init__(num_atoms)
        gamma = min(gamma, _LONGEST)
        self._later_steps = gamma / math.sqrt(1 - gamma**2)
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
        """`distribution`, projected onto the support. Its ends move out, so that means are kept."""
        points, probs = self.distribution(outputs)
        atoms = self.support.atoms.clone()
        if points.numel():
            atoms[0, 0] = atoms[0, 0].minimum(points.min())
            atoms[0, -1] = atoms[0, -1].maximum(points.max())
        rows = (-1, 1, atoms.shape[1])
        return atoms, project(atoms, points.reshape(rows), probs.reshape(rows)).view_as(probs)

    def cvar(self, outputs: Tensor, level: float) -> Tensor:
        """What the action adds to the CVaR of the discounted return.

        The later steps are taken as normal noise, of the usual size each. Without them, one step's
        mean is so small beside its spread that no level would ever leave a riskless action.
        """
        values = self.values(outputs)
        if level >= 1:
            return values
        points, probs = self.distribution(outputs)
        points = points - values.unsqueeze(-1)
        later = (self.usual * self._later_steps).clamp(min=1e-6)
        # Cantelli's inequality brackets the sum's quantile. The CVaR is the greatest value of
        # `q - E[max(q - sum, 0)] / level`, so a quantile that is a little off does no harm.
        spread = ((probs * points.square()).sum(-1, keepdim=True) + later**2).sqrt()
        odds = math.sqrt(level / (1 - level))
        quantile, step = spread * (odds - 1 / odds) / 2, spread * (odds + 1 / odds) / 4
        for _ in range(_HALVINGS):
            below = (probs * _normal_cdf((quantile - points) / later)).sum(-1, keepdim=True)
            quantile, step = quantile + step * (level - below).sign(), step / 2
        z = (quantile - points) / later
        short = later * (z * _normal_cdf(z) + (-z.square() / 2).exp() / math.sqrt(2 * math.pi))
        normal = NormalDist()
        alone = -later * normal.pdf(normal.inv_cdf(level)) / level
        return values + (quantile[..., 0] - (probs * short).sum(-1) / level - alone)


def _normal_cdf(z: Tensor) -> Tensor:
    return (1 + torch.erf(z / math.sqrt(2))) / 2


class ForecastPolicy(Policy):
    """For observations whose last `levels` entries are set by the last action."""

    network: Forecaster  # type: ignore[assignment]
    head: ShiftedHead
    levels: int

    def __init__(self, layout: Layout, settings: C51Settings, levels: int) -> None:
        self.levels = levels
        super().__init__(layout, dataclasses.replace(settings, normalize_observations=False))
        self.normalizer.preserve(self.head)

    def _model(
        self, inputs: Inputs, settings: C51Settings, encoder: nn.Module | None, head: object
    ) -> tuple[Forecaster, Normalizer, ShiftedHead]:
        (leaf,), (actions,) = self.layout.observations.leaves.values(), self.layout.actions.sizes
        network = Forecaster(leaf.shape[0] - self.levels, self.levels, actions, settings)
        return network, Normalizer(), ShiftedHead(settings.num_atoms, settings.gamma)

    def categorical(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.head.on_shared_atoms(outputs)

    @torch.no_grad()
    def forecast(self, fields: Fields) -> Tensor:
        """As `outputs`, for the step's reward alone."""
        return self.network.forecast(self._parts(fields))

    @torch.no_grad()
    def greedy(self, fields: Fields, cvar: float | None = None) -> NDArray[np.int64]:
        if cvar or self.cvar or MASK in fields:
            return super().greedy(fields, cvar)
        _, values = self.network.values(self._parts(fields))  # the logits would cost as much again
        return sound(values.cpu().double().numpy()).argmax(-1)[:, None]

    def _parts(self, fields: Fields) -> list[Tensor]:
        device = self.padding.device
        return self.inputs({name: torch.from_numpy(x).to(device) for name, x in fields.items()})
