"""Statistics of sorted values, and atoms placed from them, as pure functions."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fox_kernels import sort

Floats = NDArray[np.float64]

# Values closer together than this share of their size differ by float32 rounding alone.
ROUNDING = 4 * float(np.finfo(np.float32).eps)
_FEWEST = 50  # values among which an outlier can be told


def quantiles(ordered: Tensor, levels: ArrayLike) -> Floats:
    """Linearly interpolated quantiles of ascending values. Only those needed leave the device."""
    position = np.asarray(levels, dtype=np.float64) * (len(ordered) - 1)
    ranks = np.stack([np.floor(position), np.ceil(position)]).astype(np.int64)
    below, above = ordered[torch.from_numpy(ranks).to(ordered.device)].cpu().double().numpy()
    return below + (above - below) * (position - ranks[0])


def median_and_spread(ordered: Tensor) -> tuple[float, float]:
    """The median, and the first of these that is not zero (0 if all the values are).

    The interquartile range; the median distance of the values that differ from the median; the
    median's own size. Each is proportional to the values, which a fixed floor would not be.
    """
    lower, median, upper = quantiles(ordered, [0.25, 0.5, 0.75]).tolist()
    noise = ROUNDING * abs(median)
    if upper - lower > noise:
        return median, upper - lower
    distances = (ordered - median).abs()
    distances = distances[distances > noise]
    if len(distances):
        return median, float(quantiles(sort(distances), [0.5])[0])
    return median, abs(median)


def without_outliers(ordered: Tensor) -> Tensor:
    """Drop up to two values at each end, if they lie beyond the rest by ten times its range."""
    if len(ordered) < _FEWEST:
        return ordered
    ends = torch.cat([ordered[:3], ordered[-3:]]).cpu().double()
    low, high = ends[2], ends[3]
    if high - low <= ROUNDING * max(abs(low), abs(high)):
        return ordered  # the few that differ are all there is to predict
    reach = 10 * (high - low)
    return ordered[
        int((ends < low - reach).sum()) : len(ordered) - int((ends > high + reach).sum())
    ]


def blended_atoms(ordered: Tensor, count: int, grid_share: float, margin: float) -> Floats:
    """Quantiles averaged with an even grid that reaches `margin` of the range past both ends.

    The quantiles put atoms where the values are. The grid separates ties and covers growth.
    """
    at_quantiles = quantiles(without_outliers(ordered), np.linspace(0, 1, count))
    low, high = at_quantiles[0], at_quantiles[-1]
    size = max(abs(low), abs(high))
    reach = margin * (high - low) if high - low > ROUNDING * size else size
    grid = np.linspace(low - reach, high + reach, count)
    return (1 - grid_share) * at_quantiles + grid_share * grid


def ranked_atoms(ordered: Tensor, count: int) -> Floats:
    """`atom[i] = ordered[i * N // count]`, with ties separated by 1e-4 of the range."""
    ranks = torch.arange(count, device=ordered.device) * len(ordered) // count
    atoms = ordered[ranks].cpu().double().numpy()
    extent = float(ordered[-1] - ordered[0]) or abs(atoms[0])
    slope = np.arange(count) * (1e-4 * extent / count)
    return np.maximum.accumulate(atoms - slope) + slope


def strictly_increasing(atoms: Floats) -> NDArray[np.float32]:
    """Round rows of rising values to float32, and push apart those that then coincide."""
    rounded = atoms.astype(np.float32)
    smallest_normal = np.finfo(np.float32).tiny  # GPUs flush anything less to zero
    for index in range(1, rounded.shape[-1]):
        previous = rounded[..., index - 1]
        gap = np.maximum(np.abs(np.spacing(previous)), smallest_normal)
        rounded[..., index] = np.maximum(rounded[..., index], previous + gap)
    return rounded
