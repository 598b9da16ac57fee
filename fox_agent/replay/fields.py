"""A caller's fields: nested dicts flattened to named arrays, and values validated and cast.

Kernels read raw memory, so every value passes through here before it reaches one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_kernels.tensors import has_memory, materialize

KeyPath = tuple[str | int, ...]


class Nesting:
    """Each field's path in nested dicts. The one field of a bare array has an empty path."""

    def __init__(self, paths: Sequence[Sequence[str | int]]) -> None:
        self.paths = [tuple(path) for path in paths]
        self.names = [_name(path) for path in self.paths]
        self.is_flat = all(len(path) == 1 and type(path[0]) is str for path in self.paths)
        if len(set(self.names)) < len(self.names):
            raise InvalidInputError(f"Two of the fields {self.names} have one name. Rename one.")

    @classmethod
    def of(cls, value: Any) -> Nesting:
        return cls([path for path, _ in _leaves(value, ())])

    def flatten(self, value: Any) -> Mapping[str, Any]:
        """Return the arrays by field name. The caller checks that the names are those it stores."""
        if self.is_flat and type(value) is dict:
            return value
        return {_name(path): leaf for path, leaf in _leaves(value, ())}

    def nest(self, leaves: Sequence[Any]) -> Any:
        """Return the fields' values, given in the order of `names`, in their nested dicts."""
        if self.is_flat:
            return dict(zip(self.names, leaves))  # noqa: B905 - strict would slow each draw
        if not self.paths[0]:
            return leaves[0]
        root: dict[Any, Any] = {}
        for (*parents, key), leaf in zip(self.paths, leaves, strict=True):
            branch = root
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[key] = leaf
        return root

    def to_plain(self) -> list[list[str | int]]:
        return [list(path) for path in self.paths]

    @classmethod
    def for_fields(cls, saved: Any, names: Sequence[str]) -> Nesting:
        """Invert `to_plain`. `saved` is None in a state from before fields could nest."""
        nesting = cls([[name] for name in names] if saved is None else saved)
        if nesting.names != [str(name) for name in names]:
            raise InvalidInputError("The saved replay is damaged: its nesting lacks its fields.")
        return nesting


def _leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if not isinstance(value, Mapping):
        yield path, value
        return
    where = f"Field {_name(path)!r}" if path else "The observation"
    if not value.keys():
        raise InvalidInputError(f"{where} is an empty dict. Give it an array, or leave it out.")
    for key, part in value.items():
        if type(key) not in (str, int):
            raise InvalidTypeError(f"{where} has the key {key!r}. Keys must be str or int.")
        yield from _leaves(part, (*path, key))


def _name(path: KeyPath) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:]) if path else "<array>"


