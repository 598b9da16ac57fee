"""The sampler's state as plain tensors, and the checks that make it safe to load.

Kernels trust this state and index memory with it, so nothing is loaded until all of it is sound.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fox_agent.errors import InvalidInputError
from fox_kernels.state import FANOUT, LARGEST, UNRANKED, Counter, SamplerState

VERSION = 3
"""Version 2 added `previous` and the counters PREVIOUS and FRONTIER, for cooldown="auto". Version 3
added nested fields, frames, and each transition's gap to the next step."""


def capture(state: SamplerState, used: int) -> dict[str, Tensor]:
    """Host copies of the state, as far as the `used` slots that were ever written."""
    lengths = _lengths(state, used, int(state.counters[Counter.PREVIOUS]))
    return {
        name: tensor[: lengths[name]].to("cpu", copy=True)
        for name, tensor in state.tensors().items()
    }


def migrated(saved: Mapping[str, Tensor], version: int) -> Mapping[str, Tensor]:
    """A snapshot of any version that `check_header` accepts, in the present layout."""
    if version > 1:
        return saved
    old, first = saved["counters"], Counter.PREVIOUS
    counters = torch.cat([old[:first], old.new_zeros(2), old[first:]])
    return {**saved, "counters": counters, "previous": old.new_zeros(0, dtype=torch.int32)}


def restore(state: SamplerState, saved: Mapping[str, Tensor]) -> None:
    """Overwrite the state in place with a snapshot that has passed `check`."""
    for name, tensor in state.tensors().items():
        tensor[: len(saved[name])] = saved[name][: len(tensor)]  # a fixed window has no `previous`
        tensor[len(saved[name]) :] = UNRANKED if name == "place" else 0


def check_header(saved: Any, kind: str, newest: int = VERSION) -> None:
    if not isinstance(saved, Mapping) or saved.get("format") != kind:
        raise InvalidInputError(f"This is not the saved state of a {kind}.")
    if saved.get("version") not in range(1, newest + 1):
        raise InvalidInputError(
            f"The replay was saved in format {saved.get('version')}, and this fox-agent reads "
            f"formats up to {newest}. Upgrade fox-agent."
        )


def check(state: SamplerState, saved: Mapping[str, Tensor], used: int) -> None:
    """Raise ValueError unless `saved` is a consistent snapshot that fits `state`."""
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
