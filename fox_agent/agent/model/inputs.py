"""Turns stored observations into a network's inputs, once for both networks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields, Leaf, ObservationLayout, joined

Floats = NDArray[np.float64]

CLIP = 10.0  # standard deviations
_SHORTEST_MEMORY = 10_000  # observations


class Standardizer(nn.Module):
    """Flattens vectors, and standardises them by the mean and deviation of those seen.

    A `history` of them is taken as the latest and the changes that led to it. Those are often tiny
    beside the values themselves, and so need units of their own.
    """

    count: Tensor
    mean: Tensor
    deviation: Tensor
    gain: Tensor

    def __init__(self, leaf: Leaf, enabled: bool, history: int = 1) -> None:
        super().__init__()
        self.width = math.prod(leaf.shape)
        self.step = self.width // history if enabled and history > 1 else 0
        self.enabled = enabled
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("deviation", torch.zeros(self.width))
        self.register_buffer("gain", torch.ones(self.width))

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(-1, self.width)
        if not self.enabled:
            return values
        return ((self._changes(values) - self.mean) * self.gain).clamp_(-CLIP, CLIP)

    def _changes(self, rows: Tensor) -> Tensor:
        step = self.step
        return torch.cat([rows[:, step:] - rows[:, :-step], rows[:, -step:]], 1) if step else rows

    def rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """What `forward` standardises."""
        rows, step = values.reshape(-1, self.width), self.step
        return np.hstack([rows[:, step:] - rows[:, :-step], rows[:, -step:]]) if step else rows

    def moments(self, values: Tensor) -> tuple[int, Floats, Floats]:
        """The count, mean and variance of some observations, for `merge`."""
        rows = self._changes(values.reshape(-1, self.width)).to(torch.float64, copy=True)
        rows.clamp_(*torch.from_numpy(np.stack(self._fences(rows))).to(rows.device))
        mean = rows.mean(0)
        return len(rows), mean.cpu().numpy(), rows.sub_(mean).square_().mean(0).cpu().numpy()

    def _fences(self, rows: Tensor) -> tuple[Floats, Floats]:
        """The statistics see values as the network does: clipped.

        So outliers that make up less than 1 / CLIP ** 2 of the rows cannot raise the deviation
        far, while a true change of scale raises it geometrically. An entry that has not varied
        yet has no deviation to go by, and takes the rows' own quartiles.
        """
        center, gain = self.mean.cpu().numpy(), self.gain.cpu().numpy()
        reach = CLIP / gain.astype(np.float64)
        if (new := ~_varies(center, self.deviation.cpu().numpy())).any():
            columns = rows[:, torch.from_numpy(new)]
            ranks = [1 + round(level * (len(rows) - 1)) for level in (0.25, 0.5, 0.75)]
            quartiles = torch.stack([columns.kthvalue(rank, 0).values for rank in ranks])
            low, median, high = quartiles.cpu().numpy()
            center = center.astype(np.float64)
            center[new], reach[new] = median, CLIP * np.where(high > low, high - low, 1.0)
        return center - reach, center + reach

    def merge(self, count: int, new_mean: Floats, new_variance: Floats, memory: float) -> None:
        """What came before counts as `memory` observations at most."""
        mean, deviation = self.mean.cpu().numpy(), self.deviation.cpu().numpy().astype(np.float64)
        share, gap = count / (min(int(self.count), memory) + count), new_mean - mean
        variance = (1 - share) * (deviation**2 + share * gap**2) + share * new_variance
        mean, deviation = mean + share * gap, np.sqrt(variance)
        varies = _varies(mean, deviation)
        self.count += count
        self.mean.copy_(torch.from_numpy(mean))
        self.deviation.copy_(torch.from_numpy(deviation))
        self.gain.copy_(torch.from_numpy(1 / np.where(varies, deviation, 1.0)))


def _varies(mean: NDArray[Any], deviation: NDArray[Any]) -> NDArray[np.bool_]:
    """An entry that has only varied by rounding is left unscaled."""
    return deviation > 1e-7 * np.abs(mean) + 1e-30


class Codes(nn.Module):
    """Each discrete entry as its column among the network's inputs, for `LookupLinear`."""

    offsets: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.width = sum(leaf.sizes)
        offsets = np.cumsum((0, *leaf.sizes[:-1])) - leaf.starts
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values.reshape(-1, len(self.offsets)) + self.offsets).float()


