"""Tell the tensors whose memory holds their values from those that only stand for values.

A kernel reads what lies at `data_ptr()`. The gradient of `sgn` has no memory, a negated view has
the values' opposites there, and `vmap`'s tensors hold a whole batch somewhere else.
"""

from __future__ import annotations

import torch
from torch import Tensor


def has_memory(tensor: Tensor) -> bool:
    """Whether there is anything at `data_ptr()`. An empty tensor needs nothing there."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False  # a subclass that computes its own values, such as a fake or a masked tensor
    try:
        # The tensor's own pointer will not do: a slice of no memory has its offset for one.
        return tensor.untyped_storage().data_ptr() != 0 or not tensor.numel()
    except (RuntimeError, NotImplementedError):
        return False


def written_out(tensor: Tensor) -> Tensor:
    """The same values, dense and without gradients. Check `has_memory` before reading them."""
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
