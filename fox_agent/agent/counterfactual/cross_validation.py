"""Blocked cross-validation over time, and shrinkage factors from the out-of-fold forecasts.

Each member of the ensemble holds out one fold. `times` is (rows,): each row's time, counted from 0.
"""

import numpy as np
import torch
from torch import Tensor

_BLOCKS_PER_MEMBER = 16
# The regression is already shrunk by its prior, so its slope has the prior N(1, 1/9).
_PRIOR_PRECISION, _MAX_SLOPE = 9.0, 1.25
# A network's factor is 0 until its out-of-fold slope is this many standard errors.
_MIN_T_STATISTIC = 3.0


def assign_folds(times: Tensor, members: int, seed: int) -> Tensor:
    """Assign blocks of time to folds in turn. Neighbouring rows are too correlated to be split."""
    length = max((int(times.max()) + 1) // (members * _BLOCKS_PER_MEMBER), 1)
    return (times + int(np.random.default_rng(seed).integers(length))) // length % members


def out_of_fold(by_member: Tensor, folds: Tensor) -> Tensor:
    """From (members, rows, ...), select for each row the member that held it out."""
    return by_member[folds, torch.arange(len(folds), device=folds.device)]


def regression_shrinkage(forecasts: Tensor, outcomes: Tensor) -> Tensor:
    """Return the posterior slope of outcomes, with unit noise, on out-of-fold forecasts."""
    xy, xx = (forecasts * outcomes).sum(), forecasts.square().sum()
    return ((xy + _PRIOR_PRECISION) / (xx + _PRIOR_PRECISION)).clamp(0, _MAX_SLOPE)


def network_shrinkage(forecasts: Tensor, outcomes: Tensor, times: Tensor) -> Tensor:
    """Return the out-of-fold slope, shrunk to 0 unless significant, clustering errors by time."""
    products = sum_by_time((forecasts * outcomes).sum(1, keepdim=True).cpu(), times)
    xy, xx = products.sum(), forecasts.square().sum().clamp(min=1e-12).cpu()
    factor = 1 - _MIN_T_STATISTIC**2 * products.square().sum() / xy.square().clamp(min=1e-12)
    return (xy / xx).clamp(0, 1) * factor.clamp(min=0)


def sum_by_time(values: Tensor, times: Tensor) -> Tensor:
    """Sum (rows, columns) over the rows of each time."""
    return values.new_zeros(int(times.max()) + 1, values.shape[1]).index_add_(0, times, values)
