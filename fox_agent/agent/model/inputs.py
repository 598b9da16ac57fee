"""Turns stored observations into a network's inputs, once for both networks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.spaces.layout import Leaf, ObservationLayout

Floats = NDArray[np.float64]

CLIP = 10.0  # standard deviations


class Standardizer(nn.Module):
    """Flattens vectors, and standardises them by the mean and deviation of all seen so far."""

    count: Tensor
    mean: Tensor
    deviation: Tensor
    gain: Tensor

    def __init__(self, leaf: Leaf, enabled: bool) -> None:
        super().__init__()
        self.width = math.prod(leaf.shape)
        self.enabled = enabled
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("deviation", torch.zeros(self.width))
        self.register_buffer("gain", torch.ones(self.width))

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(-1, self.width)
        if not self.enabled:
            return values
        return ((values - self.mean) * self.gain).clamp_(-CLIP, CLIP)

    def moments(self, values: NDArray[Any]) -> tuple[int, Floats, Floats]:
        """The count, mean and variance of some observations, for `merge`."""
        rows = values.reshape(-1, self.width).astype(np.float64)
        return len(rows), rows.mean(0), rows.var(0)

    def merge(self, count: int, new_mean: Floats, new_variance: Floats) -> None:
        mean, deviation = self.mean.cpu().numpy(), self.deviation.cpu().numpy().astype(np.float64)
        share, gap = count / (int(self.count) + count), new_mean - mean
        variance = (1 - share) * (deviation**2 + share * gap**2) + share * new_variance
        mean, deviation = mean + share * gap, np.sqrt(variance)
        # An entry that has only varied by rounding is left unscaled.
        varies = deviation > 1e-7 * np.abs(mean) + 1e-30
        self.count += count
        self.mean.copy_(torch.from_numpy(mean))
        self.deviation.copy_(torch.from_numpy(deviation))
        self.gain.copy_(torch.from_numpy(1 / np.where(varies, deviation, 1.0)))


class OneHot(nn.Module):
    """Each discrete entry as a one-hot vector, side by side."""

    offsets: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.width = sum(leaf.sizes)
        offsets = np.cumsum((0, *leaf.sizes[:-1])) - leaf.starts
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        columns = values.reshape(-1, len(self.offsets)) + self.offsets
        zeros = torch.zeros(columns.shape[0], self.width, device=values.device)
        return zeros.scatter_(1, columns, 1.0)


class Picture(nn.Module):
    """Images as (batch, channels, height, width), with values of at most 1."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.peak = leaf.peak
        shape = leaf.shape
        self.channels_last = len(shape) > 2 and _channels_are_last(*shape[-3:])
        self.sides = shape[-3:-1] if self.channels_last else shape[-2:]
        self.channels = math.prod(shape) // math.prod(self.sides)

    def forward(self, values: Tensor) -> Tensor:
        if self.channels_last:
            values = values.movedim(-1, -3)
        return values.reshape(-1, self.channels, *self.sides) / self.peak


def _channels_are_last(first: int, middle: int, last: int) -> bool:
    """A square picture's sides are the equal pair; otherwise the channels are the shorter end."""
    return first == middle or (middle != last and last < first)


class Inputs(nn.Module):
    """Gives a list of tensors, one for each leaf. If `raw`, for a user's encoder, it gives the
    observations in their own structure and shape instead, with images as floats of at most 1."""

    def __init__(self, layout: ObservationLayout, *, normalize: bool, raw: bool) -> None:
        super().__init__()
        self._layout = layout
        self._raw = raw
        self.parts = nn.ModuleDict()
        for name, leaf in () if raw else layout.leaves.items():
            if leaf.kind == "vector":
                self.parts[name] = Standardizer(leaf, normalize)
            else:
                self.parts[name] = Picture(leaf) if leaf.kind == "image" else OneHot(leaf)

    @property
    def standardizers(self) -> dict[str, Standardizer]:
        parts = self.parts.items()
        return {name: p for name, p in parts if isinstance(p, Standardizer) and p.enabled}

    def forward(self, fields: Mapping[str, Tensor]) -> Any:
        if not self._raw:
            return [part(fields[name]) for name, part in self.parts.items()]
        return self._layout.nest(
            {
                name: fields[name] / leaf.peak if leaf.kind == "image" else fields[name]
                for name, leaf in self._layout.leaves.items()
            }
        )
