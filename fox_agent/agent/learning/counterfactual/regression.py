"""Fits `Terms` on a whole table: each member on the rows that it does not hold out."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.learning.counterfactual.candidates import Candidates
from fox_agent.agent.learning.counterfactual.effects import posterior_mean
from fox_agent.agent.learning.counterfactual.shared_noise import SharedNoise
from fox_agent.agent.model.terms import Terms

_CHUNK = 512
_SHORTLIST = 96  # products that each member puts forward
# A term that is nonzero on fewer rows than this has a statistic with no normal distribution.
_FEWEST_ROWS = 20


def fit_terms(
    terms: Terms,
    candidates: Candidates,
    inputs: Tensor,
    y: Tensor,
    gains: Tensor,
    folds: Tensor,
    shared: SharedNoise | None = None,
) -> None:
    """Fit `y = gains * terms(inputs) + noise`, where the noise has variance 1.

    Args:
        terms: What is fitted.
        candidates: The terms that it may have.
        inputs: (rows, inputs).
        y: (rows, outputs).
        gains: (rows,), about 1.
        folds: (rows,) the member that holds each row out, or -1 for a row that is not used.
        shared: What the rows' noise has in common, if anything.
    """
    factors, prior, groups = candidates
    members, room, _ = terms.coefficients.shape
    grouped = [factor for group in groups for factor in group]  # each is the constant times itself
    # The second view finds how the rows of a time differ, which their common moves would hide.
    views = [y, shared.removed(shared.removed(y))] if shared and shared.share else [y]
    best = _shortlist(candidates, inputs, torch.stack(views), gains, folds, members)
    chosen = torch.tensor(list(dict.fromkeys(grouped + best)))
    first, second = factors.at(chosen // prior.shape[1]), factors.at(chosen % prior.shape[1])

    grams = torch.zeros(members, len(chosen), len(chosen), dtype=torch.float64)
    moments = torch.zeros(members, y.shape[1], len(chosen), dtype=torch.float64)
    for fold, rows in _chunks(folds, members, shared):
        x = inputs[rows].T.contiguous()
        values, outcomes = first.of(x) * second.of(x) * gains[rows], y[rows]
        if shared:
            values, outcomes = shared.removed(values.T, rows).T, shared.removed(outcomes, rows)
        grams[fold] += values @ values.T
        moments[fold] += (values @ outcomes).T
    xx, xy = _of_others(grams).numpy(), _of_others(moments).numpy()
    counts = _of_others(folds[folds >= 0].bincount(minlength=members)).tolist()
    sizes = xx.diagonal(axis1=1, axis2=2)
    chances = prior.flatten()[chosen].double().numpy() * (sizes >= _FEWEST_ROWS)
    places = [range(*ends) for ends in pairwise(accumulate(map(len, groups), initial=0))]
    solved = np.array(
        [
            [posterior_mean(xx[m], each, counts[m], chances[m], places) for each in xy[m]]
            for m in range(members)
        ]
    )
    kept = torch.from_numpy((solved**2 * sizes[:, None]).sum((0, 1))).argsort(descending=True)
    kept = kept[:room]
    terms.set(first.at(kept), second.at(kept), torch.from_numpy(solved).mT[:, kept])


def _shortlist(
    candidates: Candidates,
    inputs: Tensor,
    views: Tensor,
    gains: Tensor,
    folds: Tensor,
    members: int,
) -> list[int]:
    """The likeliest products by each member and each of the (views, rows, outputs)."""
    factors, prior, _ = candidates
    moments = torch.zeros(members, len(views), views.shape[2], *prior.shape)
    norms = torch.zeros(members, 1, *prior.shape)
    for fold, rows in _chunks(folds, members):
        values = factors.of(inputs[rows].T.contiguous())
        left = values[: len(prior)] * gains[rows]
        moments[fold] += (left * views[:, rows].mT.unsqueeze(2)) @ values.T
        norms[fold] += left.square() @ values.square().T
    variances = _of_others(norms).clamp(min=_FEWEST_ROWS)
    evidence = (_of_others(moments).square().amax(2) / variances / 2 + prior.log()).flatten(2)
    return evidence.topk(min(_SHORTLIST, prior.numel())).indices.flatten().tolist()


def _chunks(
    folds: Tensor, members: int, shared: SharedNoise | None = None
) -> Iterator[tuple[int, Tensor]]:
    for fold in range(members):
        own = (folds == fold).nonzero().flatten()
        for rows in shared.split(own, _CHUNK) if shared else own.split(_CHUNK):
            yield fold, rows


def _of_others(by_fold: Tensor) -> Tensor:
    return by_fold.sum(0) - by_fold