class Picture(nn.Module):
    """Images as (batch, channels, height, width), with values of about 1 at most.

    Attributes:
        seen: For bytes, each channel's largest value so far, or 0 to use the space's bound.
    """

    seen: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.peak = leaf.peak
        shape = leaf.shape
        self.channels_last = len(shape) > 2 and _channels_are_last(*shape[-3:])
        self.sides = shape[-3:-1] if self.channels_last else shape[-2:]
        self.channels = math.prod(shape) // math.prod(self.sides)
        self.holds_bytes = leaf.dtype == "uint8" and leaf.peak > 1
        self.register_buffer("seen", torch.zeros(self.channels, 1, 1))

    def forward(self, values: Tensor) -> Tensor:
        if not self.holds_bytes:
            return self.planes(values) / self.peak
        peaks = torch.where(self.seen > 0, self.seen, self.peak)
        return (self.planes(values) / peaks).clamp_(max=CLIP)

    def peaks(self, values: Tensor) -> Tensor:
        """Each channel's largest value, leaving out the brightest twentieth of the images."""
        brightest = self.planes(values).amax((2, 3)).sort(0).values
        return brightest[-1 - len(brightest) // 20].clamp(min=1).view(-1, 1, 1).cpu()

    def planes(self, values: Tensor) -> Tensor:
        if self.channels_last:
            values = values.movedim(-1, -3)
        return values.reshape(-1, self.channels, *self.sides)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """torch's hook for older files. Those of version 1 divided by the space's bound."""
        state_dict.setdefault(prefix + "seen", torch.zeros_like(self.seen))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _channels_are_last(first: int, middle: int, last: int) -> bool:
    """A square picture's sides are the equal pair; otherwise the channels are the shorter end."""
    return first == middle or (middle != last and last < first)


class Inputs(nn.Module):
    """Gives a list of tensors, one for each leaf. If `raw`, for a user's encoder, it gives the
    observations in their own structure and shape instead, with images as floats of at most 1."""

    def __init__(
        self, layout: ObservationLayout, *, normalize: bool, raw: bool, history: int = 1
    ) -> None:
        super().__init__()
        self._layout = layout
        self._raw = raw
        self._normalize = normalize
        self.parts = nn.ModuleDict()
        for name, leaf in () if raw else layout.leaves.items():
            if leaf.kind == "vector":
                self.parts[name] = Standardizer(leaf, normalize, history)
            else:
                self.parts[name] = Picture(leaf) if leaf.kind == "image" else Codes(leaf)

    def observe(self, seen: Sequence[Fields], settings: C51Settings, group: ProcessGroup) -> None:
        """Take the latest observations of every process into the statistics."""
        memory = max(settings.buffer_size, _SHORTEST_MEMORY)

        def values(name: str) -> Tensor:
            return joined([{name: each[name]} for each in seen])[name]

        for name, part in self.parts.items():
            if isinstance(part, Standardizer) and part.enabled:
                for moments in group.gather(part.moments(values(name))):
                    part.merge(*moments, memory)
            elif isinstance(part, Picture) and part.holds_bytes and self._normalize:
                for peaks in group.gather(part.peaks(values(name))):
                    part.seen.copy_(part.seen.maximum(peaks.to(part.seen)))

    def forward(self, fields: Mapping[str, Tensor]) -> Any:
        if not self._raw:
            return [part(fields[name]) for name, part in self.parts.items()]
        return self._layout.nest(
            {
                name: fields[name] / leaf.peak if leaf.kind == "image" else fields[name]
                for name, leaf in self._layout.leaves.items()
            }
        )
