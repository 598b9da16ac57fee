"""Compare a back end with the CPU's, at sizes that launch every CUDA kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fox_kernels import cpu
from fox_kernels.interface import Backend, Column
from fox_kernels.loss import HeadSpec, Outputs, Result, Rows
from fox_kernels.state import Counter, SamplerSettings, SamplerState


class MismatchError(RuntimeError):
    """A back end's result differs from the CPU's."""


class Lockstep:
    """Makes the same calls on two samplers, and compares their answers and states after each."""

    def __init__(self, backend: Backend, settings: SamplerSettings, seed: int = 0) -> None:
        self._device = backend.device
        by_mass = settings.mass_share > 0
        self.state = SamplerState.empty(settings.capacity, seed, "cpu", by_mass)
        self._their_state = SamplerState.empty(settings.capacity, seed, backend.device, by_mass)
        self._sampler = _cpu().sampler(settings, self.state)
        self._their_sampler = backend.sampler(settings, self._their_state)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method on both samplers, compare them, and return the CPU's result."""
        moved = [each.to(self._device) if isinstance(each, Tensor) else each for each in arguments]
        found = getattr(self._their_sampler, method)(*moved)
        expected = getattr(self._sampler, method)(*arguments)
        if method == "sample":
            for name, *pair in zip(("ids", "weights", "top rows"), found, expected, strict=True):
                _compare(f"the {name} of a sample", *pair)
        self._compare_states(method)
        return expected

    def _compare_states(self, method: str) -> None:
        ours = self.state.tensors()
        theirs = {name: tensor.cpu() for name, tensor in self._their_state.tensors().items()}
        for state in (ours, theirs):
            counters, words = state["counters"], state["cooling"]
            state["cooling"] = (words & 0xFFFF) * (words >> 16 == counters[Counter.WINDOW])
            state["ranking"] = state["ranking"][: int(counters[Counter.RANKED])]
            state["previous"] = state["previous"][: int(counters[Counter.PREVIOUS])]
        for name in ours:
            _compare(f"{name} after {method}", theirs[name], ours[name])
        # Masses may differ in their last digits, which would move a draw now and then. The CPU
        # adopts the other's masses, so that the trees under test are never rebuilt.
        self.state.mass.copy_(theirs["mass"])
        self._sampler.rebuild()
        totals = self._their_sampler.totals(), self._sampler.totals()
        _compare(f"the tree's totals after {method}", *totals, tolerance=1e-12)


def check_sort(backend: Backend) -> None:
    for length in (1_000, 40_000):
        keys = _keys_with_special_values(length)
        found, expected = backend.sort(keys.to(backend.device)).cpu(), _cpu().sort(keys)
        _compare("sorted keys", found, expected, tolerance=0)
        zeros = found == 0
        _compare("the order of the zeros", found[zeros].signbit(), expected[zeros].signbit())


def check_sort_by_key(backend: Backend) -> None:
    for length, dtype in ((1_000, torch.int32), (20_000, torch.int64)):
        keys, values = _keys_with_special_values(length), torch.arange(length, dtype=dtype)
        found = backend.sort_by_key(keys.to(backend.device), values.to(backend.device))
        expected = _cpu().sort_by_key(keys, values)
        _compare("sorted keys", found[0], expected[0], tolerance=0)
        _compare("sorted values", found[1], expected[1])


def check_projection(backend: Backend) -> None:
    random = torch.Generator().manual_seed(0)
    atoms = (torch.rand(2, 70, generator=random) + 0.01).cumsum(1)
    targets = 50 * torch.rand(9, 2, 80, generator=random) - 5
    probs = torch.rand(9, 2, 80, generator=random).softmax(-1)
    found = backend.project(*(each.to(backend.device) for each in (atoms, targets, probs)))
    _compare("the projection", found, _cpu().project(atoms, targets, probs), atol=1e-6)


def check_loss(
    backend: Backend,
    count: int = 9,
    sizes: tuple[int, ...] = (3, 2),
    n_atoms: int = 37,
    *,
    dueling: bool = True,
    with_thresholds: bool = True,
    fraction: float = 0.2,
    masked: bool = True,
) -> None:
    random, branches = torch.Generator().manual_seed(count), len(sizes)
    uniform, tensor = partial(torch.rand, generator=random), torch.tensor
    atoms = (uniform(branches, n_atoms) + 0.01).cumsum(1) * (10 / n_atoms) - 3
    head = HeadSpec(
        atoms, tensor(sizes), dueling, 0.05, tensor(0.1), tensor(2.0), 5.0, tensor(fraction)
    )
    outputs = Outputs(*6 * uniform(3, count, branches, dueling + max(sizes), n_atoms))
    action = (uniform(count, branches) * head.sizes).long()
    every = torch.arange(max(sizes))
    legal = (uniform(count, branches, max(sizes)) < 0.5) & (every < head.sizes.unsqueeze(1))
    legal |= every == action.unsqueeze(2)
    reward, discount = 8 * uniform(count) - 4, uniform(count).round(decimals=1)
    choice = legal if masked else None, 6 * uniform(count) - 2 if with_thresholds else None
    rows = Rows(action, *choice, reward, discount, uniform(count), reward > 2)

    def moved(parts: Any) -> Any:
        return parts._make(
            each.to(backend.device) if torch.is_tensor(each) else each for each in parts
        )

    found = backend.categorical_loss(moved(head), moved(outputs), moved(rows))
    expected = _cpu().categorical_loss(head, outputs, rows)
    for name, ours, theirs in zip(Result._fields, found, expected, strict=True):
        _compare(
            f"the loss's {name}", ours, theirs, atol=1e-5 / (count if name == "gradient" else 1)
        )


