"""Heads interpret a network's outputs and define their loss. Values are in normalised units."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fox_agent.errors import InvalidInputError
from fox_callbacks import Normalizer, Support
from fox_kernels import project


class Loss(NamedTuple):
    """The loss of each transition in a batch.

    Attributes:
        losses: (batch,), before any weighting.
        td_errors: (batch,) absolute TD errors, for the priorities and the curriculum.
        points: (batch, branches, n) support of the target distribution, for placing the atoms.
        probs: The target's probability of each point.
        deviations: (batch,) standard deviation of the predicted distribution, above 0.
    """

    losses: Tensor
    td_errors: Tensor
    points: Tensor | None = None
    probs: Tensor | None = None
    deviations: Tensor | None = None


class Head(nn.Module):
    """Interprets a network's outputs, which are (batch, branches, actions, `outputs`).

    A subclass defines `loss`, and `distribution` or `values`.

    Attributes:
        outputs: The network's outputs for each action.
        outputs_are_values: Whether they are values, as quantiles are and logits are not. If so,
            PopArt rescales the networks when its statistics change.
    """

    outputs_are_values = True

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    @property
    def target(self) -> Self:
        """This head with the target network's copy of its parameters, for `following` in `loss`."""
        return vars(self).get("_target", self)

    def rescale(self, gain: float, offset: float) -> None:
        """For PopArt, in a head with parameters: turn each value x into gain * x + offset."""

    def attach(self, branches: int, normalizer: Normalizer) -> None:
        """Called once by the agent, for a head that needs the branch count or the normaliser."""

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each action's return distribution: points in ascending order, and probabilities.

        Both broadcast to (batch, branches, actions, n).
        """
        raise InvalidInputError(
            f'{type(self).__name__} learns no return distribution: use head="categorical".'
        )

    def values(self, outputs: Tensor) -> Tensor:
        """Return the Q-values, (batch, branches, actions)."""
        points, probs = self.distribution(outputs)
        return (probs * points).sum(-1)

    def cvar(self, outputs: Tensor, level: float) -> Tensor:
        """Return each action's CVaR: the mean of the worst `level` fraction of its returns."""
        points, probs = self.distribution(outputs)
        before = probs.cumsum(-1) - probs
        return ((level - before).clamp(min=0).minimum(probs) / level * points).sum(-1)

    def loss(self, taken: Tensor, following: Tensor, reward: Tensor, discount: Tensor) -> Loss:
        """Return the loss of `taken` against the target `reward + discount * following`.

        Args:
            taken: (batch, branches, outputs) of the online network, for the actions taken.
            following: The same of the target network, for the next actions.
            reward: (batch, 1, 1), or (batch, branches, 1).
            discount: (batch, 1, 1).
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss.")

    @staticmethod
    def select(outputs: Tensor, actions: Tensor) -> Tensor:
        """Index (batch, branches, actions, n) by (batch, branches) actions, dropping that axis."""
        index = actions.long()[:, :, None, None].expand(-1, -1, 1, outputs.shape[-1])
        return outputs.gather(2, index).squeeze(2)


class CategoricalHead(Head):
    """Outputs are logits over a `support` of atoms (Bellemare et al. 2017)."""

    outputs_are_values = False

    def __init__(self, num_atoms: int = 51) -> None:
        super().__init__(num_atoms)

    def attach(self, branches: int, normalizer: Normalizer) -> None:
        self.support = Support(
            self.outputs, branches, normalizer=normalizer, window=normalizer.pool.window
        )

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.support.atoms.unsqueeze(1), outputs.softmax(-1)

    def loss(self, taken: Tensor, following: Tensor, reward: Tensor, discount: Tensor) -> Loss:
        """Cross-entropy against the target's projection onto the atoms."""
        atoms = self.support.atoms
        log_probs = taken.log_softmax(-1)
        with torch.no_grad():
            points, probs = torch.addcmul(reward, discount, atoms), following.softmax(-1)
            target = project(atoms, points, probs)
            predicted = log_probs.exp()
            td_errors = ((target - predicted) * atoms).sum(-1).abs().mean(1)
            deviations = _deviations(predicted, atoms)
        losses = (target * log_probs).sum((1, 2)) / -len(atoms)
        return Loss(losses, td_errors, points, probs, deviations)


def _deviations(probs: Tensor, atoms: Tensor) -> Tensor:
    """Return the standard deviation, averaged over branches, plus 0.1% of the atoms' range."""
    gaps = atoms - (probs * atoms).sum(-1, keepdim=True)
    floor = 1e-3 * (atoms[:, -1] - atoms[:, 0])
    return ((probs * gaps.square()).sum(-1).sqrt() + floor).mean(1)


class ScalarHead(Head):
    """The one output is a Q-value, as in plain DQN."""

    def __init__(self, huber: bool = True) -> None:
        super().__init__(1)
        self.huber = huber

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def loss(self, taken: Tensor, following: Tensor, reward: Tensor, discount: Tensor) -> Loss:
        target = torch.addcmul(reward, discount, following)
        distance = F.huber_loss if self.huber else F.mse_loss
        losses = distance(taken, target, reduction="none").mean((1, 2))
        return Loss(losses, (target - taken.detach()).abs().mean((1, 2)))
