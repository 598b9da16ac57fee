"""The most recent values that a module was fed, kept until a callback sorts them."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fox_kernels import sort


class Pool(nn.Module):
    """A ring of the last `capacity` rows of `width` values.

    The rows are extra state and not a buffer: each process collects its own, and
    DistributedDataParallel would overwrite a buffer with rank 0's.
    """

    def __init__(self, capacity: int, width: int = 1) -> None:
        super().__init__()
        if capacity < 1:
            raise ValueError(f"window must be at least 1, not {capacity}.")
        self._capacity = capacity
        self._ring = torch.empty(0, width)
        self._added = 0
        self._unread = 0

    @torch.inference_mode(False)  # a ring made in inference mode could not be written outside it
    def add(self, rows: Tensor) -> None:
        rows = rows.detach()[-self._capacity :]
        if len(self._ring) == 0:
            self._ring = torch.zeros(self._capacity, self._ring.shape[1], dtype=torch.float32)
        self._ring = self._ring.to(rows.device)
        start = self._added % self._capacity
        before_wrap = min(len(rows), self._capacity - start)
        self._ring[start : start + before_wrap] = rows[:before_wrap]
        self._ring[: len(rows) - before_wrap] = rows[before_wrap:]
        self._added += len(rows)
        self._unread = min(self._unread + len(rows), self._capacity)

    def sorted_columns(self, device: torch.device) -> list[Tensor]:
        """Each column's finite values from all processes, sorted on `device`."""
        rows = _from_all_processes(self._rows()).to(device)
        return [sort(column[column.isfinite()]) for column in rows.unbind(1)]

    def has_scale(self) -> bool:
        """Whether any process holds a finite value other than 0."""
        rows = self._rows()
        return bool(_from_all_processes((rows.isfinite() & (rows != 0)).any().view(1)).any())

    def take_unread(self) -> Tensor:
        """The finite values, from all processes, that were added since the last call."""
        rows = self._rows()
        rows = _from_all_processes(rows[len(rows) - self._unread :])
        self._unread = 0
        return rows[rows.isfinite()]

    def _rows(self) -> Tensor:
        """Oldest first."""
        if self._added <= self._capacity:
            return self._ring[: self._added]
        return self._ring.roll(-(self._added % self._capacity), 0)

    def get_extra_state(self) -> Tensor:
        # One tensor, since tools that walk a state dict expect no other kind of value.
        return torch.cat([torch.tensor([float(self._unread)]), self._rows().flatten().cpu()])

    def set_extra_state(self, state: Tensor) -> None:
        self._added = 0
        if len(state) > 1:
            self.add(state[1:].reshape(-1, self._ring.shape[1]))
        self._unread = min(int(state[0]), self._added)


def _from_all_processes(rows: Tensor) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return rows
    parts = [rows] * dist.get_world_size()
    dist.all_gather_object(parts, rows.cpu().clone())
    return torch.cat(parts)
