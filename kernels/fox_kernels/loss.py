"""The inputs and results of `Backend.categorical_loss`, and its reference in plain torch.

There are B rows, D branches, A actions and N atoms. Tensors are float32 unless stated.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fox_kernels import reference


class HeadSpec(NamedTuple):
    """The categorical head's support, units and options.

    Attributes:
        atoms: (D, N), strictly increasing.
        sizes: (D,) int64, each branch's number of actions.
        dueling: Whether a branch's outputs begin with the logits of the state's value.
        mean_weight: See `Rows.thresholds`.
        center: With `scale` and `horizon`, the units of the atoms, as in `Normalizer`.
        fraction: The curriculum's fraction, as in `LossWeighter`.
    """

    atoms: Tensor
    sizes: Tensor
    dueling: bool
    mean_weight: float
    center: Tensor
    scale: Tensor
    horizon: float
    fraction: Tensor


class Outputs(NamedTuple):
    """The last layer's outputs, each (B, D, dueling + A, N).

    Attributes:
        taken: The online network's, at the observation.
        chooser: Those that select the next action, at the next observation.
        target: The target network's, at the next observation.
    """

    taken: Tensor
    chooser: Tensor
    target: Tensor


class Rows(NamedTuple):
    """A batch of transitions, without their observations.

    Attributes:
        action: (B, D) int64.
        legal: (B, D, A) bool mask of the next actions, or None if all are legal.
        thresholds: (B,) in the atoms' units. The next action maximises the expectation of
            `min(z - threshold, 0) + mean_weight * z`, or if this is None, of the return z.
        reward: (B,), as are `discount` and the importance `weights`.
        keep: (B,) bool, true for the rows that the curriculum does not reweight.
    """

    action: Tensor
    legal: Tensor | None
    thresholds: Tensor | None
    reward: Tensor
    discount: Tensor
    weights: Tensor
    keep: Tensor


class Result(NamedTuple):
    """The loss and its by-products.

    Attributes:
        loss: The weighted mean cross-entropy.
        gradient: Its gradient with respect to `Outputs.taken`.
        td_errors: (B,) absolute errors of the mean, averaged over the branches.
        surprises: (B,) `(td_error / (2 * predicted standard deviation)) ** 2`, and at least 1.
        points: (B, D, N) locations of the target distribution before its projection.
        probs: (B, D, N) their probabilities.
    """

    loss: Tensor
    gradient: Tensor
    td_errors: Tensor
    surprises: Tensor
    points: Tensor
    probs: Tensor


def categorical_loss(head: HeadSpec, outputs: Outputs, rows: Rows) -> Result:
    """Return the C51 cross-entropy of a batch, weighted by importance and by the curriculum."""
    atoms, lines = head.atoms, outputs.taken.shape[2]
    real = torch.arange(lines - head.dueling, device=atoms.device) < head.sizes.unsqueeze(1)

    def logits(raw: Tensor) -> Tensor:
        if not head.dueling:
            return raw
        means = (raw[:, :, 1:] * real.unsqueeze(2)).sum(2) / head.sizes.unsqueeze(1)
        return raw[:, :, 1:] + (raw[:, :, 0] - means).unsqueeze(2)

    def at(raw: Tensor, actions: Tensor) -> Tensor:
        return logits(raw).take_along_dim(actions[..., None, None], 2).squeeze(2)

    utilities = atoms.unsqueeze(1)
    if rows.thresholds is not None:
        shortfalls = (utilities - rows.thresholds.view(-1, 1, 1, 1)).clamp(max=0)
        utilities = shortfalls + head.mean_weight * utilities
    scores = (logits(outputs.chooser).softmax(-1) * utilities).sum(-1)
    best = scores.where(real if rows.legal is None else rows.legal, -torch.inf).argmax(-1)
    next_probs = at(outputs.target, best).softmax(-1)
    origins = (rows.reward - (1 - rows.discount) * (head.center * head.horizon)) / head.scale
    points = origins.view(-1, 1, 1) + rows.discount.view(-1, 1, 1) * atoms
    projected = reference.project(atoms, points, next_probs)

    with torch.enable_grad():
        taken = outputs.taken.detach().requires_grad_()
        log_probs = at(taken, rows.action).log_softmax(-1)
        probs = log_probs.detach().exp()
        errors = ((projected - probs) * atoms).sum(-1).abs().mean(1)
        ranks = errors.masked_fill(rows.keep, torch.inf).argsort(stable=True).argsort()
        sides = (2 * ranks - ((~rows.keep).sum() - 1)).sign() * ~rows.keep
        weights = rows.weights * (1 + (2 * head.fraction - 1) * sides)
        loss = (-(projected * log_probs).sum(-1).mean(1) * weights).mean()
        (gradient,) = torch.autograd.grad(loss, taken)
    variances = (probs * (atoms - (probs * atoms).sum(-1, keepdim=True)).square()).sum(-1)
    deviations = (variances.sqrt() + 1e-3 * (atoms[:, -1] - atoms[:, 0])).mean(1)
    surprises = (errors / (2 * deviations)).square().clamp(min=1)
    return Result(loss.detach(), gradient, errors, surprises, points, next_probs)
