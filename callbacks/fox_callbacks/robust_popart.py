"""PopArt (van Hasselt et al. 2016) with the median and interquartile range as statistics."""

import math
import warnings
from typing import Any, Literal
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from fox_callbacks.base import RefitCallback
from fox_callbacks.normalizer import Normalizer
from fox_callbacks.quantiles import ROUNDING, median_and_spread
from fox_kernels import sort

# Columns that differ by this factor differ by about 1,000 in a squared loss.
_MISMATCH = 30
_FEWEST_TO_COMPARE = 16
_WARNED: "WeakSet[Normalizer]" = WeakSet()


class RobustPopArt(RefitCallback[Normalizer]):
    """Sorts the values that each `Normalizer` was fed, and sets its center and scale.

    It acts as soon as values have been observed, and then before each epoch's first
    batch. The normaliser rescales its outputs, so predictions in raw units do not change.
    The one batch that brings a column's first values was not normalised, so its gradients are
    zeroed.

    Args:
        statistics: "robust" is the median and the interquartile range of the latest values.
            "welford" is the running mean and standard deviation of all of them.
    """

    _module_type = Normalizer
    _how_to_add = (
        "`self.normalizer = Normalizer(last_layer)`, and feed it with "
        "`self.normalizer.observe(targets)`"
    )

    def __init__(self, statistics: Literal["robust", "welford"] = "robust") -> None:
        if statistics not in ("robust", "welford"):
            raise ValueError(f'statistics must be "robust" or "welford", not {statistics!r}.')
        self.statistics = statistics

    def _is_ready(self, normalizer: Normalizer) -> bool:
        return bool(normalizer.fitted.all())

    def _is_due(self, normalizer: Normalizer) -> bool:
        # A column that stays at zero must not have the others sorted before every batch.
        return not normalizer.fitted.any() or _holds_first_values(normalizer)

    def on_after_backward(self, trainer: Any, pl_module: nn.Module) -> None:
        # A gradient of raw targets would wreck the weights, or Adam's moments for a long time.
        # Zeros and not None, since a gradient scaler refuses a step with no gradients.
        if self._waiting and any(map(_holds_first_values, self._submodules(pl_module).values())):
            pl_module.zero_grad(set_to_none=False)

    def fit(self, normalizer: Normalizer) -> None:
        """Set one normaliser's statistics now. A column of nothing but zeros keeps its own."""
        if self.statistics == "welford":
            found = _running_means_and_deviations(normalizer)
        else:
            columns = normalizer.pool.sorted_columns(normalizer.scale.device)
            found = [median_and_spread(column) if len(column) else (0.0, 0.0) for column in columns]
        center, scale = np.array(found).T
        if (scale > 0).any():
            normalizer.set_statistics(center, scale, where=scale > 0)
            _warn_of_mismatched_columns(normalizer)


def _holds_first_values(normalizer: Normalizer) -> bool:
    unfitted = normalizer.fitted.view(-1) == 0
    return bool(unfitted.any()) and normalizer.pool.has_scale(unfitted)


def _running_means_and_deviations(normalizer: Normalizer) -> list[tuple[float, float]]:
    """Welford's update of each column, for a batch at a time (Chan et al. 1979)."""
    counts, moments = normalizer.count.view(-1), normalizer.moments.view(2, -1)
    found = []
    for column, values in enumerate(normalizer.pool.take_unread()):
        new = values.cpu().double()
        count, (mean, deviation) = int(counts[column]), moments[:, column].tolist()
        if len(new):
            share, gap = len(new) / (count + len(new)), float(new.mean()) - mean
            within = (1 - share) * deviation**2 + share * float(new.var(correction=0))
            mean, deviation = mean + share * gap, math.sqrt(within + share * (1 - share) * gap**2)
            counts[column] += len(new)
            moments[:, column].copy_(torch.tensor([mean, deviation], dtype=torch.float64))
        found.append((mean, deviation if deviation > ROUNDING * abs(mean) else abs(mean)))
    return found


def _warn_of_mismatched_columns(normalizer: Normalizer) -> None:
    """Warn, once, if columns that share one center and scale differ much in either."""
    if normalizer in _WARNED:
        return
    columns = normalizer.pooled_columns()
    found = [
        median_and_spread(sort(column))
        for column in columns
        if len(column) >= _FEWEST_TO_COMPARE and column.any()
    ]
    if len(found) < 2:
        return
    medians, spreads = np.array(found).T
    if max(spreads.max(), np.ptp(medians)) > _MISMATCH * spreads.min():
        _WARNED.add(normalizer)
        warnings.warn(
            f"A Normalizer has one center and scale for {len(columns)} columns whose medians run "
            f"from {medians.min():.3g} to {medians.max():.3g}, and their spreads from "
            f"{spreads.min():.3g} to {spreads.max():.3g}. The narrow ones will be learned badly. "
            f"Use Normalizer(..., columns={len(columns)}). If one scale is meant, observe "
            "values.flatten().",
            stacklevel=3,
        )
