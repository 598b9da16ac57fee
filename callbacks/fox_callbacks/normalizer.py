"""The units in which a network predicts."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fox_callbacks.pool import Pool


class Rescalable(Protocol):
    def rescale(self, gain: float, offset: float) -> None:
        """Turn each normalised value x that this object holds or gives into gain * x + offset."""


class Normalizer(nn.Module):
    """Maps values to `(value - shift) / scale` and back. `RobustPopArt` sets the statistics.

    Args:
        *outputs: What must keep its meaning when the statistics move (van Hasselt et al. 2016):
            a last `nn.Linear`, or anything with a method `rescale(gain, offset)`.
        gamma: If the network predicts discounted sums of the observed values, the discount.
            The shift is then `center / (1 - gamma)`, and 0 for a gamma of 1.
        window: How many of the latest observed values the statistics come from.
    """

    center: Tensor
    scale: Tensor
    fitted: Tensor
    count: Tensor
    moments: Tensor

    def __init__(
        self, *outputs: nn.Linear | Rescalable, gamma: float = 0.0, window: int = 65_536
    ) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, not {gamma}.")
        self.horizon = 1 / (1 - gamma) if gamma < 1 else 0.0
        self._outputs: list[Any] = []  # a plain list: these belong to their own parents
        self.pool = Pool(window)
        self.register_buffer("center", torch.tensor(0.0))
        self.register_buffer("scale", torch.tensor(1.0))
        self.register_buffer("fitted", torch.tensor(0))  # weight averaging fails on a bool
        # For running statistics alone: how many values were read, their mean and deviation.
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("moments", torch.zeros(2))
        for output in outputs:
            self.preserve(output)

    def preserve(self, output: nn.Linear | Rescalable) -> None:
        """Add to the outputs that keep their meaning when the statistics move."""
        if not hasattr(output, "rescale"):
            if not isinstance(output, nn.Linear):
                raise TypeError(
                    "Normalizer can preserve an nn.Linear or an object with a method "
                    f"rescale(gain, offset), not a {type(output).__name__}. Pass the last layer."
                )
            if output.bias is None:
                raise ValueError("A layer needs a bias to follow a shift: use bias=True.")
        self._outputs.append(output)

    @property
    def shift(self) -> Tensor:
        return self.center * self.horizon

    def observe(self, values: Tensor) -> None:
        """Feed raw values, of any shape, for the next fit. In eval mode they are ignored."""
        if self.training:
            self.pool.add(torch.as_tensor(values).reshape(-1, 1))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.shift) / self.scale

    def denormalize(self, values: Tensor) -> Tensor:
        return values * self.scale + self.shift

    @torch.no_grad()
    def set_statistics(self, center: float, scale: float) -> None:
        """Change the statistics in place, and rescale the outputs to match.

        The first call leaves the outputs alone, apart from atoms that were placed from data:
        an untrained network is already of the right size in normalised units.
        """
        if not (math.isfinite(center) and 0 < scale < math.inf):
            raise ValueError(f"Need a finite center and a scale above 0, not {center}, {scale}.")
        old_shift, old_scale, first = float(self.shift), float(self.scale), not self.fitted
        self.center.fill_(center)
        self.scale.fill_(scale)
        self.fitted.fill_(1)
        gain = old_scale / float(self.scale)
        offset = (old_shift - float(self.shift)) / float(self.scale)
        for output in self._outputs:
            if first and not getattr(output, "placed", False):
                continue
            if hasattr(output, "rescale"):
                output.rescale(gain, offset)
            else:
                output.weight.mul_(gain)
                output.bias.mul_(gain).add_(offset)
