"""Where a desk's arrays live, and a random stream for each env that runs there too."""

import importlib
import math
from typing import Any

import numpy as np

from fox_envs._errors import EnvValueError

Array = Any

# SplitMix64 (Steele, Lea and Flood 2014). The constants are signed, since torch has no uint64.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


class Arrays:
    """An array API namespace, `xp`, and its `device`: NumPy, or torch if a device is named."""

    def __init__(self, device: Any = None) -> None:
        self.device: Any = device
        self.xp: Any = np
        if device is not None:
            try:
                self.xp = importlib.import_module("array_api_compat.torch")
                self.device = self.xp.zeros(1, dtype=self.xp.float64, device=device).device
            except (ImportError, RuntimeError, AssertionError, TypeError) as error:
                raise EnvValueError(
                    f"device must be one where torch has float64, got {device!r}: {error}"
                ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrays, (self.device,)  # A module cannot be pickled.

    def __call__(self, values: Any, dtype: str = "float64") -> Array:
        """Copy host values to the device."""
        return self.xp.asarray(np.array(values, dtype), device=self.device)

    def floats(self, array: Array) -> Array:
        return self.xp.astype(array, self.xp.float64)

    def integers(self, array: Array) -> Array:
        return self.xp.astype(array, self.xp.int64)

    def at(self, paths: Array, times: Array) -> Array:
        """Each row's entry at its own time: (envs, times), (envs,) -> (envs,)."""
        xp, (count, width) = self.xp, paths.shape
        firsts = xp.arange(0, count * width, width, device=self.device)
        return xp.take(xp.reshape(paths, (-1,)), firsts + times)

    def lookup(self, table: Array, indices: Array) -> Array:
        """`table[indices]`, for a vector and indices of any shape."""
        xp = self.xp
        return xp.reshape(xp.take(table, xp.reshape(indices, (-1,))), indices.shape)


def to_host(array: Any) -> np.ndarray:
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array)


class Streams:
    """A counter-based generator for each env, so that its draws do not depend on the others.

    Attributes:
        counters: (envs,) the state, which each draw replaces.
    """

    def __init__(self, arrays: Arrays, counters: Array) -> None:
        self._arrays, self.counters = arrays, counters

    @staticmethod
    def counters_of(seeds: list[int]) -> np.ndarray:
        return _mixed(np.array([seed % 2**64 for seed in seeds], np.uint64).view(np.int64))

    def uniform(self, count: int) -> Array:
        """(envs, count) in (0, 1)."""
        arrays = self._arrays
        steps = arrays.xp.arange(1, count + 1, device=arrays.device) * _INCREMENT
        counters = self.counters[:, None] + steps
        self.counters = counters[:, -1]
        return (arrays.floats(_shifted(_mixed(counters), 12)) + 0.5) * 2.0**-52

    def normal(self, count: int) -> Array:
        """By Box and Muller. Single precision is enough for the angle, and several times faster."""
        xp, pairs = self._arrays.xp, (count + 1) // 2
        radius = xp.sqrt(-2 * xp.log(self.uniform(pairs)))
        angle = xp.astype(math.tau * self.uniform(pairs), xp.float32)
        return xp.concat([radius * xp.cos(angle), radius * xp.sin(angle)], axis=1)[:, :count]


def _shifted(bits: Array, places: int) -> Array:
    """A logical right shift of signed integers."""
    return (bits >> places) & ((1 << 64 - places) - 1)


def _mixed(bits: Array) -> Array:
    bits = (bits ^ _shifted(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shifted(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _shifted(bits, 31)
