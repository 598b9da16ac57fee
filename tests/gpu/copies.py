"""Counts the copies between host and GPU, also where the GPU is emulated in the host's memory.

A tensor that is made from an array is the host's, and any other the GPU's. Using one of the
first is an upload that waits, and reading one of the others a download that does.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fox_agent.agent.rollout import gpu
from fox_kernels import transfers

_READS = {"numpy", "item", "tolist", "equal", "nonzero", "__array__"}
_READS |= {f"__{name}__" for name in ("bool", "int", "float", "index")}
_FREE = {"__get__", "__len__", "numel", "dim", "size"}


class _Watcher(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.is_paused = counts, False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, leaves = func.__name__, tree_leaves((args, kwargs))
        on_host = any(isinstance(each, np.ndarray) or hasattr(each, "_on_host") for each in leaves)
        if self.is_paused or name in _FREE:
            pass
        elif name in _READS:
            self.counts["blocking"] += not on_host
        elif on_host or (name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor)):
            self.counts["blocking"] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def counted_copies():
    """Yields the counts of "blocking" copies and of "packed" uploads, which do not wait."""
    counts, from_numpy = Counter(), torch.from_numpy
    watcher = _Watcher(counts)

    def hosts(array):
        tensor = from_numpy(array)
        tensor._on_host = True
        return tensor

    def counting(function, kind):
        def counted(*args):
            counts[kind] += 1
            with mock.patch.object(watcher, "is_paused", True):
                return function(*args)

        return counted

    upload = counting(transfers.upload, "packed")
    with (
        mock.patch.object(torch, "from_numpy", hosts),
        mock.patch.object(transfers, "upload", upload),
        mock.patch.object(gpu, "upload", upload),
        mock.patch.object(
            transfers.Download, "wait", counting(transfers.Download.wait, "blocking")
        ),
        watcher,
    ):
        yield counts
