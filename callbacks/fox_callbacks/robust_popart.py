"""The callback that keeps a network's units in step with its targets."""

import math
from typing import Any, Literal

from torch import nn

from fox_callbacks.driver import Fitter
from fox_callbacks.normalizer import Normalizer
from fox_callbacks.quantiles import ROUNDING, median_and_spread


class RobustPopArt(Fitter[Normalizer]):
    """Sorts the values that each `Normalizer` was fed, and sets its center and scale.

    It acts before the first batch that has values to go by, and then before each epoch's first
    batch. The normaliser rescales its outputs, so predictions in raw units do not change.
    The one batch that brings the first values was not normalised, so its gradients are zeroed.

    Args:
        statistics: "robust" is the median and the interquartile range of the latest values.
            "welford" is the running mean and standard deviation of all of them.
    """

    _part_type = Normalizer
    _how_to_add = (
        "`self.normalizer = Normalizer(last_layer)`, and feed it with "
        "`self.normalizer.observe(targets)`"
    )

    def __init__(self, statistics: Literal["robust", "welford"] = "robust") -> None:
        if statistics not in ("robust", "welford"):
            raise ValueError(f'statistics must be "robust" or "welford", not {statistics!r}.')
        self.statistics = statistics

    def _is_ready(self, part: Normalizer) -> bool:
        return bool(part.fitted)

    def on_after_backward(self, trainer: Any, pl_module: nn.Module) -> None:
        # A gradient of raw targets would wreck the weights, or Adam's moments for a long time.
        # Zeros and not None, since a gradient scaler refuses a step with no gradients.
        if self._waiting and any(
            part.pool.has_scale() for part in self._parts(pl_module).values() if not part.fitted
        ):
            pl_module.zero_grad(set_to_none=False)

    def fit(self, part: Normalizer) -> None:
        """Set one normaliser's statistics now. Nothing but zeros leaves them as they are."""
        if self.statistics == "welford":
            center, scale = _running_mean_and_deviation(part)
        else:
            (ordered,) = part.pool.sorted_columns(part.scale.device)
            center, scale = median_and_spread(ordered) if len(ordered) else (0.0, 0.0)
        if scale > 0:
            part.set_statistics(center, scale)


def _running_mean_and_deviation(normalizer: Normalizer) -> tuple[float, float]:
    """Welford's update, for a batch at a time (Chan et al. 1979)."""
    new = normalizer.pool.take_unread().cpu().double()
    count, (mean, deviation) = int(normalizer.count), normalizer.moments.tolist()
    if len(new):
        share, gap = len(new) / (count + len(new)), float(new.mean()) - mean
        within = (1 - share) * deviation**2 + share * float(new.var(correction=0))
        mean, deviation = mean + share * gap, math.sqrt(within + share * (1 - share) * gap**2)
        normalizer.count += len(new)
        normalizer.moments.copy_(new.new_tensor([mean, deviation]))
    return mean, deviation if deviation > ROUNDING * abs(mean) else abs(mean)
