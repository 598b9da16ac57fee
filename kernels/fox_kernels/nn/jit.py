"""How the fused kernels are compiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

from fox_kernels.disk_cache import cached

# Sums may be reordered, so that they vectorise. NaN still propagates, and shows in the loss.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}

# Numba notices a change only in a cached function's own file, and these call into each other.
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    function.__qualname__ += f"_{_DIGEST:08x}"
    return cached(njit(**_OPTIONS)(function))


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only compiled code calls."""
    return njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")(function)
