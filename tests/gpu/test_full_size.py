"""Sizes at which many blocks run at once, which is when a race between them would show."""

import pytest
import torch

from fox_kernels.cuda.crosscheck import Lockstep
from fox_kernels.state import SamplerSettings

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("length", [500_000, 2**22 + 1])
def test_long_sorts_agree_with_torch(backend, length):
    keys = torch.randn(length, generator=torch.Generator().manual_seed(0)).to(backend.device)
    expected, order = torch.sort(keys, stable=True)
    assert torch.equal(backend.sort(keys), expected)
    found = backend.sort_by_key(keys, torch.arange(length, device=backend.device))
    assert torch.equal(found[0], expected)
    assert torch.equal(found[1], order)


@pytest.mark.parametrize(("cooldown", "top"), [(0, 0), (10, 3_276)])
def test_batches_of_16384_from_a_million_agree_with_the_cpu(backend, cooldown, top):
    random, capacity = torch.Generator().manual_seed(0), 2**20
    both = Lockstep(backend, SamplerSettings(capacity, cooldown=cooldown))
    both.call("add", capacity, (1.5 * torch.randn(capacity, generator=random)).exp())
    both.call("rank", capacity)
    for _ in range(25):
        ids, _, _ = both.call("sample", 16_384, top)
        ids[::2] = ids[torch.randint(16_384, (8_192,), generator=random)]
        both.call("update", ids, (1.5 * torch.randn(16_384, generator=random)).exp())
        both.call("add", 1_000)
