"""The values that a module was fed, kept until a callback sorts them."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from fox_callbacks.gathering import gather_objects
from fox_kernels import sort

DEFAULT_CAPACITY = 65_536
_POOLS: "WeakValueDictionary[int, Pool]" = WeakValueDictionary()


class Pool(nn.Module):
    """A ring of the last `capacity` rows of `width` values.

    A capacity of None is `DEFAULT_CAPACITY`, with reservoir sampling (Vitter 1985): if more rows
    than that arrive between two reads, the pool holds a uniform sample of them all.

    The rows are extra state and not a buffer: each process collects its own, and
    DistributedDataParallel would overwrite a buffer with rank 0's.
    """

    def __init__(self, capacity: int | None, width: int = 1) -> None:
        super().__init__()
        if capacity is not None and capacity < 1:
            raise ValueError(f"window must be at least 1, not {capacity}.")
        self.window = capacity
        self._capacity = capacity or DEFAULT_CAPACITY
        self._ring = torch.empty(0, width)
        self._added = 0
        self._unread = 0
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()  # or a copy's compiled code would feed the original

    @torch.inference_mode(False)
    def _register(self) -> None:
        self._handle = torch.tensor([id(self)], device="cpu")
        _POOLS[id(self)] = self

    def add(self, rows: Tensor) -> None:
        """Append rows, (n, width). Under `torch.compile` this is one opaque operation."""
        if torch.compiler.is_compiling():
            _add_by_handle(self._handle, rows.detach())
        else:
            self._append(rows)

    @torch.inference_mode(False)  # a ring made in inference mode could not be written outside it
    def _append(self, rows: Tensor) -> None:
        rows, free = rows.detach(), max(self._capacity - self._unread, 0)
        rows, overflow = (
            (rows[-self._capacity :], rows[:0]) if self.window else (rows[:free], rows[free:])
        )
        if len(self._ring) == 0:
            self._ring = torch.zeros(self._capacity, self._ring.shape[1], dtype=torch.float32)
        if self._ring.device != rows.device:
            self._ring = self._ring.to(rows.device)
        start = self._added % self._capacity
        before_wrap = min(len(rows), self._capacity - start)
        self._ring[start : start + before_wrap] = rows[:before_wrap]
        self._ring[: len(rows) - before_wrap] = rows[before_wrap:]
        self._added += len(rows)
        self._unread += len(rows)
        if len(overflow):
            self._sample(overflow)

    def _sample(self, rows: Tensor) -> None:
        """The n-th row replaces a random one with the chance capacity / n. Seeded, for resuming."""
        numbers = self._unread + 1 + np.arange(len(rows))
        places = (np.random.default_rng(self._unread).random(len(rows)) * numbers).astype(np.int64)
        kept = np.flatnonzero(places < self._capacity)[::-1]
        places, latest = np.unique(places[kept], return_index=True)
        pairs = np.stack([(self._added + places) % self._capacity, kept[latest]])
        slots, chosen = torch.from_numpy(pairs).to(rows.device)
        self._ring[slots] = rows[chosen].float()
        self._unread += len(rows)

    def sorted_columns(self, device: torch.device) -> list[Tensor]:
        """Each column's finite values from all processes, sorted on `device`."""
        rows, self._unread = _from_all_processes(self.rows()).to(device), 0
        return [sort(column) for column in finite_columns(rows)]

    def has_scale(self, columns: Tensor) -> bool:
        """Whether any process holds a finite value other than 0 in the columns of this mask."""
        rows = self._ring[: self._added, columns.to(self._ring.device)]
        return bool(_from_all_processes((rows.isfinite() & (rows != 0)).any().view(1)).any())

    def take_unread(self) -> list[Tensor]:
        """Each column's finite values, from all processes, that were added since the last call."""
        rows = self.rows()
        rows = _from_all_processes(rows[max(len(rows) - self._unread, 0) :])
        self._unread = 0
        return finite_columns(rows)

    def clear(self) -> None:
        self._added = self._unread = 0

    def rows(self) -> Tensor:
        """This process's rows, oldest first."""
        if self._added <= self._capacity:
            return self._ring[: self._added]
        return self._ring.roll(-(self._added % self._capacity), 0)

    def get_extra_state(self) -> Tensor:
        # One tensor, since tools that walk a state dict expect no other kind of value.
        return torch.cat([torch.tensor([float(self._unread)]), self.rows().flatten().cpu()])

    def set_extra_state(self, state: Tensor) -> None:
        width = self._ring.shape[1]
        if (len(state) - 1) % width:
            raise ValueError(
                f"The saved values do not make rows of {width}. "
                "Build the module with the columns or branches that it was saved with."
            )
        self.clear()
        if len(state) > 1:
            self.add(state[1:].reshape(-1, width))
        self._unread = int(state[0])


# Traced, the ring's position would be a constant of the graph, and each step would recompile. The
# handle is declared as changed so that the compiler keeps each call, and keeps them in order.
@torch.library.custom_op(
    "fox_callbacks::pool_add", mutates_args=["handle"], tags=[torch.Tag.cudagraph_unsafe]
)
def _add_by_handle(handle: Tensor, rows: Tensor) -> None:
    _POOLS[int(handle)]._append(rows)


def finite_columns(rows: Tensor) -> list[Tensor]:
    return [column[column.isfinite()] for column in rows.unbind(1)]


def _from_all_processes(rows: Tensor) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return rows
    return torch.cat(gather_objects(rows.cpu().clone()))
