"""What every buffer shares: which rows are drawn, whatever the rows hold."""

from __future__ import annotations

import dataclasses
import os
import secrets
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from fox_agent.errors import InvalidInputError, SettingError
from fox_agent.io.atomic import replacing
from fox_agent.replay import disk, files, limits, snapshot
from fox_agent.replay.guard import Guarded
from fox_agent.replay.memory import require_memory, require_room
from fox_agent.replay.options import Options, real, whole
from fox_agent.replay.storage import Layout, Storage
from fox_agent.replay.values import as_errors, as_ids, is_ready
from fox_kernels import replay_device
from fox_kernels.dispatch import backend_for
from fox_kernels.interface import Backend
from fox_kernels.state import LARGEST, SMALLEST, UNRANKED, Counter, Gauge, SamplerState

_WINDOW_COUNTERS = slice(Counter.WINDOW_BATCHES, Counter.FRONTIER + 1)
_LONGEST_REHEARSAL = 1_000  # batches
_NO_ROUTINE = (0, 0, False)
_LONG_STEP = 2**32
_DRAW_BYTES = 64  # per row of a batch, at most: its id, weight and the like


class BaseReplay(Guarded):
    """Priorities, the draw and their bookkeeping. A subclass decides what a row holds.

    The host mirrors a few counters, so that nothing here has to wait for a device. A method whose
    first argument is `again` is a change for `_surely`.
    """

    _FORMAT: str
    _READS = 1  # rows that are read for each one drawn

    @torch.inference_mode(False)  # or else the state could not be written outside that mode
    def __init__(
        self,
        capacity: int,
        options: Options,
        device: torch.device | str,
        seed: int | None,
        backend: Backend | None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._capacity = whole("capacity", capacity, 1)
        seed = secrets.randbits(63) if seed is None else whole("seed", seed, 0)
        self._backend = backend or backend_for(replay_device(device, for_training=False))
        self._device = self._backend.device
        self._directory = None if directory is None else disk.prepared(directory, self._device)
        by_mass = options.cooldown == "auto"
        require_memory(self._capacity, 0, self._device)
        if self._capacity > limits.CAPACITY:
            raise SettingError("capacity", capacity, f"at most {limits.CAPACITY:,}")

        self._options = options
        self._settings = options.for_sampler(self._capacity)
        self._state = SamplerState.empty(self._capacity, seed, self._device, by_mass)
        self._sampler = self._backend.sampler(self._settings, self._state)
        self._storage: Storage | None = None
        self._on_gpu = self._device.type == "cuda"
        self._on_disk = directory is not None
        self._away = None if self._device.type == "cpu" else self._device
        self._head = 0
        self._size = 0
        self._batches = 0  # behind the kernels' count, once a graph has sampled
        self._largest_batch = 0  # that is known to fit
        self._routine = _NO_ROUTINE  # the latest size, its top rows, and whether items are ranked
        self._drawn = object()  # the latest ids, which an update need not check
        self._ranked_for = 0  # the largest batch that the ranking must serve
        self._until_refresh = 0
        self._rehearsed = False
        self._warned = False
        super().__init__()

    def __len__(self) -> int:
        """The number of items that can be drawn."""
        self._catch_up()
        return self._size

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} of {self._capacity:,} on {self._device})"

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def device(self) -> torch.device:
        """Where the items live, and where batches are returned."""
        return self._device

    @property
    def nbytes(self) -> int:
        """The bytes set aside for the items' fields, which is 0 before the first `add`."""
        return 0 if self._storage is None else self._storage.nbytes

    @property
    def beta(self) -> float:
        """The exponent of the weights now. On a GPU, reading it waits for the device."""
        self._catch_up()
        return self._settings.beta_at(int(self._state.counters[Counter.STEPS]))

    def update_priorities(self, indices: Any, errors: Any) -> None:
        """Set each item's priority to `|error| + min_priority`.

        If an id is given twice, the last value wins. An id whose item has been overwritten is
        dropped, and a NaN or infinite error leaves the priority as it was; `metrics` counts both.
        The id -1, which pads a sequence, is passed over.
        """
        if not (indices is self._drawn or is_ready(indices, torch.int64, self._away)):
            indices = as_ids(indices, self._device)
        if not is_ready(errors, torch.float32, self._away):
            errors = as_errors("errors", errors, self._device)
        count = indices.numel()
        if count != errors.numel():
            raise InvalidInputError(
                f"There must be one error for each index, but indices have shape "
                f"{tuple(indices.shape)} and errors {tuple(errors.shape)}."
            )
        if count:
            with self._lock:
                if self._unfinished or self._forked:
                    self._prepare()
                non_finite = self._sampler.update(indices, errors)
            if non_finite:
                self._warn_of_non_finite()

    def scale_priorities(self, factor: float) -> None:
        """Multiply every stored priority by `factor`, for when errors change their units."""
        factor = real("factor", factor, SMALLEST, LARGEST)
        with self._lock:
            self._prepare()
            priority = self._state.priority[: self._used]
            scaled = (priority.double() * factor).clamp_(SMALLEST, self._settings.max_priority)
            self._surely(self._set_priorities, scaled.mul_(priority > 0))

    def step(self, n: int = 1) -> None:
        """Move beta `n` steps towards `beta_max`."""
        with self._lock:
            if self._unfinished or self._forked:
                self._prepare()
            if type(n) is not int or not 0 <= n < _LONG_STEP:
                n = whole("n", n, 0)
                if n >= _LONG_STEP:  # stop at the end, so that the count cannot overflow
                    taken = int(self._state.counters[Counter.STEPS])
                    n = min(n, max(0, self._options.beta_annealing_steps - taken))
            self._sampler.step(n)

    def refresh(self) -> None:
        """Rank the items now, for top-K and for rank-based priorities."""
        with self._lock:
            self._prepare()
            if self._ranked_for:  # otherwise the first sample does it, and knows how many to rank
                self._surely(self._count_down, 0, 0)

    def before_replay(self) -> None:
        """Do a sample's work on the host. Call it before each replay of a graph that samples."""
        with self._lock:
            self._prepare()
            if self._ranked_for:
                self._surely(self._count_down, self._until_refresh, 1)

    def priorities(self, indices: Any) -> Tensor:
        """The priorities of some items, and 0 for those that are no longer stored."""
        ids = as_ids(indices, self._device)
        with self._lock:
            self._settle()
            current = (ids >= max(0, self._head - self._capacity)) & (ids < self._head)
            return self._state.priority[ids % self._capacity] * current

    def metrics(self) -> dict[str, float]:
        """Statistics for a logger. This reads every priority, so call it rarely."""
        with self._lock:
            self._settle()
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
            self._prepare()
            self._surely(self._empty, self._state.counters[Counter.WINDOW] + 1)

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """Everything, on the host. It loads with `torch.load(weights_only=True)`.

        Args:
            copy: If false, the state shares the items that are on the host, so that a large buffer
                need not fit twice. Write it out before the next `add`.
        """
        with self._lock:
            state = self._borrowed_state()
            if copy and self._storage is not None and not self._on_gpu:
                stored = state["storage"]
                stacks = stored["frames"].values()
                size = stored["rows"].numel() + sum(b.numel() for s in stacks for b in s["blocks"])
                advice = "Use save, or state_dict(copy=False)."
                require_room("A copy of the replay buffer", size, torch.device("cpu"), advice)
                stored["rows"] = stored["rows"].clone()
                for stack in stacks:
                    stack["blocks"] = [block.clone() for block in stack["blocks"]]
            return state

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole buffer to a file. An existing file is replaced only once that is done."""
        with self._lock, replacing(path) as file:
            torch.save(self._borrowed_state(), file)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str = "cpu",
        *,
        directory: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Read a buffer that `save` wrote, with its options. No code in the file is run.

        A file that differs from what was written is refused, with its name. `device` and
        `directory` are as for the constructor.
        """
        with files.naming(path):
            state = files.read(path)
            arguments = cls._saved_arguments(state)
        replay = cls(**arguments, device=device, directory=directory)
        with files.naming(path):
            replay.load_state_dict(state)
        return replay

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a state of the same capacity, from any device. This buffer keeps its options.

        A state that is refused leaves the buffer as it was.
        """
        snapshot.check_header(state, self._FORMAT)
        with self._lock:
            if self._on_disk:  # whose file a forked child must not write
                self._prepare()
            self._settle()
            try:
                if state["capacity"] != self._capacity:
                    raise InvalidInputError(
                        f"The saved replay has a capacity of {state['capacity']:,} and this one of "
                        f"{self._capacity:,}. Make the buffer with the saved capacity."
                    )
                options = Options.from_saved(state["options"])
                schedule = [whole("schedule", state["schedule"][i], 0) for i in range(3)]
                sampler = snapshot.migrated(state["sampler"], state["version"])
                counters = sampler["counters"].tolist()
                used = min(counters[Counter.HEAD], self._capacity)
                snapshot.check(self._state, sampler, used)
                extra = self._parse_extra_state(state)
                storage = fill = None
                if used or state["storage"] is not None:
                    place = self._capacity, self._device, self._directory
                    storage, fill = Storage.for_state(
                        state["storage"], used, place, self._storage, self._widened(extra)
                    )
            except (KeyError, IndexError, AttributeError, TypeError) as error:
                raise InvalidInputError(f"The saved replay is damaged: {error!r}.") from error

            self._surely(self._take_over, sampler, schedule, options, storage, fill, extra)

    def __getstate__(self) -> dict[str, Any]:
        return {"arguments": self._arguments(), "state": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        state = pickled["state"]
        snapshot.check_header(state, self._FORMAT)
        options = dataclasses.asdict(Options.from_saved(state["options"]))
        type(self).__init__(self, state["capacity"], **pickled["arguments"], **options)
        self.load_state_dict(state)

    def _borrowed_state(self) -> dict[str, Any]:
        """The state, sharing rows that are on the host: a full buffer may not fit there twice."""
        with self._lock:
            self._prepare_to_read()
        return {
            "format": self._FORMAT,
            "version": snapshot.VERSION,
            "capacity": self._capacity,
            "options": dataclasses.asdict(self._options),
            "sampler": snapshot.capture(self._state, self._used),
            "schedule": [self._ranked_for, self._until_refresh, int(self._rehearsed)],
            "storage": self._storage and self._storage.state_dict(self._head),
            "extra": self._extra_state(),
        }

    def _arguments(self) -> dict[str, Any]:
        """Constructor keywords beyond the capacity and the options."""
        return {"device": str(self._device), "directory": self._directory}

    @classmethod
    def _saved_arguments(cls, state: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments that a state fixes."""
        snapshot.check_header(state, cls._FORMAT)
        options = dataclasses.asdict(Options.from_saved(state["options"]))
        return {"capacity": whole("capacity", state["capacity"], 1), **options}

    def _attach(self, storage: Storage | None) -> None:
        """Start using new storage. A subclass binds its readers first."""
        self._storage = storage

    def _extra_state(self) -> dict[str, Any]:
        return {}

    def _parse_extra_state(self, state: Mapping[str, Any]) -> Any:
        """Check what `_extra_state` gave and prepare it for `_adopt`, changing nothing."""

    def _widened(self, extra: Any) -> Layout:
        """Today's layout of the fields that earlier versions saved with fewer bytes."""
        return {}

    def _adopt(self, storage: Storage | None, extra: Any) -> None:
        """Take over loaded storage and parsed extra state. This must not fail, and may repeat."""
        self._attach(storage)

    @property
    def _used(self) -> int:
        return min(self._head, self._capacity)

    def _catch_up(self) -> None:
        """`_settle`, for a call that does not otherwise need the lock."""
        if self._unfinished:
            with self._lock:
                self._settle()

    def _stored(self, indices: Any) -> Tensor:
        """The ids, if each is that of an item that could be drawn. The caller holds the lock."""
        self._prepare_to_read()
        ids = as_ids(indices, self._device)
        if len(missing := ids[self.priorities(ids) == 0]):
            raise InvalidInputError(
                f"No item with the id {int(missing[0])} is stored: it has been overwritten or "
                "cleared, or is not complete yet. priorities(ids) is 0 for each such id."
            )
        if self._storage is None:
            raise InvalidInputError("Cannot read from an empty replay buffer. Add items first.")
        self._require_reading(ids.numel(), "Ask for fewer ids.")
        return ids

    def _require_reading(self, count: int, advice: str) -> None:
        assert self._storage is not None
        needed = count * (self._READS * self._storage.read_bytes + _DRAW_BYTES)
        require_room(f"A batch of {count:,}", needed, self._device, advice)

    def _recount(self) -> None:
        counters = self._state.counters.tolist()
        self._head, self._size = counters[Counter.HEAD], counters[Counter.DRAWABLE]
        self._batches = counters[Counter.BATCHES]

    def _draw(self, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, weights and the mask of top-K rows. The caller holds the lock."""
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            size, top, self._ranked_for, self._until_refresh, *_ = self._plan(batch_size, False)
            self._routine = _NO_ROUTINE
            return self._sampler.sample(size, top)
        size, top, ranked = self._routine
        first, countdown = self._batches, self._until_refresh
        due = (ranked and countdown <= 0) or self._unfinished or self._forked
        if due or type(batch_size) is not int or batch_size != size or not size:
            return self._surely(self._draw_planned, *self._plan(batch_size))
        # The usual draw, with `_surely` and `_draw_planned` written out, for speed.
        try:
            drawn = self._sampler.sample(size, top)
            self._drawn, self._batches = drawn[0], first + 1
            self._until_refresh = countdown - ranked
        except BaseException:
            plan = size, top, self._ranked_for, countdown, first, 1, None
            self._unfinished = self._draw_planned, plan
            self._settle()
            raise
        return drawn

    def _checked_batch(self, size: int) -> int:
        self._prepare()
        if type(size) is not int or not 0 < size <= self._largest_batch:
            size = whole("batch_size", size, 1, limits.BATCH_SIZE)
            if self._storage is not None:
                self._require_reading(size, "Lower batch_size.")
                self._largest_batch = max(size, self._largest_batch)
        if not self._size:
            raise InvalidInputError("Cannot sample from an empty replay buffer. Add items first.")
        return size

    def _plan(self, batch_size: int, may_rehearse: bool = True) -> tuple[Any, ...]:
        """The arguments of `_draw_planned`.

        A first window is drawn and thrown away, since weights are calibrated on the window before.
        The kernels' own forecast of it takes the priorities to be equal. With log-normal ones and
        top-K, it put that window's weighted mean out by 47%. "auto" needs no rehearsal, since its
        weights rest on each batch's own draws.
        """
        size = self._checked_batch(batch_size)
        top = self._options.top_rows(size)
        ranked_for, countdown = self._ranked_for, self._until_refresh
        if size > ranked_for and (top or self._settings.by_rank):
            ranked_for, countdown = size, 0
        draws, counts = 1, None
        if may_rehearse and not self._rehearsed and self._size >= size:
            batches = self._options.window_batches(self._size, size)
            if self._options.cooldown not in (0, 1, "auto") and batches <= _LONGEST_REHEARSAL:
                draws, counts = batches + 1, self._state.counters[Counter.SAMPLES :].clone()
                counts[0].add_(size)
        return size, top, ranked_for, countdown, self._batches, draws, counts

    def _draw_planned(
        self,
        again: bool,
        size: int,
        top: int,
        ranked_for: int,
        countdown: int,
        first: int,
        draws: int,
        counts: Tensor | None,
    ) -> Any:
        """Draw `draws` batches from number `first` on, and leave the counts at `counts`."""
        drawn = None
        try:
            if ranked_for and (countdown > 0 or self._batches == first):
                self._routine, self._ranked_for = _NO_ROUTINE, ranked_for
                self._count_down(again, countdown, 1)
            while self._batches < first + draws:
                drawn = self._sampler.sample(size, top)
                self._drawn = drawn[0]
                self._batches += 1
        except (MemoryError, torch.OutOfMemoryError):
            if not again:  # a batch that does not fit is given up, or no later call could work
                raise
        if counts is not None:
            self._state.counters[Counter.SAMPLES :] = counts
        if self._size >= size:
            self._rehearsed = True
        self._routine = (size, top, ranked_for > 0) if self._rehearsed else _NO_ROUTINE
        return drawn

    def _count_down(self, again: bool, countdown: int, batches: int) -> None:
        """Rank the items if the countdown has run out, and then take `batches` off it."""
        if countdown <= 0:
            depth, countdown = self._options.ranking(self._size, self._ranked_for)
            everything = self._settings.by_rank or depth > self._capacity
            self._sampler.rank(self._capacity if everything else depth)
        self._until_refresh = countdown - batches

    def _set_priorities(self, again: bool, priorities: Tensor) -> None:
        self._state.priority[: self._used] = priorities
        if not self._settings.by_rank:
            self._recompute_masses()
        self._sampler.rebuild()

    def _empty(self, again: bool, window: Tensor) -> None:
        self._state.priority[: self._used] = 0
        self._state.mass[: self._used] = 0
        self._state.counters[Counter.DRAWABLE] = 0
        self._state.counters[Counter.SAMPLES :] = 0
        self._forget_window(window)
        self._sampler.rebuild()
        self._size, self._warned = 0, False
        for frames in self._storage.frames.values() if self._storage else ():
            frames.clear()

    def _take_over(
        self,
        again: bool,
        sampler: Mapping[str, Tensor],
        schedule: list[int],
        options: Options,
        storage: Storage | None,
        fill: Callable[[], None] | None,
        extra: Any,
    ) -> None:
        if fill is not None:
            fill()
        snapshot.restore(self._state, sampler)
        self._recount()
        self._ranked_for, self._until_refresh = schedule[:2]
        self._rehearsed, self._largest_batch, self._routine = bool(schedule[2]), 0, _NO_ROUTINE
        self._adopt(storage, extra)
        if any(getattr(options, name) != getattr(self._options, name) for name in _DRAW):
            self._recompute_masses()
            self._forget_window(self._state.counters[Counter.WINDOW] + 1)
        self._sampler.rebuild()

    def _recompute_masses(self) -> None:
        priority = self._state.priority[: self._used]
        masses = priority.double().pow_(self._settings.alpha).clamp_(SMALLEST, LARGEST)
        self._state.mass[: self._used] = masses * (priority > 0)

    def _forget_window(self, window: Tensor) -> None:
        """Start again as if nothing had been drawn or ranked, in the window of that number."""
        self._state.counters[_WINDOW_COUNTERS] = 0
        self._state.counters[Counter.WINDOW] = window
        self._state.gauges.zero_()
        self._state.place[: self._used] = UNRANKED
        self._ranked_for, self._until_refresh, self._rehearsed = 0, 0, False
        self._routine = _NO_ROUTINE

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
