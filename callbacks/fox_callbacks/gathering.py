"""Exchange Python objects among the processes of a distributed run, through host memory."""

from functools import lru_cache
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def gather_objects(value: T) -> list[T]:
    """Return every process's value, in rank order. A collective call."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, _host_group(dist.group.WORLD))
    return values


@lru_cache(maxsize=1)
def _host_group(world: Any) -> Any:
    """NCCL would hold every process's pickle on every GPU, and a pickle may be a whole replay."""
    backend = dist.get_backend(world)
    uses_gpu = "nccl" in backend and "gloo" not in backend
    return dist.new_group(backend="gloo") if uses_gpu and dist.is_gloo_available() else None
