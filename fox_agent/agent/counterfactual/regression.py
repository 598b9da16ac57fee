"""Fits `Terms` on a whole table: each member on the rows that it does not hold out."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.counterfactual.cross_validation import totals
from fox_agent.agent.counterfactual.model import Factors, Terms

_MOST_SHARED = 0.95
_CHUNK = 512
_SHORTLIST = 96  # products that each member puts forward
# A term that is nonzero on fewer rows than this has a statistic with no normal distribution.
_FEWEST_ROWS = 20

# An input with at most this many values, such as the half-hour of the day, has a factor for each.
_MOST_LEVELS, _MOST_LEVELS_IN_ALL = 48, 512
_STEPS = (0.1, 0.3, 0.5, 0.7, 0.9)
_TAILS = (0.025, 0.1)
# The prior's share for: an input, another function of one input, an input times any such
# function, and a sign times one. Within each kind it is shared equally.
_SHARES = (0.4, 0.2, 0.3, 0.1)

_Row = tuple[int, float, float, float, float, float]

Floats = NDArray[np.float64]

_EFFECTS = 8
_SWEEPS = 20
# How large an effect may be, as its deviation over the noise's, and how likely each size is.
_SIZES = np.array([0.02, 0.04, 0.08, 0.16, 0.5, 2.0])
_SIZE_PRIOR = np.array([0.2, 0.3, 0.3, 0.1, 0.05, 0.05])
# The chance that a single effect is there, and that a group's is.
_SINGLE, _GROUP = 0.2, 0.2


class Candidates(NamedTuple):
    """Any of the first `len(prior)` factors times any factor. Factor 0 is the constant 1.

    Attributes:
        prior: (left factors, factors) chance that a term is the one behind an effect.
        groups: Factors that may all matter a little: the inputs, and each discrete one's levels.
    """

    factors: Factors
    prior: Tensor
    groups: list[list[int]]


class SharedNoise(NamedTuple):
    """
    Attributes:
        moments: (rows,) each row's time, numbered from 0.
        share: The correlation of two rows' noise at one time.
    """

    moments: Tensor
    share: float

    @classmethod
    def of(cls, moments: Tensor, errors: Tensor) -> "SharedNoise":
        """`errors` is (rows, outputs)."""
        counts, errors = moments.bincount(), errors.double() - errors.mean(0)
        pairs, squares = float((counts * (counts - 1)).sum()), float(errors.square().sum())
        if not pairs or not squares:
            return cls(moments, 0.0)
        products = float(totals(errors, moments).square().sum()) - squares
        return cls(moments, min(max(products / pairs * len(errors) / squares, 0.0), _MOST_SHARED))

    def removed(self, values: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """The `values` of `rows`, mixed so that their noise is independent and as large."""
        if not self.share:
            return values
        _, moments, counts = self.moments[rows].unique(return_inverse=True, return_counts=True)
        kept = ((1 - self.share) / (1 + (counts - 1) * self.share)).sqrt()
        common = totals(values, moments) * ((1 - kept) / counts).unsqueeze(1)
        return (values - common[moments]) / (1 - self.share) ** 0.5

    def split(self, rows: Tensor, size: int) -> tuple[Tensor, ...]:
        """Into parts of about `size`, none of which divides a time."""
        if not self.share:
            return rows.split(size)
        moments, order = self.moments[rows].sort(stable=True)
        firsts = torch.searchsorted(moments, moments[::size].contiguous())
        return rows[order].tensor_split(firsts.unique()[1:])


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


def candidates_for(inputs: Tensor) -> Candidates:
    """For standardised inputs, (rows, inputs). Thresholds are at their quantiles."""
    columns = {j: x for j, x in enumerate(np.sort(inputs.numpy().T)) if x[0] < x[-1]}
    table: list[_Row] = [(0, 0.0, 0.0, 0.0, 1.0, 1.0)]
    table += [(j, 1.0, 0.0, 0.0, 0.0, 0.0) for j in columns]
    linear = slice(1, len(table))
    table += [(j, 0.0, _cut(x, 0.5), math.inf, 1.0, -1.0) for j, x in columns.items()]
    signs = slice(linear.stop, len(table))
    groups = [[0], list(range(linear.start, linear.stop))]
    for j, x in columns.items():
        levels = np.unique(x)
        if 2 < len(levels) <= _MOST_LEVELS and sum(map(len, groups[2:])) < _MOST_LEVELS_IN_ALL:
            edges = [-math.inf, *(levels[1:] + levels[:-1]) / 2, math.inf]
            groups.append(list(range(len(table), len(table) + len(levels))))
            table += [(j, 0.0, edges[n], edges[n + 1], 1.0, 0.0) for n in range(len(levels))]
        table += _steps(j, x)

    prior = torch.zeros(signs.stop, len(table))
    kinds = (
        prior[:1, linear],
        prior[:1, linear.stop :],
        prior[linear, 1:],
        prior[signs, signs.start :],
    )
    for kind, share in zip(kinds, _SHARES, strict=True):
        kind.fill_(share / max(kind.numel(), 1))
    prior[1:, : signs.stop] = prior[1:, : signs.stop].triu(1) * 2  # a pair comes once
    column, *rest = zip(*table, strict=True)
    factors = Factors(torch.tensor(column), *(torch.tensor(each).float() for each in rest))
    return Candidates(factors, prior, [group for group in groups if group])


def _steps(column: int, values: np.ndarray) -> list[_Row]:
    """Being above or below a threshold, which of the two, and being in either tail."""
    rows: list[_Row] = []
    for cut in {_cut(values, share) for share in _STEPS}:
        rows += [(column, 0.0, cut, math.inf, *sides) for sides in ((1.0, 0.0), (0.0, 1.0))]
        if cut != _cut(values, 0.5):
            rows.append((column, 0.0, cut, math.inf, 1.0, -1.0))
    tails = {(_cut(values, share), _cut(values, 1 - share)) for share in _TAILS}
    return rows + [(column, 0.0, low, high, 0.0, 1.0) for low, high in tails if low < high]


def _cut(values: np.ndarray, share: float) -> float:
    """A threshold near a quantile of sorted values, and too far from any for rounding to cross."""
    at = values[int(share * (len(values) - 1))]
    above = values.searchsorted(at, "left" if at == values[-1] else "right")
    return float(values[above - 1] + values[above]) / 2


def posterior_mean(
    gram: Floats, moments: Floats, rows: float, prior: Floats, groups: Sequence[Sequence[int]]
) -> Floats:
    """The coefficients, by coordinate ascent on one effect at a time.

    Args:
        gram: `X.T @ X`, over `rows` rows whose noise has variance 1.
        moments: `X.T @ y`.
        rows: How many rows there were.
        prior: Each term's chance of being behind a single effect.
        groups: The terms of each group.
    """
    norms = gram.diagonal().clip(1e-12)
    spread = 1 + rows * _SIZES[:, None] ** 2  # a statistic's variance, if its effect has that size
    with np.errstate(divide="ignore"):
        odds = np.log(_SINGLE / (1 - _SINGLE) * _SIZE_PRIOR[:, None] * prior / np.sqrt(spread))
    bases = [np.linalg.eigh(gram[np.ix_(group, group)]) for group in groups]
    effects = np.zeros((_EFFECTS + len(groups), len(moments)))
    left = moments.copy()  # what no effect explains yet
    for _ in range(_SWEEPS):
        moved = 0.0
        for number, effect in enumerate(effects):
            own = left + gram @ effect
            new = np.zeros_like(effect)
            if number < _EFFECTS:
                kept = 1 - 1 / spread
                chances = _chances(odds + 0.5 * kept * own**2 / norms)
                new = (chances * kept).sum(0) * own / norms
            else:
                group = groups[number - _EFFECTS]
                new[group] = _ridge(*bases[number - _EFFECTS], own[group], rows)
            left = own - gram @ new
            moved += (new - effect) ** 2 @ norms
            effect[:] = new
        if moved < 1e-3:
            break
    return effects.sum(0)


def _ridge(values: Floats, vectors: Floats, moments: Floats, rows: float) -> Floats:
    """Ridge regression on a group, averaged over its sizes and over its being absent."""
    values, turned = values.clip(0), vectors.T @ moments
    variances = _SIZES[:, None] ** 2 * rows / max(values.sum(), 1e-12)
    gains = variances / (1 + variances * values)
    evidence = 0.5 * (gains * turned**2 - np.log1p(variances * values)).sum(1)
    chances = _chances(evidence + np.log(_GROUP / (1 - _GROUP) * _SIZE_PRIOR))
    return vectors @ (chances @ gains * turned)


def _chances(log_odds: Floats) -> Floats:
    """Of each alternative, given its log odds against there being no effect."""
    peak = max(log_odds.max(), 0.0)
    odds = np.exp(log_odds - peak)
    return odds / (odds.sum() + np.exp(-peak))
