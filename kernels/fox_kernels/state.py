"""The sampler's state, in one layout for every back end and every saved buffer.

Everything that changes is in these tensors, so that a captured CUDA graph stays valid. The trees
are not here: they are derived data, which a back end lays out as it likes and can rebuild.

An item's *id* only grows, and its *slot* in the ring is `id % capacity`. Its *mass* is its
unnormalised sampling probability, usually `priority ** alpha`. A *window* is a run of batches drawn
without replacement, and a slot is *cooling* from its draw until the window closes. A *held* item is
stored but cannot be drawn yet. *Top rows* are the rows of a batch that top-K chose.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from enum import IntEnum

import torch
from torch import Tensor

from fox_kernels.tensors import zeros

FANOUT = 16
"""Slots per cooling word, and children per tree node."""

SMALLEST, LARGEST = 1e-30, 1e30
"""Bounds of a stored priority and of a mass: no denormal, and no sum that overflows."""

LOOKAHEAD = 16
"""To be a top row again, an item must outrank this many entries after the ranking's frontier."""

MAX_MASS_WINDOW = 50
"""The most batches in a window that ends by mass."""

PADDING = -1
"""The id of a sequence's steps beyond its end."""

UNRANKED = 2**31 - 1
MAX_CAPACITY = 2**31 - 2 * FANOUT


class Counter(IntEnum):
    """Positions in `SamplerState.counters`."""

    HEAD = 0  # ids handed out; the next item gets this one, in slot HEAD % capacity
    DRAWABLE = 1  # slots whose priority is above 0
    SEED = 2
    BATCHES = 3  # batches ever drawn, which is also the random generator's counter
    STEPS = 4  # steps of beta's annealing
    WINDOW = 5  # number of the open window, from 1; it grows whenever every slot is freed
    WINDOW_BATCHES = 6  # batches in the open window
    COOLING = 7  # slots drawn in the open window, or carried into it
    RANKED = 8  # valid entries of `ranking`
    CURSOR = 9  # where the next top-K scan of `ranking` starts
    SCANNED = 10  # CURSOR after the latest batch; unlike CURSOR it survives a new ranking
    LAST_BATCHES = 11  # WINDOW_BATCHES of the previous window; 0 if there was none
    LAST_SCANNED = 12
    ADDED = 13  # items given a priority by add or release since the ranking was made
    PREVIOUS = 14  # valid entries of `previous`
    FRONTIER = 15  # with a mass share, the furthest that CURSOR has been in this ranking
    SAMPLES = 16  # rows drawn
    UPDATES = 17
    STALE = 18  # updates dropped because their item was gone
    NON_FINITE = 19
    FALLBACKS = 20  # batches for which too few items were left in the window


class Gauge(IntEnum):
    """Positions in `SamplerState.gauges`."""

    DRAW_RATE = 0  # sum of total mass / live mass over the open window's draws
    LAST_DRAW_RATE = 1
    MIN_PROB = 2  # smallest inclusion probability in the open window; 0 before its first batch
    LAST_MIN_PROB = 3
    EFFECTIVE_SIZE = 4  # (sum w)^2 / sum w^2 of the latest batch


@dataclass(frozen=True)
class SamplerSettings:
    """A sampler's fixed settings. The caller has checked the values."""

    capacity: int
    alpha: float = 0.6
    beta: float = 0.4
    beta_max: float = 1.0
    beta_annealing_steps: int = 500_000
    min_priority: float = 1e-6
    max_priority: float = LARGEST
    cooldown: int = 50
    window_share: float = 0.0  # 0 is off
    mass_share: float = 0.0  # 0 is off. Otherwise `cooldown` is from 2 to MAX_MASS_WINDOW.
    by_rank: bool = False
    normalize_by_buffer: bool = False

    def beta_at(self, steps: int) -> float:
        if steps >= self.beta_annealing_steps:
            return self.beta_max
        return self.beta + (self.beta_max - self.beta) * steps / self.beta_annealing_steps


@dataclass(frozen=True)
class SamplerState:
    """Contiguous tensors on one device.

    Below, `padded` is the capacity rounded up to a multiple of FANOUT.

    Attributes:
        priority: float32 (padded,). 0 marks a slot that cannot be drawn: empty, held or padding.
        mass: float32 (padded,). What draws are proportional to; 0 exactly where priority is 0.
        cooling: int64 (padded / FANOUT,). `window << 16 | bits`: slot s is cooling if the window of
            word `s // 16` is the open one and bit `s % 16` is set. Raising WINDOW frees them all.
        ranking: int32 (padded,). Slots by falling priority; the first RANKED are valid.
        place: int32 (padded,). A slot's rank: its index in `ranking`, or UNRANKED if it has none
            or was overwritten since.
        previous: int32 (padded,) with a mass share, and otherwise empty. The slots of the latest
            batch that was not plain; the first PREVIOUS are valid.
        counters: int64, indexed by `Counter`.
        gauges: float64, indexed by `Gauge`.
    """

    priority: Tensor
    mass: Tensor
    cooling: Tensor
    ranking: Tensor
    place: Tensor
    previous: Tensor
    counters: Tensor
    gauges: Tensor

    @classmethod
    def empty(
        cls, capacity: int, seed: int, device: torch.device | str = "cpu", by_mass: bool = False
    ) -> SamplerState:
        """Return an empty state. Pass `by_mass` if the sampler's settings have a mass share."""
        groups = -(-capacity // FANOUT)
        state = cls(
            priority=zeros(groups * FANOUT, torch.float32, device),
            mass=zeros(groups * FANOUT, torch.float32, device),
            cooling=zeros(groups, torch.int64, device),
            ranking=zeros(groups * FANOUT, torch.int32, device),
            place=zeros(groups * FANOUT, torch.int32, device).fill_(UNRANKED),
            previous=zeros(groups * FANOUT if by_mass else 0, torch.int32, device),
            counters=zeros(len(Counter), torch.int64, device),
            gauges=zeros(len(Gauge), torch.float64, device),
        )
        state.counters[Counter.SEED] = seed
        state.counters[Counter.WINDOW] = 1
        return state

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
