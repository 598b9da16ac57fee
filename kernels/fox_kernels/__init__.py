"""Sort, projection and prioritized sampling, with a Numba and a CUDA back end."""

from fox_kernels.dispatch import replay_device
from fox_kernels.functions import project, sort, sort_by_key

__all__ = ["project", "replay_device", "sort", "sort_by_key"]
