"""Saving and loading a buffer: its format, its migrations, and the validation of a saved state.

Kernels index raw memory with the sampler's state, so none of it is loaded until all of it is valid.
"""

from __future__ import annotations

import dataclasses
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fox_agent.errors import DiskFullError, InvalidInputError
from fox_agent.io.archive import is_damaged
from fox_agent.io.atomic import replacing
from fox_agent.replay.guard import Guarded
from fox_agent.replay.memory import require_memory
from fox_agent.replay.options import SamplingOptions, checked_int
from fox_agent.replay.sampler import SamplerSnapshot
from fox_agent.replay.storage import Layout, Storage
from fox_kernels.state import FANOUT, LARGEST, UNRANKED, Counter, SamplerState

VERSION = 3
"""Version 2 added `previous` and the counters PREVIOUS and FRONTIER, for cooldown="auto". Version 3
added nested fields, frames, and each transition's gap to the next step."""


class Persistent(Guarded):
    """`state_dict`, `save`, their inverses, and pickling.

    A buffer with state of its own overrides `_extra_state`, `_parse_extra_state` and `_install`.
    """

    _FORMAT: str
    _capacity: int
    _device: torch.device
    _directory: Path | None
    _storage: Storage | None

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """Return the whole state, on the host. It loads with `torch.load(weights_only=True)`.

        Args:
            copy: If false, the state shares the items that are on the host, so that a large buffer
                need not fit twice. Write it out before the next `add`.
        """
        with self._lock:
            state = self._shared_state()
            if copy and self._storage is not None and not self._on_gpu:
                stored = state["storage"]
                stacks = stored["frames"].values()
                size = stored["rows"].numel() + sum(b.numel() for s in stacks for b in s["blocks"])
                advice = "Use save, or state_dict(copy=False)."
                require_memory("A copy of the replay buffer", size, torch.device("cpu"), advice)
                stored["rows"] = stored["rows"].clone()
                for stack in stacks:
                    stack["blocks"] = [block.clone() for block in stack["blocks"]]
            return state

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole buffer to a file. An existing file is replaced atomically."""
        with self._lock, replacing(path) as file:
            torch.save(self._shared_state(), file)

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
        with reporting_damage(path):
            state = _read_file(path)
            arguments = cls._saved_arguments(state)
        replay = cls(**arguments | {"device": device, "directory": directory})
        with reporting_damage(path):
            replay.load_state_dict(state)
        return replay

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state of the same capacity, from any device. This buffer keeps its options.

        A state that is refused leaves the buffer as it was.
        """
        check_header(state, self._FORMAT)
        with self._lock:
            self._before_read()  # refuses a forked child, which would write its parent's file
            try:
                if state["capacity"] != self._capacity:
                    raise InvalidInputError(
                        f"The saved replay has a capacity of {state['capacity']:,} and this one of "
                        f"{self._capacity:,}. Make the buffer with the saved capacity."
                    )
                options = SamplingOptions.from_saved(state["options"])
                schedule = [checked_int("schedule", state["schedule"][i], 0) for i in range(3)]
                tensors = _migrated(state["sampler"], state["version"])
                used = min(tensors["counters"].tolist()[Counter.HEAD], self._capacity)
                _validate(self._sampler.state, tensors, used)
                extra = self._parse_extra_state(state)
                storage = fill = None
                if used or state["storage"] is not None:
                    place = self._capacity, self._device, self._directory
                    storage, fill = Storage.for_state(
                        state["storage"], used, place, self._storage, self._widened_fields(extra)
                    )
            except (KeyError, IndexError, AttributeError, TypeError) as error:
                raise InvalidInputError(f"The saved replay is damaged: {error!r}.") from error

            sampler = SamplerSnapshot(options, tensors, schedule[0], schedule[1], bool(schedule[2]))
            self._with_retry(self._restore, sampler, storage, fill, extra)

    def __getstate__(self) -> dict[str, Any]:
        return {"arguments": self._arguments(), "state": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        state = pickled["state"]
        arguments = self._saved_arguments(state) | pickled["arguments"]
        constructor: Callable[..., None] = type(self).__init__
        constructor(self, arguments.pop("capacity"), **arguments)
        self.load_state_dict(state)

    def _shared_state(self) -> dict[str, Any]:
        """Return the state without copying host rows, since a full buffer may not fit twice."""
        with self._lock:
            self._before_read()
        sampler = self._sampler
        return {
            "format": self._FORMAT,
            "version": VERSION,
            "capacity": self._capacity,
            "options": dataclasses.asdict(sampler.options),
            "sampler": _host_copy(sampler.state, sampler.used),
            "schedule": [sampler.ranked_for, sampler.countdown, int(sampler.calibrated)],
            "storage": self._storage and self._storage.state_dict(sampler.head),
            "extra": self._extra_state(),
        }

    def _restore(
        self,
        sampler: SamplerSnapshot,
        storage: Storage | None,
        fill: Callable[[], None] | None,
        extra: Any,
    ) -> None:
        if fill is not None:
            fill()
        self._sampler.restore(sampler)
        self._install(storage, extra)

    def _arguments(self) -> dict[str, Any]:
        """Return the constructor's keywords that a pickle holds beside the state."""
        return {"device": str(self._device), "directory": self._directory}

    @classmethod
    def _saved_arguments(cls, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the constructor's keywords that a state holds."""
        check_header(state, cls._FORMAT)
        options = dataclasses.asdict(SamplingOptions.from_saved(state["options"]))
        return {"capacity": checked_int("capacity", state["capacity"], 1), **options}

    def _extra_state(self) -> dict[str, Any]:
        """Return the subclass's own state."""
        raise NotImplementedError

    def _parse_extra_state(self, state: Mapping[str, Any]) -> Any:
        """Validate `state["extra"]` and return it as `_install` takes it, changing nothing."""
        raise NotImplementedError

    def _install(self, storage: Storage | None, extra: Any) -> None:
        """Start using this storage and extra state. It must be idempotent, and must not fail."""
        raise NotImplementedError

    def _widened_fields(self, extra: Any) -> Layout:
        """Return the present layout of the fields that earlier versions saved with fewer bytes."""
        return {}


def check_header(saved: Any, kind: str, newest: int = VERSION) -> None:
    """Refuse a state of another kind of buffer, or of a format newer than `newest`."""
    if not isinstance(saved, Mapping) or saved.get("format") != kind:
        raise InvalidInputError(f"This is not the saved state of a {kind}.")
    if saved.get("version") not in range(1, newest + 1):
        raise InvalidInputError(
            f"The replay was saved in format {saved.get('version')}, and this fox-agent reads "
            f"formats up to {newest}. Upgrade fox-agent."
        )


@contextmanager
def reporting_damage(path: os.PathLike[str] | str | None = None) -> Iterator[None]:
    """Turn any error in reading a saved buffer into a refusal, which names `path` if given."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError, DiskFullError):
        raise
    except (MemoryError, Warning):
        raise
    except InvalidInputError as error:
        if path is None:
            raise
        raise InvalidInputError(f"{path}: {error}") from error
    except Exception as error:  # unpickling damaged data can raise anything
        raise InvalidInputError(
            f"{path or 'The data'} is not a saved replay buffer, or is damaged. "
            "Use an earlier copy."
        ) from error


def _read_file(path: str | os.PathLike[str]) -> Any:
    """Return a file's state, memory-mapped so that loading does not hold the buffer twice."""
    with open(path, "rb") as file:
        if is_damaged(file):
            raise ValueError("It does not match its checksums.")
    # Nothing is written either way. But a private mapping counts in full as the process's memory,
    # and torch opens the file of a shared one for writing.
    shared = os.name == "posix" and os.access(path, os.W_OK)
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED) if shared else nullcontext():
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _host_copy(state: SamplerState, used: int) -> dict[str, Tensor]:
    """Return host copies of the sampler's tensors, cut to the `used` slots."""
    lengths = _lengths(state, used, int(state.counters[Counter.PREVIOUS]))
    return {
        name: tensor[: lengths[name]].to("cpu", copy=True)
        for name, tensor in state.tensors().items()
    }


def _migrated(saved: Mapping[str, Tensor], version: int) -> Mapping[str, Tensor]:
    """Return the sampler's tensors from any supported version, in the present layout."""
    if version > 1:
        return saved
    old, first = saved["counters"], Counter.PREVIOUS
    counters = torch.cat([old[:first], old.new_zeros(2), old[first:]])
    return {**saved, "counters": counters, "previous": old.new_zeros(0, dtype=torch.int32)}


def _validate(state: SamplerState, saved: Mapping[str, Tensor], used: int) -> None:
    """Raise InvalidInputError unless `saved` is self-consistent and fits `state`."""
    lengths = _lengths(state, used, int(saved["counters"][Counter.PREVIOUS]))
    for name, tensor in state.tensors().items():
        _require(saved[name].shape == (lengths[name],) and saved[name].dtype == tensor.dtype, name)
    host = {name: tensor.cpu() for name, tensor in saved.items()}
    priority, mass, counters = host["priority"], host["mass"], host["counters"].tolist()
    drawable = priority > 0

    _require(min(counters) >= 0 and 0 < counters[Counter.WINDOW] < 2**47, "counters")
    _require(bool((host["gauges"] >= 0).all() and host["gauges"].isfinite().all()), "gauges")
    for name in ("priority", "mass"):
        _require(bool(((host[name] >= 0) & (host[name] <= 2 * LARGEST)).all()), name)
    _require(torch.equal(mass > 0, drawable) and not drawable[used:].any(), "mass")
    _require(int(drawable.sum()) == counters[Counter.DRAWABLE], "priority")

    words = host["cooling"]
    bits = torch.where(words >> 16 == counters[Counter.WINDOW], words & 0xFFFF, 0).int()
    cooling = (bits[:, None] >> torch.arange(FANOUT, dtype=torch.int32) & 1).view(-1).bool()
    _require(not (words >> 16 > counters[Counter.WINDOW]).any(), "cooling")
    _require(int(cooling.sum()) == counters[Counter.COOLING], "cooling")
    _require(not (cooling & ~drawable).any(), "cooling")
    _require(counters[Counter.WINDOW_BATCHES] > 0 or not cooling.any(), "cooling")

    ranking = host["ranking"][: counters[Counter.RANKED]]
    _require(counters[Counter.RANKED] <= used, "ranking")
    _require(bool(((ranking >= 0) & (ranking < used)).all()), "ranking")
    _require(bool((host["place"][~drawable] == UNRANKED).all()), "place")

    previous = host["previous"]
    _require(bool(((previous >= 0) & (previous < used)).all()), "previous")
    _require(len(previous.unique()) == len(previous), "previous")
    _require(counters[Counter.FRONTIER] <= counters[Counter.RANKED], "ranking")


def _lengths(state: SamplerState, used: int, previous: int) -> dict[str, int]:
    groups = -(-used // FANOUT)
    lengths = dict.fromkeys(state.tensors(), groups * FANOUT) | {"previous": previous}
    return lengths | {"cooling": groups, "counters": len(Counter), "gauges": len(state.gauges)}


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise InvalidInputError(f"The saved replay is damaged: its {part!r} is inconsistent.")
