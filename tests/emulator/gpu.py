"""A fake `fox_kernels.cuda.driver.launch`, which runs the same kernels on host tensors."""

import ctypes
import itertools
import os
import random
import sys
import threading
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

from fox_kernels.cuda import driver, source
from fox_kernels.cuda.backend import CudaBackend
from tests.emulator import build

SANITIZER = os.environ.get("FOX_SANITIZER")
"""`address` or `thread`, in a process that was started with that sanitizer's library preloaded."""

_one_grid_at_a_time = threading.Lock()


class EmulatedGpu:
    """Runs each launch to its end, with blocks and threads in a new order every time."""

    def __init__(self, seed=0):
        self.backend = CudaBackend(torch.device("cpu"))
        self.launches = []
        self._orders = random.Random(seed)

    def launch(self, file, name, device, blocks, threads, args):
        assert device == -1, "the emulator runs on host tensors"
        library = _load(source.text(file), tuple(source.signatures(file)))
        values = [_as_cupy_passes_it(arg) for arg in args]
        sizes = getattr(library, f"sizes_{name}")
        sizes.restype = ctypes.POINTER(ctypes.c_int)
        expected = list(itertools.takewhile(bool, (sizes()[i] for i in itertools.count())))
        assert [value.nbytes for value in values] == expected, f"wrong arguments for {name}"

        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        call, seed = getattr(library, f"call_{name}"), self._orders.getrandbits(31)
        with _one_grid_at_a_time:
            self.launches.append((name, blocks))
            failure = library.run_grid(call, pointers, blocks, threads, seed)
        if failure:
            raise RuntimeError(f"{name}: {failure.decode()}")


@contextmanager
def emulated_gpu(seed=0):
    if sys.platform != "linux":
        pytest.skip("the CUDA emulator runs on Linux")
    assert build.COMPILER, "the CUDA emulator needs g++ 11 or newer"
    gpu = EmulatedGpu(seed)
    with mock.patch.object(driver, "launch", gpu.launch):
        yield gpu


@cache
def _load(code, names):
    library = ctypes.CDLL(str(build.kernels(code, names, SANITIZER)))
    library.run_grid.restype = ctypes.c_char_p
    return library


def _as_cupy_passes_it(arg):
    if isinstance(arg, np.ndarray):
        assert arg.size == 1, "CuPy passes only arrays of one element by value"
        return arg
    return np.array([arg], {int: np.int64, float: np.float64}[type(arg)])


@contextmanager
def planted(file, old, new):
    """Runs with one piece of a CUDA file's text replaced, to show that a check would notice."""
    real = source.text
    assert real(file).count(old) == 1, f"{file} no longer holds exactly one {old!r}"
    changed = real(file).replace(old, new)
    with mock.patch.object(source, "text", lambda name: changed if name == file else real(name)):
        yield
