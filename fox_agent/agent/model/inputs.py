"""Observation preprocessing, shared by the online and target networks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import (
    MEMORY,
    Fields,
    Leaf,
    ObservationLayout,
    concatenate_fields,
)

Floats = NDArray[np.float64]

CLIP = 10.0  # standard deviations
_MIN_WINDOW = 10_000  # observations


class Standardizer(nn.Module):
    """Flattens vectors, and standardises them by their running mean and standard deviation.

    A `history` of vectors becomes their successive differences, followed by the latest vector. The
    differences are often tiny beside the values, so they get their own statistics.

    Attributes:
        gain: 1 / `deviation`, or 1 for an entry that has not varied.
    """

    count: Tensor
    mean: Tensor
    deviation: Tensor
    gain: Tensor

    def __init__(self, leaf: Leaf, enabled: bool, history: int = 1) -> None:
        super().__init__()
        self.width = math.prod(leaf.shape)
        self.stride = self.width // history if enabled and history > 1 else 0
        self.enabled = enabled
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("deviation", torch.zeros(self.width))
        self.register_buffer("gain", torch.ones(self.width))

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(-1, self.width)
        if not self.enabled:
            return values
        return ((self._differences(values) - self.mean) * self.gain).clamp_(-CLIP, CLIP)

    def _differences(self, rows: Tensor) -> Tensor:
        stride = self.stride
        return (
            torch.cat([rows[:, stride:] - rows[:, :-stride], rows[:, -stride:]], 1)
            if stride
            else rows
        )

    def differences(self, values: NDArray[Any]) -> NDArray[Any]:
        """Like `_differences`, in NumPy for the fused path."""
        rows, stride = values.reshape(-1, self.width), self.stride
        return (
            np.hstack([rows[:, stride:] - rows[:, :-stride], rows[:, -stride:]]) if stride else rows
        )

    def moments(self, values: Tensor) -> tuple[int, Floats, Floats]:
        """Return the count, mean and variance of clipped observations, for `merge`."""
        rows = self._differences(values.reshape(-1, self.width)).to(torch.float64, copy=True)
        rows.clamp_(*torch.from_numpy(np.stack(self._clip_bounds(rows))).to(rows.device))
        mean = rows.mean(0)
        return len(rows), mean.cpu().numpy(), rows.sub_(mean).square_().mean(0).cpu().numpy()

    def _clip_bounds(self, rows: Tensor) -> tuple[Floats, Floats]:
        """Return the bounds that clip values for the statistics, as they are for the network.

        Outliers in under 1 / CLIP ** 2 of the rows then cannot raise the deviation far, while a
        real change of scale raises it geometrically. An entry that has not varied yet has no
        deviation, and uses the median and interquartile range of `rows`.
        """
        center, gain = self.mean.cpu().numpy(), self.gain.cpu().numpy()
        radius = CLIP / gain.astype(np.float64)
        if (new := ~_varies(center, self.deviation.cpu().numpy())).any():
            columns = rows[:, torch.from_numpy(new)]
            ranks = [1 + round(level * (len(rows) - 1)) for level in (0.25, 0.5, 0.75)]
            quartiles = torch.stack([columns.kthvalue(rank, 0).values for rank in ranks])
            low, median, high = quartiles.cpu().numpy()
            center = center.astype(np.float64)
            center[new], radius[new] = median, CLIP * np.where(high > low, high - low, 1.0)
        return center - radius, center + radius

    def merge(self, count: int, new_mean: Floats, new_variance: Floats, window: float) -> None:
        """Merge new moments into the statistics, whose weight is at most `window` observations."""
        mean, deviation = self.mean.cpu().numpy(), self.deviation.cpu().numpy().astype(np.float64)
        weight, delta = count / (min(int(self.count), window) + count), new_mean - mean
        variance = (1 - weight) * (deviation**2 + weight * delta**2) + weight * new_variance
        mean, deviation = mean + weight * delta, np.sqrt(variance)
        varies = _varies(mean, deviation)
        self.count += count
        self.mean.copy_(torch.from_numpy(mean))
        self.deviation.copy_(torch.from_numpy(deviation))
        self.gain.copy_(torch.from_numpy(1 / np.where(varies, deviation, 1.0)))


def _varies(mean: NDArray[Any], deviation: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which entries vary by more than rounding error. The others are left unscaled."""
    return deviation > 1e-7 * np.abs(mean) + 1e-30


