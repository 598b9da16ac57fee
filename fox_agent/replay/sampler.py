"""The prioritized sampler: the host's side of the priority kernels. It deals in ids, not rows.

`fox_kernels.state` defines the terms: id, slot, mass, window, held item and top row.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.replay.options import SamplingOptions
from fox_kernels.interface import Backend
from fox_kernels.state import LARGEST, SMALLEST, UNRANKED, Counter, Gauge, SamplerState

_WINDOW_COUNTERS = slice(Counter.WINDOW_BATCHES, Counter.FRONTIER + 1)
_STATISTICS = slice(Counter.SAMPLES, None)
_MAX_CALIBRATION = 1_000  # batches
_NOT_STEADY = (0, 0, False)

_DRAW_OPTIONS = ("alpha", "strategy", "cooldown", "window_share", "topk_fraction")
"""The options that saved masses and a saved window depend on."""


class DrawPlan(NamedTuple):
    """What `PrioritySampler.draw` is to do, fixed beforehand so that it can be retried."""

    size: int
    top: int
    ranked_for: int
    countdown: int
    first_batch: int
    end_batch: int  # more than one past the first if a window is drawn for calibration
    statistics: Tensor | None  # after a calibration, the counts that leave its batches out


class SamplerSnapshot(NamedTuple):
    """A saved sampler that has been validated."""

    options: SamplingOptions
    tensors: Mapping[str, Tensor]
    ranked_for: int
    countdown: int
    calibrated: bool


class PrioritySampler:
    """The priorities, the schedule of rankings, and the draws.

    The buffer locks it and validates all arguments. Every method that changes it, apart from
    `draw_captured`, is idempotent, as `guard.py` requires.

    Attributes:
        head: The next item's id. This and the next three mirror the kernels' counters on the host,
            so that reading them never waits for a GPU.
        size: How many items can be drawn. The buffer keeps it up to date.
        batches: How many batches were drawn. It lags once a CUDA graph has sampled.
        beta_steps: The steps of annealing, as of the latest `anneal_to`.
        ranked_for: The largest batch that the ranking must serve, or 0 if none is needed yet.
        countdown: Batches until the next ranking.
        calibrated: Whether the weights need no calibration, or have had it. See `plan`.
        steady: The latest batch's size, its number of top rows, and whether it used the ranking.
            Another batch of that size needs no plan. The size is 0 if the next one does.
        latest_ids: The latest batch's ids, which an update need not validate.
        retrying: Whether an interrupted change is being retried.
    """

    def __init__(
        self, capacity: int, options: SamplingOptions, seed: int, backend: Backend
    ) -> None:
        self.capacity, self.options = capacity, options
        self.settings = options.for_kernels(capacity)
        self.state = SamplerState.empty(capacity, seed, backend.device, options.cooldown == "auto")
        self.kernels = backend.sampler(self.settings, self.state)
        self.head = self.size = self.batches = self.beta_steps = 0
        self.ranked_for = self.countdown = 0
        self.calibrated = self.retrying = False
        self.steady = _NOT_STEADY
        self.latest_ids = object()

    @property
    def used(self) -> int:
        """How many slots have ever been written."""
        return min(self.head, self.capacity)

    def read_counters(self) -> None:
        """Set the host's mirrors from the kernels' counters. This waits for a GPU."""
        counters = self.state.counters.tolist()
        self.head, self.size = counters[Counter.HEAD], counters[Counter.DRAWABLE]
        self.batches, self.beta_steps = counters[Counter.BATCHES], counters[Counter.STEPS]

    def ids_of(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the ids of the items now in these slots."""
        newest = self.head - 1
        return newest - (newest - slots) % self.capacity

    def priorities(self, ids: Tensor) -> Tensor:
        stored = (ids >= max(0, self.head - self.capacity)) & (ids < self.head)
        return self.state.priority[ids % self.capacity] * stored

    def metrics(self) -> dict[str, float]:
        counters, size = self.state.counters.tolist(), self.size
        priority = self.state.priority[: self.used]
        low = mean = high = 0.0
        if size:
            low, high = map(float, priority.aminmax())
            if low == 0:
                low = float(torch.where(priority > 0, priority, high).min())
            mean = float(priority.sum(dtype=torch.float64)) / size
        return {
            "size": size,
            "utilization": size / self.capacity,
            "beta": self.settings.beta_at(counters[Counter.STEPS]),
            "priority_min": low,
            "priority_mean": mean,
            "priority_max": high,
            "samples": counters[Counter.SAMPLES],
            "updates": counters[Counter.UPDATES],
            "stale_updates": counters[Counter.STALE],
            "non_finite_updates": counters[Counter.NON_FINITE],
            "fallbacks": counters[Counter.FALLBACKS],
            "cooling_share": counters[Counter.COOLING] / max(size, 1),
            "effective_sample_size": float(self.state.gauges[Gauge.EFFECTIVE_SIZE]),
        }

    def add_until(self, head: int, errors: Tensor | None = None, held: bool = False) -> None:
        """Add items until the next id is `head`. `held` ones are not drawn until released."""
        if self.head < head:
            self.kernels.add(head - self.head, errors, held)
            self.head = head

    def release(self, ids: Tensor) -> None:
        """Make held items drawable, at the highest priority now stored."""
        # Only a retry checks whether that has happened, since the check waits for a GPU.
        if not (self.retrying and self.state.priority[ids[0] % self.capacity] > 0):
            self.kernels.release(ids)

    def anneal_to(self, steps: int) -> None:
        """Advance beta's annealing to that many steps, unless it is further already."""
        if steps > self.beta_steps:
            self.kernels.step(steps - self.beta_steps)
            self.beta_steps = steps

    def set_priorities(self, priorities: Tensor) -> None:
        """Replace the priorities of all used slots."""
        self.state.priority[: self.used] = priorities
        if not self.settings.by_rank:
            self._recompute_masses()
        self.kernels.rebuild()

    def plan(self, size: int, may_calibrate: bool = True) -> DrawPlan:
        """Return the plan for the next batch, changing nothing.

        A fixed window's weights are calibrated on the window before, so the first batch is preceded
        by a window that is discarded. Without it the kernels assume equal priorities, which with
        log-normal ones and top-K biased the first window's weighted mean by 47%. "auto" needs no
        calibration, since its weights come from each batch's own draws.
        """
        top = self.options.top_rows(size)
        ranked_for, countdown = self.ranked_for, self.countdown
        if size > ranked_for and (top or self.settings.by_rank):
            ranked_for, countdown = size, 0
        end, statistics = self.batches + 1, None
        if may_calibrate and not self.calibrated and self.size >= size:
            window = self.options.window_batches(self.size, size)
            if self.options.cooldown not in (0, 1, "auto") and window <= _MAX_CALIBRATION:
                end, statistics = end + window, self.state.counters[_STATISTICS].clone()
                statistics[0].add_(size)
        return DrawPlan(size, top, ranked_for, countdown, self.batches, end, statistics)

    def draw(self, plan: DrawPlan) -> Any:
        """Carry out a plan. Return the batch's ids, weights and mask of top rows."""
        size, top, ranked_for, countdown, first_batch, end_batch, statistics = plan
        drawn = None
        try:
            if ranked_for and (countdown > 0 or self.batches == first_batch):
                self.steady, self.ranked_for = _NOT_STEADY, ranked_for
                self.rank_if_due(countdown, 1)
            while self.batches < end_batch:
                drawn = self.kernels.sample(size, top)
                self.latest_ids = drawn[0]
                self.batches += 1
        except (MemoryError, torch.OutOfMemoryError):
            if not self.retrying:  # a retry gives the batch up, or it would block every later call
                raise
        if statistics is not None:
            self.state.counters[_STATISTICS] = statistics
        if self.size >= size:
            self.calibrated = True
        self.steady = (size, top, ranked_for > 0) if self.calibrated else _NOT_STEADY
        return drawn

    def draw_captured(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Record a draw in a CUDA graph. Its rankings are made outside, by `rank_if_due`."""
        plan = self.plan(size, may_calibrate=False)
        self.ranked_for, self.countdown, self.steady = plan.ranked_for, plan.countdown, _NOT_STEADY
        return self.kernels.sample(size, plan.top)

    def rank_if_due(self, countdown: int, batches: int) -> None:
        """Rank the items if `countdown` has run out, and then subtract `batches` from it."""
        if countdown <= 0:
            depth, countdown = self.options.ranking_schedule(self.size, self.ranked_for)
            everything = self.settings.by_rank or depth > self.capacity
            self.kernels.rank(self.capacity if everything else depth)
        self.countdown = countdown - batches

    def next_window(self) -> Tensor:
        """Return the number after the open window's, for `clear`."""
        return self.state.counters[Counter.WINDOW] + 1

    def clear(self, window: Tensor) -> None:
        """Drop every item and zero the statistics, in the window of that number."""
        self.state.priority[: self.used] = 0
        self.state.mass[: self.used] = 0
        self.state.counters[Counter.DRAWABLE] = 0
        self.state.counters[_STATISTICS] = 0
        self._reset_window(window)
        self.kernels.rebuild()
        self.size = 0

    def snapshot(self) -> SamplerSnapshot:
        tensors = {name: each.to("cpu", copy=True) for name, each in self.state.tensors().items()}
        schedule = self.ranked_for, self.countdown, self.calibrated
        return SamplerSnapshot(self.options, tensors, *schedule)

    def restore(self, saved: SamplerSnapshot) -> None:
        """Overwrite the state in place. Masses saved under other options are recomputed."""
        for name, tensor in self.state.tensors().items():
            values = saved.tensors[name]
            tensor[: len(values)] = values[: len(tensor)]  # a fixed window has no `previous`
            tensor[len(values) :] = UNRANKED if name == "place" else 0
        self.read_counters()
        self.ranked_for, self.countdown = saved.ranked_for, saved.countdown
        self.calibrated, self.steady = saved.calibrated, _NOT_STEADY
        if any(getattr(saved.options, n) != getattr(self.options, n) for n in _DRAW_OPTIONS):
            self._recompute_masses()
            self._reset_window(self.next_window())
        self.kernels.rebuild()

    def _recompute_masses(self) -> None:
        priority = self.state.priority[: self.used]
        masses = priority.double().pow_(self.settings.alpha).clamp_(SMALLEST, LARGEST)
        self.state.mass[: self.used] = masses * (priority > 0)

    def _reset_window(self, window: Tensor) -> None:
        """Start the window of that number as if nothing had been drawn or ranked."""
        self.state.counters[_WINDOW_COUNTERS] = 0
        self.state.counters[Counter.WINDOW] = window
        self.state.gauges.zero_()
        self.state.place[: self.used] = UNRANKED
        self.ranked_for, self.countdown, self.calibrated = 0, 0, False
        self.steady = _NOT_STEADY
