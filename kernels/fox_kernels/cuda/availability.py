"""Load the CUDA back end, or tell the user what to install."""

from __future__ import annotations

import torch

from fox_kernels.cuda import driver, selfcheck
from fox_kernels.cuda.backend import CudaBackend
from fox_kernels.interface import Backend, BackendUnavailableError

_OLDEST_CUPY = 14
_CUDA_MAJORS = (12, 13)


def load(device: torch.device) -> Backend:
    """Return the back end for a GPU, with every kernel compiled and checked.

    Raises:
        BackendUnavailableError: with one line that gives the cause and the fix.
    """
    backend = compiled_backend(device)
    selfcheck.require_agreement(backend)
    return backend


def compiled_backend(device: torch.device) -> Backend:
    """Like `load`, without the check."""
    major = _check_torch(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    package = f"cupy-cuda{major}x"
    _check_cupy(major, package)
    try:
        driver.prepare(index)
    except Exception as error:  # CuPy's failures share no base class.
        raise BackendUnavailableError(
            f"CuPy could not build the CUDA kernels ({_summary(error)}). It needs CUDA {major}'s "
            f'compiler library and headers: pip install "{package}[ctk]"'
        ) from error
    return CudaBackend(torch.device("cuda", index))


def _check_torch(device: torch.device) -> int:
    """Check that torch can use the GPU, and return its major version of CUDA."""
    if torch.version.cuda is None:
        raise BackendUnavailableError(
            f"torch {torch.__version__} was built without CUDA: install a CUDA build of torch."
        )
    if not torch.cuda.is_available():
        raise BackendUnavailableError(
            f"torch finds no CUDA GPU: it needs one with a driver for CUDA {torch.version.cuda}."
        )
    if device.index is not None and device.index >= torch.cuda.device_count():
        raise BackendUnavailableError(
            f"There is no GPU {device}: torch finds {torch.cuda.device_count()}, counted from 0."
        )
    major = int(torch.version.cuda.split(".")[0])
    if major not in _CUDA_MAJORS:
        raise BackendUnavailableError(
            f"torch was built for CUDA {torch.version.cuda}, and the kernels need a build for "
            f"CUDA {' or '.join(map(str, _CUDA_MAJORS))}."
        )
    return major


def _check_cupy(major: int, package: str) -> None:
    install = f'pip install "{package}>={_OLDEST_CUPY}"'
    try:
        import cupy

        version = int(cupy.__version__.split(".")[0])
        built_for = cupy.cuda.driver.get_build_version() // 1000
    except Exception as error:  # A broken install can raise anything.
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise BackendUnavailableError(f"The CUDA kernels need CuPy: {install}") from None
        raise BackendUnavailableError(
            f"CuPy does not import ({_summary(error)}). Uninstall every cupy package, then: "
            f"{install}"
        ) from error
    if built_for != major:
        raise BackendUnavailableError(
            f"CuPy was built for CUDA {built_for} and torch for CUDA {major}: "
            f"pip uninstall cupy-cuda{built_for}x, then {install}"
        )
    if version < _OLDEST_CUPY:
        raise BackendUnavailableError(f"CuPy {cupy.__version__} is too old: {install}")


def _summary(error: BaseException) -> str:
    """Return an error's root cause in one line. CuPy wraps import errors in a page of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