class DiscreteIndexer(nn.Module):
    """Maps each discrete entry to the index of its one-hot column, for `LookupLinear`."""

    offsets: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.width = sum(leaf.sizes)
        offsets = np.cumsum((0, *leaf.sizes[:-1])) - leaf.starts
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values.reshape(-1, len(self.offsets)) + self.offsets).float()


class ImageScaler(nn.Module):
    """Reshapes images to (batch, channels, height, width), and scales them to about 1 at most.

    Attributes:
        seen: For uint8 images, each channel's largest value so far, or 0 to use the space's bound.
    """

    seen: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.peak = leaf.peak
        shape = leaf.shape
        self.channels_last = len(shape) > 2 and _channels_are_last(*shape[-3:])
        self.sides = shape[-3:-1] if self.channels_last else shape[-2:]
        self.channels = math.prod(shape) // math.prod(self.sides)
        self.is_uint8 = leaf.dtype == "uint8" and leaf.peak > 1
        self.register_buffer("seen", torch.zeros(self.channels, 1, 1))

    def forward(self, values: Tensor) -> Tensor:
        if not self.is_uint8:
            return self.to_planes(values) / self.peak
        peaks = torch.where(self.seen > 0, self.seen, self.peak)
        return (self.to_planes(values) / peaks).clamp_(max=CLIP)

    def peaks(self, values: Tensor) -> Tensor:
        """Return each channel's maximum, ignoring the brightest 5% of the images."""
        maxima = self.to_planes(values).amax((2, 3)).sort(0).values
        return maxima[-1 - len(maxima) // 20].clamp(min=1).view(-1, 1, 1).cpu()

    def to_planes(self, values: Tensor) -> Tensor:
        if self.channels_last:
            values = values.movedim(-1, -3)
        return values.reshape(-1, self.channels, *self.sides)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Migrate files of version 1, which lack `seen` and divided by the space's bound."""
        state_dict.setdefault(prefix + "seen", torch.zeros_like(self.seen))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _channels_are_last(first: int, middle: int, last: int) -> bool:
    """Guess the layout. Two equal axes are the sides, or else the shorter end is the channels."""
    return first == middle or (middle != last and last < first)


class Inputs(nn.Module):
    """Preprocesses fields into a list of tensors, one for each leaf.

    With `for_custom_encoder`, the observations keep their structure and shape, and only images
    change: they become floats of at most 1. `extra_leaves` are fields that the agent adds.
    """

    def __init__(
        self,
        layout: ObservationLayout,
        *,
        normalize: bool,
        for_custom_encoder: bool,
        history: int = 1,
        extra_leaves: Mapping[str, Leaf] | None = None,
    ) -> None:
        super().__init__()
        self._layout = layout
        self._for_custom_encoder = for_custom_encoder
        self._normalize = normalize
        self.parts = nn.ModuleDict()
        for name, leaf in () if for_custom_encoder else layout.leaves.items():
            if leaf.kind == "vector":
                self.parts[name] = Standardizer(leaf, normalize, history)
            else:
                self.parts[name] = (
                    ImageScaler(leaf) if leaf.kind == "image" else DiscreteIndexer(leaf)
                )
        for name, leaf in (extra_leaves or {}).items():
            is_vector = leaf.kind == "vector"
            self.parts[name] = Standardizer(leaf, True) if is_vector else DiscreteIndexer(leaf)

    def observe(self, seen: Sequence[Fields], settings: C51Settings, group: ProcessGroup) -> None:
        """Update the running statistics with the latest observations of every process."""
        window = max(settings.buffer_size, _MIN_WINDOW)

        def values(name: str) -> Tensor:
            return concatenate_fields([{name: each[name]} for each in seen])[name]

        for name, part in self.parts.items():
            if isinstance(part, Standardizer) and part.enabled:
                for moments in group.gather(part.moments(values(name))):
                    part.merge(*moments, window)
            elif isinstance(part, ImageScaler) and part.is_uint8 and self._normalize:
                for peaks in group.gather(part.peaks(values(name))):
                    part.seen.copy_(part.seen.maximum(peaks.to(part.seen)))

    def forward(self, fields: Mapping[str, Tensor]) -> Any:
        if not self._for_custom_encoder:
            return [part(fields[name]) for name, part in self.parts.items()]
        own = self._layout.nest(
            {
                name: fields[name] / leaf.peak if leaf.kind == "image" else fields[name]
                for name, leaf in self._layout.leaves.items()
            }
        )
        return (own, self.parts[MEMORY](fields[MEMORY])) if MEMORY in self.parts else own
