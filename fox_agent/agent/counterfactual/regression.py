"""Sparse Bayesian regression for weak signals, cross-fitted over the members' folds.

`build_candidates` lists the possible terms, which are products of two basis functions. `fit_terms`
shortlists them by marginal evidence, and `posterior_mean` fits a sum of single effects and group
effects, each of which may be absent.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.counterfactual.cross_validation import sum_by_time
from fox_agent.agent.counterfactual.model import BasisFunctions, SparseRegression

_MAX_CORRELATION = 0.95
_CHUNK = 512
_SHORTLIST = 96  # products that each member nominates
# With fewer nonzero rows than this, a term's statistic is far from normal.
_MIN_NONZERO_ROWS = 20

# An input with at most this many values, such as the half-hour of day, gets their indicators.
_MAX_LEVELS, _MAX_TOTAL_LEVELS = 48, 512
_STEP_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_TAIL_QUANTILES = (0.025, 0.1)
# The prior mass of each kind of term, split equally within it: an input, another function of one
# input, an input times a basis function, and a sign times a basis function.
_KIND_PRIOR = (0.4, 0.2, 0.3, 0.1)

_BasisRow = tuple[int, float, float, float, float, float]

Floats = NDArray[np.float64]

_SINGLE_EFFECTS, _MAX_SWEEPS = 8, 20
# The prior on an effect's size: its standard deviation over the noise's, and their probabilities.
_EFFECT_SIZES = np.array([0.02, 0.04, 0.08, 0.16, 0.5, 2.0])
_SIZE_PRIOR = np.array([0.2, 0.3, 0.3, 0.1, 0.05, 0.05])
# The prior probability that a single effect is present, and that a group effect is.
_SINGLE_PRIOR, _GROUP_PRIOR = 0.2, 0.2


class Candidates(NamedTuple):
    """The possible terms: one of the first `len(prior)` basis functions times any of them.

    Attributes:
        basis: The basis functions. Function 0 is the constant 1.
        prior: (left functions, functions) the probability that a single effect is this term.
        groups: Functions that may all have small effects: the inputs, and each discrete input's
            indicators.
    """

    basis: BasisFunctions
    prior: Tensor
    groups: list[list[int]]


class SharedNoise(NamedTuple):
    """Equicorrelated noise among the rows of one time, for generalised least squares.

    Attributes:
        times: (rows,) each row's time, counted from 0.
        correlation: Of the noise of two rows at the same time.
    """

    times: Tensor
    correlation: float

    @classmethod
    def estimate(cls, times: Tensor, errors: Tensor) -> "SharedNoise":
        """Estimate the correlation from (rows, outputs) residuals."""
        counts, errors = times.bincount(), errors.double() - errors.mean(0)
        pairs, squares = float((counts * (counts - 1)).sum()), float(errors.square().sum())
        if not pairs or not squares:
            return cls(times, 0.0)
        products = float(sum_by_time(errors, times).square().sum()) - squares
        return cls(times, min(max(products / pairs * len(errors) / squares, 0.0), _MAX_CORRELATION))

    def whiten(self, values: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Decorrelate the noise in the `values` of `rows`, keeping its variance."""
        if not self.correlation:
            return values
        _, times, counts = self.times[rows].unique(return_inverse=True, return_counts=True)
        kept = ((1 - self.correlation) / (1 + (counts - 1) * self.correlation)).sqrt()
        common = sum_by_time(values, times) * ((1 - kept) / counts).unsqueeze(1)
        return (values - common[times]) / (1 - self.correlation) ** 0.5

    def split(self, rows: Tensor, size: int) -> tuple[Tensor, ...]:
        """Split `rows` into chunks of about `size`, keeping the rows of each time together."""
        if not self.correlation:
            return rows.split(size)
        times, order = self.times[rows].sort(stable=True)
        firsts = torch.searchsorted(times, times[::size].contiguous())
        return rows[order].tensor_split(firsts.unique()[1:])


