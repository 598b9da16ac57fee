"""The only code that asks CuPy to compile or launch anything."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import torch

from fox_kernels.cuda import source

_streams: dict[tuple[int, int], Any] = {}


def prepare(device: int) -> None:
    """Compile and load every kernel for a GPU, so that none does so inside a graph's capture."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # Makes the GPU's context current, which is how CuPy finds it.
        for file in source.files():
            for kernel in _module(file).values():
                kernel.compile()


def versions() -> str:
    """Return the versions of CuPy, the compiler and the driver."""
    import cupy

    module = Path("/proc/driver/nvidia/version")  # CUDA's own number omits the driver's release
    release = module.read_text() if module.exists() else ""
    cuda = cupy.cuda.nvrtc.getVersion(), cupy.cuda.runtime.driverGetVersion()
    return f"{cupy.__version__} {cuda} {release}"


def launch(file: str, name: str, device: int, blocks: int, threads: int, args: list[Any]) -> None:
    """Queue a kernel on torch's current stream of a GPU. Nothing here checks ``args``."""
    if device < 0:
        raise ValueError(f"{name} runs on a CUDA GPU, but its tensors are in host memory")
    if device == torch.cuda.current_device():
        _module(file)[name]((blocks,), (threads,), tuple(args), stream=_current_stream(device))
    else:
        with torch.cuda.device(device):
            launch(file, name, device, blocks, threads, args)


@cache
def _module(file: str) -> dict[str, Any]:
    """Return a file's kernels by name. CuPy compiles them once per GPU and caches them on disk."""
    import cupy

    module = cupy.RawModule(code=source.text(file), options=source.OPTIONS)
    return {name: module.get_function(name) for name in source.signatures(file)}


def _current_stream(device: int) -> Any:
    # Asked at every launch, since a graph is captured on a stream of its own. The raw handle is
    # what Triton's launcher uses: building the two Stream objects would cost as much as a launch.
    key = (device, torch._C._cuda_getCurrentRawStream(device))
    stream = _streams.get(key)
    if stream is None:
        import cupy

        stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream(device))
        _streams[key] = stream
    return stream
