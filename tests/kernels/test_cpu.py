import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numba import config, njit

import fox_kernels
from fox_kernels.cpu import jit, ranking, simd
from fox_kernels.disk_cache import cached
from fox_kernels.dispatch import backend_for
from fox_kernels.state import SamplerSettings, SamplerState
from tests.kernels import contract
from tests.replay.full_disk import disk_of


@pytest.fixture
def backend():
    return backend_for("cpu")


class TestSort(contract.SortContract):
    pass


class TestProject(contract.ProjectContract):
    pass


class TestLoss(contract.LossContract):
    pass


class TestReader(contract.ReaderContract):
    pass


class TestSampler(contract.SamplerContract):
    pass


def test_the_vectorised_log_and_exp_agree_with_numpy():
    both = njit(lambda x, y: (simd.log(x), simd.exp(y)))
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


@pytest.mark.parametrize("misleading", [False, True])
@pytest.mark.parametrize("count", [1, 700, 20_000])
def test_the_ranking_is_exact_even_if_its_sample_misleads(count, misleading):
    leaves = np.random.default_rng(0).integers(1, 10**6, 2**16).astype(np.int32)
    if misleading:
        leaves[:: len(leaves) // ranking._SAMPLE | 1] += 10**6
    slots = ranking.top_keys([leaves], count) & 0xFFFFFFFF
    np.testing.assert_array_equal(slots, np.argsort(-leaves, kind="stable")[:count])


def test_a_second_run_of_a_read_only_installation_compiles_nothing(tmp_path):
    package = tmp_path / "site" / "fox_kernels"
    ignored = shutil.ignore_patterns("__pycache__", "cuda")
    shutil.copytree(Path(fox_kernels.__file__).parent, package, ignore=ignored)
    (package / "cpu" / "__pycache__").touch()  # unlike permissions, a file in the way stops root
    code = """if True:
        import torch, fox_kernels.cpu
        half = torch.full((1, 1, 2), 0.5)
        assert fox_kernels.project(torch.tensor([[0.0, 1.0]]), half, half).equal(half)
        stats = fox_kernels.cpu.backend._project.stats
        print(len(stats.cache_misses), len(stats.cache_hits), fox_kernels.__file__)
    """
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    env |= {"PYTHONPATH": str(package.parent), "HOME": str(tmp_path)}
    env |= {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    runs = [subprocess.check_output([sys.executable, "-c", code], env=env, text=True) for _ in "12"]
    origin = package / "__init__.py"
    assert runs == [f"1 0 {origin}\n", f"0 1 {origin}\n"]


def test_a_kernel_runs_when_its_cache_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    double = jit.kernel(lambda x: 2 * x)
    with disk_of(10):
        assert double(4) == 8
    assert not list(tmp_path.rglob("*.nbc"))
    assert jit.kernel(eval("lambda x: 3 * x"))(4) == 12  # Numba finds no folder at all for this one


def doubled(x):
    return 2 * x


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[: len(data) // 4] + b"\xff" * 64 + data[len(data) // 4 + 64 :],
    ],
)
def test_a_damaged_cache_is_compiled_again_and_mended(suffix, damage, tmp_path, monkeypatch):
    def hits():
        function = cached(njit(doubled))
        assert function(4) == 8
        return len(function.stats.cache_hits)

    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    assert hits() == 0
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [hits(), hits()] == [0, 1]
