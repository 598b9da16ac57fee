"""How the agent compiles its inner loops."""

from collections.abc import Callable
from typing import Any

from numba import njit

# Sums may be reordered, so that they vectorise. NaN still propagates, and shows in the loss.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no folder is writable, so compile in every process
        return njit(**_OPTIONS)(function)
