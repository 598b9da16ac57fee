"""What a network's outputs mean, and their loss. All values here are in normalised units."""

from typing import NamedTuple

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
        td_errors: (batch,) sizes of the errors in value, for priorities and the curriculum.
        points: (batch, branches, n) values of the target distribution, which atoms follow.
        probs: The target's probability of each point.
        deviations: (batch,) how large an error the prediction itself expects, above 0.
    """

    losses: Tensor
    td_errors: Tensor
    points: Tensor | None = None
    probs: Tensor | None = None
    deviations: Tensor | None = None


class Head(nn.Module):
    """Gives meaning to a network's outputs, which are (batch, branches, actions, `outputs`).

    A subclass defines `loss`, and `distribution` or `values`.

    Attributes:
        outputs: How many numbers the network gives for each action.
        outputs_are_values: Whether they are values, as quantiles are and logits are not. If so,
            the networks are rescaled when PopArt changes the units.
    """

    outputs_are_values = True

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def attach(self, branches: int, normalizer: Normalizer) -> None:
        """Called once by the agent, for a head that needs its action branches or its units."""

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each action's returns in rising order, and their probabilities.

        Both broadcast to (batch, branches, actions, n).
        """
        raise InvalidInputError(
            f'{type(self).__name__} learns no return distribution: use head="categorical".'
        )

    def values(self, outputs: Tensor) -> Tensor:
        """Each action's expected return: (batch, branches, actions)."""
        points, probs = self.distribution(outputs)
        return (probs * points).sum(-1)

    def cvar(self, outputs: Tensor, level: float) -> Tensor:
        """Each action's mean over the worst `level` share of its returns."""
        points, probs = self.distribution(outputs)
        before = probs.cumsum(-1) - probs
        return ((level - before).clamp(min=0).minimum(probs) / level * points).sum(-1)

    def loss(self, taken: Tensor, following: Tensor, reward: Tensor, discount: Tensor) -> Loss:
        """How far `taken` is from the target `reward + discount * following`.

        Args:
            taken: (batch, branches, outputs) of the online network, for the actions taken.
            following: The same of the target network, for the next actions.
            reward: (batch, 1, 1), or (batch, branches, 1).
            discount: (batch, 1, 1).
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss.")

    @staticmethod
    def select(outputs: Tensor, actions: Tensor) -> Tensor:
        """(batch, branches, actions, n) at (batch, branches) actions: (batch, branches, n)."""
        index = actions.long()[:, :, None, None].expand(-1, -1, 1, outputs.shape[-1])
        return outputs.gather(2, index).squeeze(2)


class CategoricalHead(Head):
    """Outputs are logits over a `support` of atoms (Bellemare et al. 2017)."""

    outputs_are_values = False
    gives_deviations = True  # the agent turns it off if its priorities do not need them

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
            deviations = _deviations(predicted, atoms) if self.gives_deviations else None
        losses = (target * log_probs).sum((1, 2)) / -len(atoms)
        return Loss(losses, td_errors, points, probs, deviations)


def _deviations(probs: Tensor, atoms: Tensor) -> Tensor:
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
