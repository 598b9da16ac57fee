"""The shipped CUDA files and launch code, on the emulator."""

import pytest
import torch

from fox_kernels.cuda import source
from fox_kernels.cuda.crosscheck import CHECKS
from fox_kernels.state import SamplerSettings, SamplerState
from tests.kernels.cuda.across_blocks import AcrossBlocks


class TestAcrossBlocks(AcrossBlocks):
    pass


def test_the_doctors_checks_launch_every_kernel(gpu):
    for check in CHECKS.values():
        check(gpu.backend)
    kernels = {name for file in source.files() for name in source.signatures(file)}
    assert {name for name, _ in gpu.launches} == kernels


@pytest.mark.parametrize(
    ("size", "mass_share", "count"), [(256, 0, 2), (2_000, 0, 7), (256, 0.05, 2), (2_000, 0.05, 9)]
)
def test_a_cycles_launches_depend_on_the_batch_and_not_on_the_capacity_or_the_data(
    gpu, size, mass_share, count
):
    def launches(capacity, stored):
        state = SamplerState.empty(capacity, 0, by_mass=mass_share > 0)
        sampler = gpu.backend.sampler(SamplerSettings(capacity, mass_share=mass_share), state)
        sampler.add(stored, torch.rand(stored) ** 8)
        sampler.rank(stored)
        gpu.launches.clear()
        ids, weights, _ = sampler.sample(size, size // 5)
        sampler.update(ids, weights)
        return list(gpu.launches)

    assert launches(100, 100) == launches(3_000, 3_000) == launches(20_000, 5_000)
    assert len(gpu.launches) == count


def test_the_trees_take_at_most_three_bytes_a_slot(backend):
    capacity = 2**20 + 1
    state = SamplerState.empty(capacity, 0)
    members = backend.sampler(SamplerSettings(capacity), state)._packed.values
    own = [each for name, each in members.items() if name not in state.tensors()]
    assert sum(each.nbytes for each in own if isinstance(each, torch.Tensor)) <= 3 * capacity
