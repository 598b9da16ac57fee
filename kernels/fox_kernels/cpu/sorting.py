"""Sorts on NumPy's vectorised quicksort, which is many times faster than `torch.sort`."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


def sort(values: NDArray) -> NDArray:
    ordered = np.sort(values)
    if values.dtype.kind == "f":
        # NumPy leaves the two zeros in any order, and may turn one into the other.
        zero = ordered.dtype.type(0)
        start, stop = ordered.searchsorted(zero, "left"), ordered.searchsorted(zero, "right")
        if stop > start:
            ordered[start:stop] = 0.0
            ordered[start : start + np.count_nonzero(np.signbit(values[values == 0]))] = -0.0
    return ordered


def stable_order(keys: NDArray) -> NDArray[np.int64]:
    """A stable argsort. Float32 keys are packed with their positions, to sort as plain integers."""
    if keys.dtype != np.float32 or len(keys) > 2**32:
        return np.argsort(keys, kind="stable")
    bits = keys.view(np.int32)
    size = bits & 0x7FFFFFFF
    packed = np.where(bits < 0, -size, size).astype(np.int64)
    packed[size > 0x7F800000] = 0x7FFFFFFF  # every NaN
    packed <<= 32
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed
