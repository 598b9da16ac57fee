"""The CUDA back end: CUDA C++ files that CuPy compiles, run on torch's memory and current stream.

Importing this package needs neither CuPy nor a GPU.
"""

from fox_kernels.cuda.availability import load

__all__ = ["load"]
