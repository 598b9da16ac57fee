"""The public sort and projection: check the arguments, then dispatch on their device.

`torch.compile` cannot trace Numba or CuPy. It is given torch's own sort, whose order is the same,
and the projection as one opaque operation, since plain torch rounds that differently.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fox_kernels import reference
from fox_kernels.dispatch import find_backend
from fox_kernels.interface import Backend
from fox_kernels.tensors import has_memory, materialize

_NUMPY_SORTS = (torch.float64, torch.int64, torch.int32)


def sort(values: Tensor) -> Tensor:
    """Return an ascending 1-D copy of `values`, with -0.0 before 0.0 and every NaN last."""
    values = _as_contiguous("values", values).view(-1)
    backend = _sort_backend(values)
    return backend.sort(values) if backend else reference.sort(values)


def sort_by_key(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return copies of two vectors, stably sorted by ascending `keys`.

    Ties keep their order. -0.0 ties with 0.0, and NaN keys come last.
    """
    keys, values = _as_contiguous("keys", keys), _as_contiguous("values", values)
    if keys.ndim != 1 or keys.shape != values.shape:
        raise ValueError(
            "keys and values must be vectors of one length, "
            f"but their shapes are {tuple(keys.shape)} and {tuple(values.shape)}."
        )
    _check_one_device(keys=keys, values=values)
    backend = _sort_backend(keys, values)
    return backend.sort_by_key(keys, values) if backend else reference.sort_by_key(keys, values)


def project(atoms: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
    """Project distributions onto a support that need not be even (Bellemare et al. 2017).

    Each probability is split between the two atoms around its target, which keeps the mean unless
    the target lies outside the support. No gradient flows through the result.

    Args:
        atoms: (D, N), strictly increasing in each of D branches. That is not checked, because a
            GPU would have to wait for it.
        targets: (B, D, M), where each probability lies.
        probs: (B, D, M).

    Returns:
        (B, D, N), float32.
    """
    atoms = _as_contiguous("atoms", atoms).float()
    targets = _as_contiguous("targets", targets).float()
    probs = _as_contiguous("probs", probs).float()
    if atoms.ndim != 2 or atoms.shape[1] < 2:
        raise ValueError(f"atoms must be (branches, 2 or more), but are {tuple(atoms.shape)}.")
    if targets.ndim != 3 or targets.shape[1] != len(atoms) or probs.shape != targets.shape:
        raise ValueError(
            f"targets and probs must both be (batch, {len(atoms)}, any), "
            f"but are {tuple(targets.shape)} and {tuple(probs.shape)}."
        )
    _check_one_device(atoms=atoms, targets=targets, probs=probs)
    return (_opaque_project if torch.compiler.is_compiling() else _project)(atoms, targets, probs)


def _project(atoms: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
    backend = _backend(targets, atoms, probs)
    if backend is None:
        return reference.project(atoms, targets, probs)
    return backend.project(atoms, targets, probs)


_opaque_project = torch.library.custom_op("fox_kernels::project", _project, mutates_args=())


@_opaque_project.register_fake
def _project_shape(atoms: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
    return atoms.new_empty(targets.shape[0], *atoms.shape)


def _as_contiguous(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}: use as_tensor.")
    if torch.compiler.is_compiling():
        return tensor.detach().contiguous()
    return materialize(tensor).contiguous()


def _check_one_device(**tensors: Tensor) -> None:
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise ValueError(f"The tensors must be on one device, but have {places}.")


def _backend(*tensors: Tensor) -> Backend | None:
    """Return the back end, or None for tensors that have no memory to read, as under `vmap`."""
    readable = tensors[0].numel() and (tensors[0].is_meta or all(map(has_memory, tensors)))
    return find_backend(tensors[0].device) if readable else None


def _sort_backend(keys: Tensor, *values: Tensor) -> Backend | None:
    if torch.compiler.is_compiling():
        return None
    backend = _backend(keys, *values)
    if backend is None or keys.dtype == torch.float32:
        return backend
    return backend if backend.name == "numba" and keys.dtype in _NUMPY_SORTS else None
