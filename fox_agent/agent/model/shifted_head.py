"""What a `Forecaster`'s outputs mean: what each action adds to the discounted return."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from fox_agent.agent.model.heads import CategoricalHead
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