def check_gather(backend: Backend) -> None:
    random = torch.Generator().manual_seed(0)
    rows = torch.randint(256, (100, 48), dtype=torch.uint8, generator=random)
    ids = torch.randint(10**12, (300,), generator=random)
    columns = [
        Column(0, (2, 4), torch.int32),
        Column(32, (), torch.int64),
        Column(40, (7,), torch.uint8),
    ]
    found = backend.reader(rows.to(backend.device), columns)(ids.to(backend.device))
    for pair in zip(found, _cpu().reader(rows, columns)(ids), strict=True):
        _compare("gathered rows", *pair)


def check_sequences_and_frames(backend: Backend) -> None:
    random = torch.Generator().manual_seed(0)
    rows = torch.randint(9, (100, 3), dtype=torch.int32, generator=random).view(torch.uint8)
    priority = torch.randint(9, (100,), generator=random).float()
    ids = torch.randint(10**12, (300,), generator=random)
    blocks = torch.randint(256, (3, 5 * 2_400), dtype=torch.uint8, generator=random)
    numbers = torch.arange(-1, 21, dtype=torch.int32)

    def results(each: Backend) -> list[Tensor]:
        device, stored = each.device, blocks.to(each.device)
        table = torch.tensor([0, *(block.data_ptr() for block in stored)], device=device)
        frames = [each.frames(table, 5, size, numbers.to(device)) for size in (2_400, 600, 131)]
        return [*each.follow(rows.to(device), 4, priority.to(device), ids.to(device), 7), *frames]

    for pair in zip(results(backend), results(_cpu()), strict=True):
        _compare("sequences and frames", *pair)


def check_sampler(backend: Backend, top_share: float, **settings: Any) -> None:
    """Check a ring that wraps, with small and large batches, and repeated and stale ids."""
    random = torch.Generator().manual_seed(0)
    capacity = 5_000
    both = Lockstep(backend, SamplerSettings(capacity, beta_annealing_steps=9, **settings))

    def errors(count: int) -> Tensor:
        values = (2 * torch.randn(count, generator=random)).exp()
        values[::50] = torch.nan
        return values

    both.call("add", 4_000, errors(4_000))
    for turn, size in enumerate((100, 900, 400, 700)):
        head = int(both.state.counters[Counter.HEAD])
        both.call("add", size, None, True)
        both.call("release", torch.arange(head + 10, head + size))
        if turn % 2 == 0:
            both.call("rank", capacity)
        ids, _, _ = both.call("sample", size, int(top_share * size))
        ids = torch.cat([ids, ids[:20], ids[:20] - capacity])
        both.call("update", ids, errors(len(ids)))
        both.call("step", 1)
    both.call("rebuild")


CHECKS: dict[str, Callable[[Backend], None]] = {
    "sort": check_sort,
    "sort with values": check_sort_by_key,
    "projection": check_projection,
    "loss": check_loss,
    "row gather": check_gather,
    "sequences and frames": check_sequences_and_frames,
    "replay, proportional": partial(check_sampler, top_share=0.0, cooldown=0),
    "replay, diversity and top-K": partial(check_sampler, top_share=0.4, cooldown=3),
    "replay, automatic window": partial(check_sampler, top_share=0.2, mass_share=0.05),
    "replay, by rank": partial(
        check_sampler, top_share=0.2, cooldown=1, by_rank=True, normalize_by_buffer=True
    ),
}
"""Each raises MismatchError, naming what differs, if the back end disagrees with the CPU."""


def _cpu() -> Backend:
    return cpu.load(torch.device("cpu"))


def _keys_with_special_values(length: int) -> Tensor:
    random = torch.Generator().manual_seed(length)
    keys = torch.randn(length, generator=random).round(decimals=3)
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan])
    keys[torch.randperm(length, generator=random)[:60]] = special.repeat(10)
    return keys


def _compare(
    what: str, found: Tensor, expected: Tensor, tolerance: float = 1e-4, atol: float = 0.0
) -> None:
    relative, absolute = (tolerance, atol) if expected.is_floating_point() else (0, 0)
    try:
        torch.testing.assert_close(
            found.cpu(), expected, rtol=relative, atol=absolute, equal_nan=True
        )
    except AssertionError as error:
        raise MismatchError(f"{what}: {' '.join(str(error).split())}") from None
