"""What every buffer shares: which rows are drawn, whatever the rows hold."""

from __future__ import annotations

import dataclasses
import secrets
import threading
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fox_agent.errors import InvalidInputError, InvalidTypeError, SettingError
from fox_agent.replay import snapshot
from fox_agent.replay.memory import require_memory
from fox_agent.replay.options import Options, real, whole
from fox_agent.replay.storage import Storage, as_tensor
from fox_kernels import replay_device
from fox_kernels.dispatch import backend_for
from fox_kernels.interface import Backend
from fox_kernels.state import (
    LARGEST,
    MAX_CAPACITY,
    SMALLEST,
    UNRANKED,
    Counter,
    Gauge,
    SamplerState,
)

_WINDOW_COUNTERS = slice(Counter.WINDOW_BATCHES, Counter.FRONTIER + 1)
_LONGEST_REHEARSAL = 1_000  # batches


class BaseReplay:
    """Priorities, the draw and their bookkeeping. A subclass decides what a row holds.

    The host mirrors only what `add` changes, so that nothing here has to wait for a device.
    """

    _FORMAT: str

    @torch.inference_mode(False)  # or else the state could not be written outside that mode
    def __init__(
        self,
        capacity: int,
        options: Options,
        device: torch.device | str,
        seed: int | None,
        backend: Backend | None,
    ) -> None:
        self._capacity = whole("capacity", capacity, 1)
        seed = secrets.randbits(63) if seed is None else whole("seed", seed, 0)
        self._backend = backend or backend_for(replay_device(device, for_training=False))
        self._device = self._backend.device
        by_mass = options.cooldown == "auto"
        require_memory(self._capacity, 0, self._device)
        if self._capacity > MAX_CAPACITY:
            raise SettingError("capacity", capacity, f"at most {MAX_CAPACITY:,}")

        self._options = options
        self._settings = options.for_sampler(self._capacity)
        self._state = SamplerState.empty(self._capacity, seed, self._device, by_mass)
        self._sampler = self._backend.sampler(self._settings, self._state)
        self._storage: Storage | None = None
        self._lock = threading.RLock()
        self._on_card = self._device.type == "cuda"
        self._head = 0
        self._size = 0
        self._ranked_for = 0  # the largest batch that the ranking must serve
        self._until_refresh = 0
        self._rehearsed = False
        self._warned = False

    def __len__(self) -> int:
        """The number of items that can be drawn."""
        return self._size

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size:,} of {self._capacity:,} on {self._device})"

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def device(self) -> torch.device:
        """Where the items live, and where batches are returned."""
        return self._device

    @property
    def beta(self) -> float:
        """The exponent of the weights now. On a GPU, reading it waits for the device."""
        return self._settings.beta_at(int(self._state.counters[Counter.STEPS]))

    def update_priorities(self, indices: Any, errors: Any) -> None:
        """Set each item's priority to `|error| + min_priority`.

        If an id is given twice, the last value wins. An id whose item has been overwritten is
        dropped, and a NaN or infinite error leaves the priority as it was; `metrics` counts both.
        """
        if not (
            type(indices) is Tensor
            and type(errors) is Tensor
            and indices.dtype is torch.int64
            and errors.dtype is torch.float32
            and indices.device == errors.device == self._device
            and indices.is_contiguous()
            and errors.is_contiguous()
        ):
            indices, errors = self._as_ids(indices), self._as_errors("errors", errors)
        count = indices.numel()
        if count != errors.numel():
            raise InvalidInputError(
                f"There must be one error for each index, but indices have shape "
                f"{tuple(indices.shape)} and errors {tuple(errors.shape)}."
            )
        if count:
            with self._lock:
                non_finite = self._sampler.update(indices, errors)
            if non_finite:
                self._warn_of_non_finite()

    def scale_priorities(self, factor: float) -> None:
        """Multiply every stored priority by `factor`, for when errors change their units."""
        factor = real("factor", factor, SMALLEST, LARGEST)
        with self._lock:
            priority = self._state.priority[: self._used]
            scaled = (priority.double() * factor).clamp_(SMALLEST, self._settings.max_priority)
            priority.copy_(scaled * (priority > 0))
            if not self._settings.by_rank:
                self._recompute_masses()
            self._sampler.rebuild()

    def step(self, n: int = 1) -> None:
        """Move beta `n` steps towards `beta_max`."""
        if type(n) is not int or n < 0:
            n = whole("n", n, 0)
        with self._lock:
            self._sampler.step(n)

    def refresh(self) -> None:
        """Rank the items now, for top-K and for rank-based priorities."""
        with self._lock:
            if self._ranked_for:  # otherwise the first sample does it, and knows how many to rank
                depth, interval = self._options.ranking(self._size, self._ranked_for)
                everything = self._settings.by_rank or depth > self._capacity
                self._sampler.rank(self._capacity if everything else depth)
                self._until_refresh = interval

    def before_replay(self) -> None:
        """Do a sample's work on the host. Call it before each replay of a graph that samples."""
        with self._lock:
            if self._ranked_for:
                self._count_down()

    def priorities(self, indices: Any) -> Tensor:
        """The priorities of some items, and 0 for those that are no longer stored."""
        ids = self._as_ids(indices)
        with self._lock:
            current = (ids >= max(0, self._head - self._capacity)) & (ids < self._head)
            return self._state.priority[ids % self._capacity] * current

    def metrics(self) -> dict[str, float]:
        """Statistics for a logger. This reads every priority, so call it rarely."""
        with self._lock:
            counters, size = self._state.counters.tolist(), self._size
            priority = self._state.priority[: self._used]
            low = mean = high = 0.0
            if size:
                low, high = map(float, priority.aminmax())
                if low == 0:
                    low = float(torch.where(priority > 0, priority, high).min())
                mean = float(priority.sum(dtype=torch.float64)) / size
            effective_size = float(self._state.gauges[Gauge.EFFECTIVE_SIZE])
        if counters[Counter.NON_FINITE]:
            self._warn_of_non_finite()
        return {
            "size": size,
            "utilization": size / self._capacity,
            "beta": self._settings.beta_at(counters[Counter.STEPS]),
            "priority_min": low,
            "priority_mean": mean,
            "priority_max": high,
            "samples": counters[Counter.SAMPLES],
            "updates": counters[Counter.UPDATES],
            "stale_updates": counters[Counter.STALE],
            "non_finite_updates": counters[Counter.NON_FINITE],
            "fallbacks": counters[Counter.FALLBACKS],
            "cooling_share": counters[Counter.COOLING] / max(size, 1),
            "effective_sample_size": effective_size,
        }

    def clear(self) -> None:
        """Drop every item, and reset the window and the counts. Ids and beta carry on."""
        with self._lock:
            self._state.priority[: self._used] = 0
            self._state.mass[: self._used] = 0
            self._state.counters[Counter.DRAWABLE] = 0
            self._state.counters[Counter.SAMPLES :] = 0
            self._forget_window()
            self._sampler.rebuild()
            self._size, self._warned = 0, False

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything, on the host. It loads with `torch.load(weights_only=True)`."""
        with self._lock:
            state = self._borrowed_state()
            if self._storage is not None and not self._on_card:
                state["storage"]["rows"] = state["storage"]["rows"].clone()
            return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a state of the same capacity, from any device. This buffer keeps its options.

        A state that is refused leaves the buffer as it was.
        """
        snapshot.check_header(state, self._FORMAT)
        with self._lock:
            try:
                if state["capacity"] != self._capacity:
                    raise InvalidInputError(
                        f"The saved replay has a capacity of {state['capacity']:,} and this one of "
                        f"{self._capacity:,}. Make the buffer with the saved capacity."
                    )
                options = Options.from_keywords(state["options"])
                schedule = [whole("schedule", state["schedule"][i], 0) for i in range(3)]
                sampler = snapshot.migrated(state["sampler"], state["version"])
                counters = sampler["counters"].tolist()
                used = min(counters[Counter.HEAD], self._capacity)
                snapshot.check(self._state, sampler, used)
                extra = self._parse_extra_state(state["extra"])
                storage = None
                if used or state["storage"] is not None:
                    storage = Storage.restore(
                        state["storage"], used, self._capacity, self._device, self._storage
                    )
            except (KeyError, IndexError, AttributeError, TypeError) as error:
                raise InvalidInputError(f"The saved replay is damaged: {error!r}.") from error

            snapshot.restore(self._state, sampler)
            self._head, self._size = counters[Counter.HEAD], counters[Counter.DRAWABLE]
            self._ranked_for, self._until_refresh = schedule[:2]
            self._rehearsed = bool(schedule[2])
            self._adopt(storage, extra)
            if any(getattr(options, name) != getattr(self._options, name) for name in _DRAW):
                self._recompute_masses()
                self._forget_window()
            self._sampler.rebuild()

    def __getstate__(self) -> dict[str, Any]:
        return {"arguments": self._arguments(), "state": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        state = pickled["state"]
        snapshot.check_header(state, self._FORMAT)
        type(self).__init__(self, state["capacity"], **pickled["arguments"], **state["options"])
        self.load_state_dict(state)

    def _borrowed_state(self) -> dict[str, Any]:
        """The state, sharing rows that are on the host: a full buffer may not fit there twice."""
        return {
            "format": self._FORMAT,
            "version": snapshot.VERSION,
            "capacity": self._capacity,
            "options": dataclasses.asdict(self._options),
            "sampler": snapshot.capture(self._state, self._used),
            "schedule": [self._ranked_for, self._until_refresh, int(self._rehearsed)],
            "storage": self._storage and self._storage.state_dict(self._used),
            "extra": self._extra_state(),
        }

    def _arguments(self) -> dict[str, Any]:
        """Constructor keywords beyond the capacity and the options."""
        return {"device": str(self._device)}

    def _attach(self, storage: Storage | None) -> None:
        """Start using new storage. A subclass binds its readers here."""
        self._storage = storage

    def _extra_state(self) -> dict[str, Any]:
        return {}

    def _parse_extra_state(self, extra: Mapping[str, Any]) -> Any:
        """Check what `_extra_state` gave and prepare it for `_adopt`, changing nothing."""

    def _adopt(self, storage: Storage | None, extra: Any) -> None:
        """Take over loaded storage and parsed extra state. This must not fail."""
        if storage is not self._storage:
            self._attach(storage)

    @property
    def _used(self) -> int:
        return min(self._head, self._capacity)

    def _draw(self, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, weights and the mask of top-K rows. The caller holds the lock."""
        if type(batch_size) is not int or batch_size < 1:
            batch_size = whole("batch_size", batch_size, 1)
        if not self._size:
            raise InvalidInputError("Cannot sample from an empty replay buffer. Add items first.")
        top = self._options.top_rows(batch_size)
        if batch_size > self._ranked_for and (top or self._settings.by_rank):
            self._ranked_for, self._until_refresh = batch_size, 0
        if not (self._on_card and torch.cuda.is_current_stream_capturing()):
            if self._ranked_for:
                self._count_down()
            if not self._rehearsed and self._size >= batch_size:
                return self._draw_after_rehearsal(batch_size, top)
        return self._sampler.sample(batch_size, top)

    def _count_down(self) -> None:
        if self._until_refresh <= 0:
            self.refresh()
        self._until_refresh -= 1

    def _draw_after_rehearsal(self, size: int, top: int) -> tuple[Tensor, Tensor, Tensor]:
        """Draw one window and throw it away, since weights are calibrated on the window before.

        The kernels' own forecast of a first window takes the priorities to be equal. With
        log-normal ones and top-K, it put that window's weighted mean out by 47%. "auto" needs
        no rehearsal, since its weights rest on each batch's own draws.
        """
        self._rehearsed = True
        batches = self._options.window_batches(self._size, size)
        counters = self._state.counters
        if self._options.cooldown in (0, 1, "auto") or batches > _LONGEST_REHEARSAL:
            return self._sampler.sample(size, top)
        counts = counters[Counter.SAMPLES :].clone()
        for _ in range(batches):
            self._sampler.sample(size, top)
        drawn = self._sampler.sample(size, top)
        counters[Counter.SAMPLES :] = counts
        counters[Counter.SAMPLES].add_(size)
        return drawn

    def _as_ids(self, indices: Any) -> Tensor:
        ids = as_tensor("indices", indices)
        if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
            raise InvalidTypeError(f"indices must be the integer ids of items, not {ids.dtype}.")
        return ids.to(self._device, torch.int64).contiguous()

    def _as_errors(self, name: str, errors: Any) -> Tensor:
        return as_tensor(name, errors).to(self._device, torch.float32).contiguous()

    def _recompute_masses(self) -> None:
        priority = self._state.priority[: self._used]
        masses = priority.double().pow_(self._settings.alpha).clamp_(SMALLEST, LARGEST)
        self._state.mass[: self._used] = masses * (priority > 0)

    def _forget_window(self) -> None:
        """Start again as if nothing had been drawn or ranked."""
        self._state.counters[_WINDOW_COUNTERS] = 0
        self._state.counters[Counter.WINDOW] += 1
        self._state.gauges.zero_()
        self._state.place[: self._used] = UNRANKED
        self._ranked_for, self._until_refresh, self._rehearsed = 0, 0, False

    def _warn_of_non_finite(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "Some errors given to the replay buffer were NaN or infinite, so those items kept "
                "their priorities. Check the rewards and the learning rate. This is reported once; "
                "metrics()['non_finite_updates'] keeps count.",
                RuntimeWarning,
                stacklevel=3,
            )


_DRAW = ("alpha", "strategy", "cooldown", "window_share", "topk_fraction")
"""The options that saved masses and a saved window depend on."""
