import numpy as np
import pytest
import torch
from numba import njit

from fox_kernels.cpu import powers
from fox_kernels.dispatch import backend_for
from fox_kernels.state import SamplerSettings, SamplerState
from tests.kernels import contract


@pytest.fixture
def backend():
    return backend_for("cpu")


class TestSort(contract.SortContract):
    pass


class TestProject(contract.ProjectContract):
    pass


class TestReader(contract.ReaderContract):
    pass


class TestSampler(contract.SamplerContract):
    pass


def test_the_vectorised_log_and_exp_agree_with_numpy():
    both = njit(lambda x, y: (powers.log(x), powers.exp(y)))
    xs = np.concatenate([np.logspace(-38, 38, 997), 1 - np.logspace(-12, -1, 50), [1.0]])
    ys = np.linspace(-200, 200, len(xs))
    logs, exps = np.transpose([both(x, y) for x, y in zip(xs, ys, strict=True)])
    np.testing.assert_allclose(logs, np.log(xs), rtol=1e-11)
    np.testing.assert_allclose(exps, np.exp(ys), rtol=1e-11)


@pytest.mark.parametrize("cooldown", [0, 4])
def test_ten_million_wild_updates_leave_the_total_exact_and_draw_no_empty_slot(backend, cooldown):
    capacity, filled, size = 70_000, 50_001, 5_000
    state = SamplerState.empty(capacity, seed=0)
    sampler = backend.sampler(SamplerSettings(capacity, alpha=1.0, cooldown=cooldown), state)
    sampler.add(filled)
    rng = np.random.default_rng(0)
    errors = torch.from_numpy(np.float32(10 ** rng.uniform(-8, 8, 2 * size)))
    for turn in range(1_000):
        ids, weights, _ = sampler.sample(size, 0)
        assert 0 <= ids.min() <= ids.max() < filled
        assert 0 < weights.min() <= weights.max() <= 1
        others = torch.from_numpy(rng.integers(0, filled, size))
        sampler.update(torch.cat([ids, others]), errors.roll(turn))
    # Whatever error had built up would dwarf what is left after this.
    sampler.update(torch.arange(filled), torch.full((filled,), 1e-8))
    assert float(sampler.totals()[0]) == pytest.approx(float(state.mass.double().sum()), rel=1e-13)
