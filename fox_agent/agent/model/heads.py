"""What a network's outputs mean, and their loss. All values here are in normalised units."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fox_callbacks import Support
from fox_kernels import project


class Loss(NamedTuple):
    """`losses` and `errors` (|td|) are (batch,). The target puts `probs` on `points`."""

    losses: Tensor
    errors: Tensor
    points: Tensor
    probs: Tensor


def means(logits: Tensor, atoms: Tensor, cvar: float | None) -> Tensor:
    """(batch, branches, actions, atoms) to each action's mean, or that of its worst share."""
    probs = logits.softmax(-1)
    if cvar is not None:
        before = probs.cumsum(-1) - probs
        probs = (cvar - before).clamp(min=0).minimum(probs) / cvar
    return (probs * atoms.unsqueeze(1)).sum(-1)


class CategoricalHead(nn.Module):
    """Outputs are logits over a support (Bellemare et al. 2017)."""

    def __init__(self, support: Support) -> None:
        super().__init__()
        self.support = support

    def values(self, outputs: Tensor, cvar: float | None = None) -> Tensor:
        return means(outputs, self.support.atoms, cvar)

    def loss(self, taken: Tensor, following: Tensor, reward: Tensor, discount: Tensor) -> Loss:
        """Cross-entropy of (batch, branches, atoms) logits against the projected target."""
        atoms = self.support.atoms
        log_probs = taken.log_softmax(-1)
        with torch.no_grad():
            points, probs = torch.addcmul(reward, discount, atoms), following.softmax(-1)
            target = project(atoms, points, probs)
            errors = ((target - log_probs.exp()) * atoms).sum(-1).abs().mean(1)
        return Loss((target * log_probs).sum((1, 2)) / -len(atoms), errors, points, probs)


class ScalarHead(nn.Module):
    """Each output is a Q-value, as in plain DQN."""

    def __init__(self, huber: bool) -> None:
        super().__init__()
        self._loss = F.huber_loss if huber else F.mse_loss

    def values(self, outputs: Tensor, cvar: float | None = None) -> Tensor:
        return outputs.squeeze(-1)

    def loss(self, taken: Tensor, following: Tensor, reward: Tensor, discount: Tensor) -> Loss:
        target = torch.addcmul(reward, discount, following)
        losses = self._loss(taken, target, reduction="none").mean((1, 2))
        errors = (target - taken.detach()).abs().mean((1, 2))
        return Loss(losses, errors, target, torch.ones_like(target))
