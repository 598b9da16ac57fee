"""Collective operations among the processes that train one agent."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fox_callbacks.gathering import gather_objects

T = TypeVar("T")


class ProcessGroup(NamedTuple):
    """This process's rank, and the world size. With one process, nothing is communicated.

    Every process must call the collectives at the same points, or the others deadlock.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, trainer: Any) -> "ProcessGroup":
        return cls(trainer.global_rank, trainer.world_size)

    def gather(self, value: T) -> list[T]:
        """Return every process's value, in rank order."""
        return gather_objects(value) if self.size > 1 else [value]

    def average(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor.div_(self.size))

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Average the gradients in one all-reduce, since latency dominates the cost."""
        if self.size > 1:
            gradients = [p.grad for p in parameters if p.grad is not None]
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            self.average(flat)
            parts = flat.split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view_as(gradient))
