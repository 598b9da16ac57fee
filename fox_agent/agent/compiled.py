"""How the agent compiles its inner loops."""

from collections.abc import Callable
from typing import Any

from numba import njit

from fox_kernels.disk_cache import cached

# Sums may be reordered, so that they vectorise. NaN still propagates, and shows in the loss.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    return cached(njit(**_OPTIONS)(function))
