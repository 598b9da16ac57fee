"""Which member holds out which rows, and how far those rows bear its forecasts out."""

import numpy as np
import torch
from torch import Tensor

_BLOCKS = 16  # for each member
# The regression has shrunk itself already, so its slope starts at 1, give or take a third.
_PRIOR_PRECISION, _STEEPEST = 9.0, 1.25
# A network is given no say until its held-out gain is this many standard errors.
_EVIDENCE = 3.0


def folds_of(moments: Tensor, members: int, seed: int) -> Tensor:
    """Blocks of time, dealt in turn. Neighbouring rows are too alike to test one another."""
    length = max((int(moments.max()) + 1) // (members * _BLOCKS), 1)
    return (moments + int(np.random.default_rng(seed).integers(length))) // length % members


def out_of_fold(by_member: Tensor, folds: Tensor) -> Tensor:
    """From (members, rows, ...), each row's entry of the member that held it out."""
    return by_member[folds, torch.arange(len(folds), device=folds.device)]


def regression_trust(forecasts: Tensor, outcomes: Tensor) -> Tensor:
    """The slope of outcomes, whose noise has variance 1, on held-out forecasts."""
    agreement, size = (forecasts * outcomes).sum(), forecasts.square().sum()
    return ((agreement + _PRIOR_PRECISION) / (size + _PRIOR_PRECISION)).clamp(0, _STEEPEST)


def network_trust(forecasts: Tensor, outcomes: Tensor, moments: Tensor) -> Tensor:
    """That slope, shrunk to nothing unless it is well clear of chance. A time counts once."""
    products = totals((forecasts * outcomes).sum(1, keepdim=True).cpu(), moments)
    agreement, size = products.sum(), forecasts.square().sum().clamp(min=1e-12).cpu()
    kept = 1 - _EVIDENCE**2 * products.square().sum() / agreement.square().clamp(min=1e-12)
    return (agreement / size).clamp(0, 1) * kept.clamp(min=0)


def totals(values: Tensor, moments: Tensor) -> Tensor:
    """(rows, columns) added up over each time."""
    return values.new_zeros(int(moments.max()) + 1, values.shape[1]).index_add_(0, moments, values)
