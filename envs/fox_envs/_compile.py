"""Numba decorators for this package's kernels, with Numba's own disk cache."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numba

F = TypeVar("F", bound=Callable[..., object])

# Numba invalidates a cache entry only when the function's own file changes, but both ledgers also
# compile in code and constants from these files.
_DEPENDENCIES = [Path(__file__).parent / "_ledger" / name for name in ("holding.py", "terms.py")]
_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _DEPENDENCIES))


def compiled(function: F, **options: bool) -> F:
    """`numba.njit`, cached on disk if any cache folder is writable."""
    function.__qualname__ += f"_{_CHECKSUM:08x}"  # Numba names the cache files after this.
    try:
        return numba.njit(cache=True, error_model="numpy", nogil=True, **options)(function)
    except RuntimeError:  # No folder is writable, so each process compiles.
        return numba.njit(error_model="numpy", nogil=True, **options)(function)


def in_place(function: F) -> F:
    """`compiled` for a kernel that allocates no array. Reference counting would double its time."""
    return compiled(function, _nrt=False)
