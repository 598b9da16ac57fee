"""A stand-in for a second device, which keeps real values in host memory.

Each storage is tagged with its device, and every torch call is held to that device's rules: no
mixing with the host, no NumPy view, no float64 on Apple's GPU, and on CUDA no nondeterministic
operation where deterministic ones were asked for. Autograd's own passes are not checked.
"""

from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HOST = torch.device("cpu")

# They read only the shape or dtype of a tensor on another device, or they copy from it.
_MAY_MIX = {"copy_", "_foreach_copy_", "view_as", "expand_as", "reshape_as", "is_same_size"}
_MAY_MIX |= {"_has_compatible_shallow_copy_type", "result_type", "__set__", "new_tensor"}
# Most operations take a 0-dimensional host tensor as a number. These do not.
_NO_HOST_SCALARS = {"cat", "stack", "hstack", "vstack", "searchsorted", "matmul", "gather"}
_NONDETERMINISTIC = {"histc", "put_", "adaptive_avg_pool2d", "nll_loss"}
_INDEXING = {"__getitem__", "__setitem__"}
_MOVES = {"to", "cpu", "cuda", "type_as"}
_FACTS = {
    "device": lambda device: device,
    "is_cpu": lambda device: device.type == "cpu",
    "is_cuda": lambda device: device.type == "cuda",
    "is_mps": lambda device: device.type == "mps",
    "get_device": lambda device: -1 if device.index is None else device.index,
}


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.place = indexed(device)
        return made

    def __init__(self, device="cpu"):
        pass


def device_of(storage):
    return getattr(storage, "place", HOST)


def _place(tensor):
    return device_of(tensor.untyped_storage()) if torch._C._has_storage(tensor) else HOST


def indexed(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    is_second = device.type in ("cuda", "mps")
    return torch.device(device.type, device.index or 0) if is_second else device


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    is_nest = isinstance(value, tuple | list) and not isinstance(value, torch.Size)
    return [each for part in value for each in _tensors(part)] if is_nest else []


def _tagged(result, device):
    for tensor in _tensors(result) if device.type in ("cuda", "mps") else ():
        if device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError("Cannot convert a MPS Tensor to float64: MPS doesn't support it.")
        tensor.untyped_storage().place = device
    return result


class SecondDevice(TorchFunctionMode):
    """Serves "cuda" and "mps". `uploaded` counts the bytes that were copied from the host."""

    uploaded = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        if func is torch.device or name == "_parse_to":
            return func(*args, **kwargs)
        if name in _FACTS:
            device = _place(args[0])
            return func(*args) if device == HOST else _FACTS[name](device)
        if name in _MOVES:
            return self._move(name, *args, **kwargs)
        tensors = _tensors([*args, *kwargs.values()])
        device = next((place for each in tensors if (place := _place(each)) != HOST), HOST)
        if device != HOST:
            _check(name, device, tensors, args, kwargs)
            if name == "register_hook":
                args = args[0], partial(self._in_hook, args[1], device)
            elif func == Tensor._backward_hooks.__set__:
                args[1].update({k: partial(self._in_hook, h, device) for k, h in args[1].items()})
        if name in ("copy_", "__setitem__", "_foreach_copy_", "__set__"):
            return func(*args, **kwargs)
        if name == "grad" and func is torch.autograd.grad:
            inputs, grads = _tensors(args[1]), func(*args, **kwargs)
            return tuple(_tagged(g, _place(x)) for g, x in zip(grads, inputs, strict=True))
        kwargs.pop("pin_memory", None)
        if (asked := kwargs.get("device")) is not None and indexed(asked).type != "meta":
            asked, kwargs["device"] = indexed(asked), HOST
            if name in ("as_tensor", "asarray") and asked != device:
                return self._move("to", func(*args, **kwargs), asked)
            device = asked
        if (generator := kwargs.get("generator")) and device_of(generator).type != device.type:
            raise RuntimeError(f"Expected a '{device.type}' device type for generator")
        return _tagged(func(*args, **kwargs), device)

    def _in_hook(self, hook, device, gradient):
        gradient = _tagged(gradient, device)
        with self:
            return hook(gradient)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        source, dtype = _place(tensor), None
        if args and isinstance(args[0], Tensor):
            target, dtype = _place(args[0]), args[0].dtype
        elif name == "to":
            target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        else:
            target = HOST if name == "cpu" else (args or [kwargs.get("device")])[0] or "cuda"
        target = source if target is None else indexed(target)
        if target.type == "meta":
            return tensor.to(target, dtype)
        if source == HOST != target:
            self.uploaded += tensor.nbytes
        return _tagged(tensor.to(dtype or tensor.dtype, copy=copy or target != source), target)


def _check(name, device, tensors, args, kwargs):
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu().")
    with_indices = name in ("median", "nanmedian") and (len(args) > 1 or "dim" in kwargs)
    is_strict = device.type == "cuda" and torch.are_deterministic_algorithms_enabled()
    if is_strict and (with_indices or name in _NONDETERMINISTIC):
        raise RuntimeError(f"{name} on CUDA does not have a deterministic implementation")
    if name in _INDEXING:  # A tensor on the device takes indices from the host, and slices copy.
        indices = [each for each in _tensors(args[1]) if each.dim()]
        owner, tensors = args[0], [args[0], *(each for each in indices if _place(each) != HOST)]
        tensors += _tensors(args[2:]) if indices else []
        if len({_place(each) for each in tensors if each.dim() or each is owner}) == 1:
            return
    in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
    for tensor in () if name in _MAY_MIX else tensors:
        is_number = _place(tensor) == HOST and not tensor.dim() and name not in _NO_HOST_SCALARS
        if _place(tensor) != device and not (is_number and not (in_place and tensor is args[0])):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} found {device} and "
                f"{_place(tensor)}"
            )
