"""What `Backend.categorical_loss` takes and gives, and its definition in plain torch.

There are B rows, D branches, A actions and N atoms. Tensors are float32 unless stated.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fox_kernels import portable


class Head(NamedTuple):
    """
    Attributes:
        atoms: (D, N), strictly increasing.
        sizes: (D,) int64, each branch's number of actions.
        dueling: Whether a branch's outputs begin with a line for the state's value.
        cvar: The next action is chosen on the mean of this worst share of its returns.
        center: With `scale` and `horizon`, the units of the atoms, as a `Normalizer` has them.
        fraction: The curriculum's, as a `LossWeighter` has it.
    """

    atoms: Tensor
    sizes: Tensor
    dueling: bool
    cvar: float
    center: Tensor
    scale: Tensor
    horizon: float
    fraction: Tensor


class Outputs(NamedTuple):
    """Last layers' (B, D, dueling + A, N) outputs: at the state, and twice at the next one."""

    taken: Tensor
    chooser: Tensor
    target: Tensor


class Rows(NamedTuple):
    """(B, D) int64 actions; (B, D, A) bool legal next ones, or None; and the rest (B,)."""

    action: Tensor
    legal: Tensor | None
    reward: Tensor
    discount: Tensor
    weights: Tensor
    keep: Tensor


class Result(NamedTuple):
    """The weighted mean loss, its gradient for `taken`, each row's errors, and the target."""

    loss: Tensor
    gradient: Tensor
    td_errors: Tensor
    surprises: Tensor
    points: Tensor
    probs: Tensor


def categorical_loss(head: Head, outputs: Outputs, rows: Rows) -> Result:
    atoms, lines = head.atoms, outputs.taken.shape[2]
    real = torch.arange(lines - head.dueling, device=atoms.device) < head.sizes.unsqueeze(1)

    def logits(raw: Tensor) -> Tensor:
        if not head.dueling:
            return raw
        means = (raw[:, :, 1:] * real.unsqueeze(2)).sum(2) / head.sizes.unsqueeze(1)
        return raw[:, :, 1:] + (raw[:, :, 0] - means).unsqueeze(2)

    def at(raw: Tensor, actions: Tensor) -> Tensor:
        return logits(raw).take_along_dim(actions[..., None, None], 2).squeeze(2)

    choices = logits(outputs.chooser).softmax(-1)
    if head.cvar < 1:
        choices = choices.minimum((head.cvar - choices.cumsum(-1) + choices).clamp(min=0))
    scores = (choices * atoms.unsqueeze(1)).sum(-1)
    best = scores.where(real if rows.legal is None else rows.legal, -torch.inf).argmax(-1)
    following = at(outputs.target, best).softmax(-1)
    origins = (rows.reward - (1 - rows.discount) * (head.center * head.horizon)) / head.scale
    points = origins.view(-1, 1, 1) + rows.discount.view(-1, 1, 1) * atoms
    wanted = portable.project(atoms, points, following)

    with torch.enable_grad():
        taken = outputs.taken.detach().requires_grad_()
        log_probs = at(taken, rows.action).log_softmax(-1)
        probs = log_probs.detach().exp()
        errors = ((wanted - probs) * atoms).sum(-1).abs().mean(1)
        ranks = errors.masked_fill(rows.keep, torch.inf).argsort(stable=True).argsort()
        sides = (2 * ranks - ((~rows.keep).sum() - 1)).sign() * ~rows.keep
        weights = rows.weights * (1 + (2 * head.fraction - 1) * sides)
        loss = (-(wanted * log_probs).sum(-1).mean(1) * weights).mean()
        (gradient,) = torch.autograd.grad(loss, taken)
    variances = (probs * (atoms - (probs * atoms).sum(-1, keepdim=True)).square()).sum(-1)
    deviations = (variances.sqrt() + 1e-3 * (atoms[:, -1] - atoms[:, 0])).mean(1)
    surprises = (errors / (2 * deviations)).square().clamp(min=1)
    return Result(loss.detach(), gradient, errors, surprises, points, following)
