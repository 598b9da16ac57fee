"""The Numba decorators of this back end."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

from fox_kernels.disk_cache import cached

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}

# Numba notices a change only in the file of a cached function, not in those of the functions and
# constants it uses. A digest of all of them in the cache's name keeps stale code from loading.
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[1] / "state.py"]
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES if path.is_file()))


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile an entry point: called from Python, cached on disk, and run without the GIL."""
    function.__qualname__ += f"_{_DIGEST:08x}"
    return cached(njit(nogil=True, **_OPTIONS)(function))


def internal(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only compiled code calls."""
    return njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `internal`, but always inlined, so that the caller's loop can be vectorised."""
    return njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
