"""Numba decorators for the network kernels."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

from fox_kernels.disk_cache import cached

# Sums may be reassociated, so that they vectorise. NaN still propagates to the loss.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}

# Numba invalidates a cached function only when its own file changes. These kernels call across
# files, so each cache key includes a digest of the whole package.
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile an entry point that Python calls, and cache it on disk."""
    function.__qualname__ += f"_{_DIGEST:08x}"
    return cached(njit(**_OPTIONS)(function))


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper that only other compiled functions call."""
    return njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")(function)
