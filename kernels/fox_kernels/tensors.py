"""Prepare tensors for kernels that read raw memory at `data_ptr()`.

Not every tensor holds its values there. The gradient of `sgn` has no memory, a negated view stores
the opposite values, and a tensor inside `vmap` wraps a whole batch.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor


def has_memory(tensor: Tensor) -> bool:
    """Return whether `data_ptr()` points at real memory. An empty tensor counts as having it."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False  # a subclass that computes its own values, such as a fake or a masked tensor
    try:
        # Not the tensor's own pointer: for a slice without memory, that is its nonzero offset.
        return tensor.untyped_storage().data_ptr() != 0 or not tensor.numel()
    except (RuntimeError, NotImplementedError):
        return False


def materialize(tensor: Tensor) -> Tensor:
    """Return a dense, detached tensor of the same values. Check `has_memory` before reading it."""
    tensor = tensor.detach()
    if tensor.is_nested:
        raise TypeError("A nested tensor is not rectangular. Pad it first.")
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor._is_zerotensor():  # torch has no public way to ask
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def zeros(count: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Return a zeroed vector that is aligned to a cache line.

    Host memory comes from NumPy, which asks for huge pages and touches none until it is used.
    Random access to a large buffer is otherwise dominated by TLB misses.
    """
    if torch.device(device).type != "cpu" or not count:
        return torch.zeros(count, dtype=dtype, device=device)
    size = count * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return torch.from_numpy(memory[start : start + size]).view(dtype)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype | None:
    """Return NumPy's equivalent of a torch dtype, or None if it has none, as for bfloat16."""
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return None