def fit_terms(
    terms: SparseRegression,
    candidates: Candidates,
    inputs: Tensor,
    y: Tensor,
    row_scales: Tensor,
    folds: Tensor,
    shared: SharedNoise | None = None,
) -> None:
    """Fit `y = row_scales * terms(inputs) + noise`, where the noise has variance 1.

    Each member is fitted on the rows that it does not hold out.

    Args:
        terms: The model to fit.
        candidates: The terms that it may have.
        inputs: (rows, inputs).
        y: (rows, outputs).
        row_scales: (rows,), near 1.
        folds: (rows,) the member that holds each row out, or -1 for an unused row.
        shared: The correlation of the noise within a time, if any.
    """
    basis, prior, groups = candidates
    members, max_terms, _ = terms.coefficients.shape
    grouped = [index for group in groups for index in group]  # each is the constant times itself
    # The whitened view reveals cross-sectional effects, which the common noise would hide.
    views = [y, shared.whiten(shared.whiten(y))] if shared and shared.correlation else [y]
    best = _shortlist(candidates, inputs, torch.stack(views), row_scales, folds, members)
    chosen = torch.tensor(list(dict.fromkeys(grouped + best)))
    first, second = basis.select(chosen // prior.shape[1]), basis.select(chosen % prior.shape[1])

    xx_by_fold = torch.zeros(members, len(chosen), len(chosen), dtype=torch.float64)
    xy_by_fold = torch.zeros(members, y.shape[1], len(chosen), dtype=torch.float64)
    for fold, rows in _chunks(folds, members, shared):
        x = inputs[rows].T.contiguous()
        values, outcomes = first.evaluate(x) * second.evaluate(x) * row_scales[rows], y[rows]
        if shared:
            values, outcomes = shared.whiten(values.T, rows).T, shared.whiten(outcomes, rows)
        xx_by_fold[fold] += values @ values.T
        xy_by_fold[fold] += (values @ outcomes).T
    xx, xy = _leave_one_fold_out(xx_by_fold).numpy(), _leave_one_fold_out(xy_by_fold).numpy()
    counts = _leave_one_fold_out(folds[folds >= 0].bincount(minlength=members)).tolist()
    sizes = xx.diagonal(axis1=1, axis2=2)
    probs = prior.flatten()[chosen].double().numpy() * (sizes >= _MIN_NONZERO_ROWS)
    group_ranges = [range(*ends) for ends in pairwise(accumulate(map(len, groups), initial=0))]
    solved = np.array(
        [
            [posterior_mean(xx[m], each, counts[m], probs[m], group_ranges) for each in xy[m]]
            for m in range(members)
        ]
    )
    kept = torch.from_numpy((solved**2 * sizes[:, None]).sum((0, 1))).argsort(descending=True)
    kept = kept[:max_terms]
    terms.set(first.select(kept), second.select(kept), torch.from_numpy(solved).mT[:, kept])


def _shortlist(
    candidates: Candidates,
    inputs: Tensor,
    views: Tensor,
    row_scales: Tensor,
    folds: Tensor,
    members: int,
) -> list[int]:
    """Return the flat indices of the terms with the most evidence, for each member and view.

    `views` is (views, rows, outputs).
    """
    basis, prior, _ = candidates
    xy = torch.zeros(members, len(views), views.shape[2], *prior.shape)
    norms = torch.zeros(members, 1, *prior.shape)
    for fold, rows in _chunks(folds, members):
        values = basis.evaluate(inputs[rows].T.contiguous())
        left = values[: len(prior)] * row_scales[rows]
        xy[fold] += (left * views[:, rows].mT.unsqueeze(2)) @ values.T
        norms[fold] += left.square() @ values.square().T
    variances = _leave_one_fold_out(norms).clamp(min=_MIN_NONZERO_ROWS)
    evidence = (_leave_one_fold_out(xy).square().amax(2) / variances / 2 + prior.log()).flatten(2)
    return evidence.topk(min(_SHORTLIST, prior.numel())).indices.flatten().tolist()


def _chunks(
    folds: Tensor, members: int, shared: SharedNoise | None = None
) -> Iterator[tuple[int, Tensor]]:
    for fold in range(members):
        own = (folds == fold).nonzero().flatten()
        for rows in shared.split(own, _CHUNK) if shared else own.split(_CHUNK):
            yield fold, rows


def _leave_one_fold_out(by_fold: Tensor) -> Tensor:
    """Turn each fold's sums into the sums over all other folds."""
    return by_fold.sum(0) - by_fold


def build_candidates(inputs: Tensor) -> Candidates:
    """Build the candidates for standardised (rows, inputs), with thresholds at their quantiles."""
    columns = {j: x for j, x in enumerate(np.sort(inputs.numpy().T)) if x[0] < x[-1]}
    table: list[_BasisRow] = [(0, 0.0, 0.0, 0.0, 1.0, 1.0)]
    table += [(j, 1.0, 0.0, 0.0, 0.0, 0.0) for j in columns]
    linear = slice(1, len(table))
    table += [(j, 0.0, _threshold(x, 0.5), math.inf, 1.0, -1.0) for j, x in columns.items()]
    signs = slice(linear.stop, len(table))
    groups = [[0], list(range(linear.start, linear.stop))]
    for j, x in columns.items():
        levels = np.unique(x)
        if 2 < len(levels) <= _MAX_LEVELS and sum(map(len, groups[2:])) < _MAX_TOTAL_LEVELS:
            edges = [-math.inf, *(levels[1:] + levels[:-1]) / 2, math.inf]
            groups.append(list(range(len(table), len(table) + len(levels))))
            table += [(j, 0.0, edges[n], edges[n + 1], 1.0, 0.0) for n in range(len(levels))]
        table += _step_functions(j, x)

    prior = torch.zeros(signs.stop, len(table))
    kinds = (
        prior[:1, linear],
        prior[:1, linear.stop :],
        prior[linear, 1:],
        prior[signs, signs.start :],
    )
    for kind, share in zip(kinds, _KIND_PRIOR, strict=True):
        kind.fill_(share / max(kind.numel(), 1))
    prior[1:, : signs.stop] = prior[1:, : signs.stop].triu(1) * 2  # count each pair once
    column, *rest = zip(*table, strict=True)
    basis = BasisFunctions(torch.tensor(column), *(torch.tensor(each).float() for each in rest))
    return Candidates(basis, prior, [group for group in groups if group])


def _step_functions(column: int, values: np.ndarray) -> list[_BasisRow]:
    """Return the indicators of above and below each threshold, their signs, and tail indicators."""
    rows: list[_BasisRow] = []
    for cut in {_threshold(values, share) for share in _STEP_QUANTILES}:
        rows += [(column, 0.0, cut, math.inf, *sides) for sides in ((1.0, 0.0), (0.0, 1.0))]
        if cut != _threshold(values, 0.5):
            rows.append((column, 0.0, cut, math.inf, 1.0, -1.0))
    tails = {
        (_threshold(values, share), _threshold(values, 1 - share)) for share in _TAIL_QUANTILES
    }
    return rows + [(column, 0.0, low, high, 0.0, 1.0) for low, high in tails if low < high]


def _threshold(values: np.ndarray, share: float) -> float:
    """Return a threshold near a quantile of sorted values, midway between two distinct ones."""
    at = values[int(share * (len(values) - 1))]
    above = values.searchsorted(at, "left" if at == values[-1] else "right")
    return float(values[above - 1] + values[above]) / 2


def posterior_mean(
    gram: Floats, xy: Floats, rows: float, prior: Floats, groups: Sequence[Sequence[int]]
) -> Floats:
    """Return the coefficients' posterior mean, by coordinate ascent on one effect at a time.

    Args:
        gram: `X.T @ X`.
        xy: `X.T @ y`, where the noise of `y` has variance 1.
        rows: The number of rows in `X`.
        prior: The probability that a single effect is each term.
        groups: The terms of each group.
    """
    norms = gram.diagonal().clip(1e-12)
    # The variance of a term's z-statistic, at each effect size.
    variance = 1 + rows * _EFFECT_SIZES[:, None] ** 2
    with np.errstate(divide="ignore"):
        log_odds = np.log(
            _SINGLE_PRIOR / (1 - _SINGLE_PRIOR) * _SIZE_PRIOR[:, None] * prior / np.sqrt(variance)
        )
    bases = [np.linalg.eigh(gram[np.ix_(group, group)]) for group in groups]
    effects = np.zeros((_SINGLE_EFFECTS + len(groups), len(xy)))
    residual = xy.copy()  # `X.T @` the residual of all effects
    # The first group is the constant. It goes first, or step functions would share out a drift.
    order = sorted(range(len(effects)), key=lambda number: number != _SINGLE_EFFECTS)
    for _ in range(_MAX_SWEEPS):
        moved = 0.0
        for number in order:
            effect = effects[number]
            partial = residual + gram @ effect
            new = np.zeros_like(effect)
            if number < _SINGLE_EFFECTS:
                shrinkage = 1 - 1 / variance
                probs = _posterior_probabilities(log_odds + 0.5 * shrinkage * partial**2 / norms)
                new = (probs * shrinkage).sum(0) * partial / norms
            else:
                group = groups[number - _SINGLE_EFFECTS]
                new[group] = _ridge(*bases[number - _SINGLE_EFFECTS], partial[group], rows)
            residual = partial - gram @ new
            moved += (new - effect) ** 2 @ norms
            effect[:] = new
        if moved < 1e-3:
            break
    return effects.sum(0)


def _ridge(eigenvalues: Floats, eigenvectors: Floats, xy: Floats, rows: float) -> Floats:
    """Return a group's ridge coefficients, averaged over the effect sizes and its absence."""
    eigenvalues, rotated = eigenvalues.clip(0), eigenvectors.T @ xy
    variances = _EFFECT_SIZES[:, None] ** 2 * rows / max(eigenvalues.sum(), 1e-12)
    gains = variances / (1 + variances * eigenvalues)
    evidence = 0.5 * (gains * rotated**2 - np.log1p(variances * eigenvalues)).sum(1)
    probs = _posterior_probabilities(
        evidence + np.log(_GROUP_PRIOR / (1 - _GROUP_PRIOR) * _SIZE_PRIOR)
    )
    return eigenvectors @ (probs @ gains * rotated)


def _posterior_probabilities(log_odds: Floats) -> Floats:
    """Return each alternative's probability, from its log odds against there being no effect."""
    largest = max(log_odds.max(), 0.0)
    odds = np.exp(log_odds - largest)
    return odds / (odds.sum() + np.exp(-largest))