def as_tensor(name: str, value: Any, keep_precision: bool = False) -> Tensor:
    """Return a dense tensor without gradients, which may share memory with `value`."""
    try:
        tensor = materialize(value) if isinstance(value, Tensor) else _from_array(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(
            f"{name!r} must be a rectangular array or tensor of numbers, but is a "
            f"{type(value).__name__} that is not. The first add fixes which fields are dicts."
        ) from error
    if isinstance(value, Tensor) and not has_memory(tensor):
        raise InvalidTypeError(
            f"{name!r} is a tensor whose values are not in memory, such as a meta or fake tensor, "
            "or one inside vmap or grad. Call the buffer outside those, with an ordinary tensor."
        )
    if tensor.dtype == torch.float64 and not (keep_precision or hasattr(value, "dtype")):
        return torch.from_numpy(cast_array(name, tensor.numpy(), np.dtype(np.float32)))
    return tensor


def is_kernel_ready(value: Any, dtype: torch.dtype, device: torch.device | None) -> bool:
    """Return whether a kernel can read `value` as it is. None means the host, a quicker check."""
    try:
        return (
            type(value) is Tensor
            and value.dtype is dtype
            and (value.is_cpu if device is None else value.device == device)
            # As in `has_memory`. A back end on the meta device reads nothing.
            and (value.untyped_storage().data_ptr() != 0 or value.is_meta)
            and not value.is_nested
            and value.is_contiguous()
            and not value.is_neg()
        )
    except RuntimeError:
        return False


def as_ids(indices: Any, device: torch.device) -> Tensor:
    ids = as_tensor("indices", indices)
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise InvalidTypeError(f"indices must be the integer ids of items, not {ids.dtype}.")
    return ids.to(device, torch.int64).contiguous()


def as_errors(name: str, errors: Any, device: torch.device) -> Tensor:
    errors = as_tensor(name, errors, keep_precision=True)
    if errors.is_complex():
        raise InvalidTypeError(f"{name} must be real numbers, not {errors.dtype}.")
    return errors.to(device, torch.float32).contiguous()


def as_array(name: str, value: Any) -> NDArray[Any]:
    """Return an array on the host, which may share memory with `value`."""
    if isinstance(value, Tensor):
        return _numpy(as_tensor(name, value).cpu())
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InvalidTypeError(
            f"{name} must be a rectangular array, but is a {type(value).__name__} whose parts "
            "differ in shape. Give an observation of several parts as a dict."
        ) from error


def cast_array(name: str, array: NDArray[Any], dtype: np.dtype) -> NDArray[Any]:
    """Cast, or refuse: a float may be rounded but not overflow, and other dtypes must be exact."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "fiub":
        raise InvalidTypeError(f"{name} must hold real numbers, not {array.dtype}.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if np.can_cast(array.dtype, dtype):
            return cast
        if dtype.kind in "fc":
            if np.isfinite(cast).all():
                return cast
            lost = np.isfinite(array) & ~np.isfinite(cast)
        else:
            lost = cast != array
    if lost.any():
        _refuse(name, dtype, array[lost][0])
    return cast


def cast_tensor(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `cast_array`, but no float becomes an integer. On a GPU only dtypes are checked."""
    if not torch.can_cast(tensor.dtype, dtype):
        _refuse(name, dtype, f"these {tensor.dtype} values")
    cast = tensor.to(dtype)
    if not tensor.is_cpu:
        return cast
    # In NumPy, which unlike torch compares signed with unsigned integers by their values.
    before, after = _numpy(tensor), _numpy(cast)
    if not (dtype.is_floating_point or dtype.is_complex):
        lost = before != after
    elif dtype.itemsize == 1:  # float8 may saturate, or have no infinity
        lost = np.isfinite(before) & (np.abs(before.astype(float)) > torch.finfo(dtype).max)
    else:
        lost = np.isfinite(before) & ~np.isfinite(after)
    if lost.any():
        _refuse(name, dtype, before[lost][0])
    return cast


def _from_array(value: Any) -> Tensor:
    array = np.asarray(value)
    native = array.dtype.newbyteorder("=")
    if not (array.flags.carray and array.dtype == native and min(array.strides, default=0) >= 0):
        array = np.array(array, native, order="C")
    return torch.from_numpy(array)


def _numpy(tensor: Tensor) -> NDArray[Any]:
    try:
        return tensor.numpy()
    except TypeError:  # a short float that NumPy lacks
        return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).numpy()


def _refuse(name: str, dtype: Any, what: Any) -> NoReturn:
    raise InvalidTypeError(
        f"Field {name!r} was first added as {dtype}, which cannot hold {what}. Give it, or its "
        "space, a wider dtype from the start."
    )


def shaped_array(name: str, value: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return `value` as an array of numbers, or refuse it if it has another shape."""
    array = value if type(value) is np.ndarray else as_array(name, value)
    if array.shape != shape:
        raise InvalidInputError(f"{name} has shape {array.shape}, but must have {shape}.")
    if array.dtype.kind not in "fiub":
        raise InvalidTypeError(f"{name} must hold numbers, not {array.dtype}.")
    return array


def typed_array(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> NDArray[Any]:
    """Like `shaped_array`, and cast to `dtype`."""
    if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
        return value
    return cast_array(name, shaped_array(name, value, shape), dtype)
