"""The CPU back end: Numba kernels over torch's memory."""

from fox_kernels.cpu.backend import load

__all__ = ["load"]
