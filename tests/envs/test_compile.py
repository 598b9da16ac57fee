import numba
import pytest

from fox_envs._compile import compiled
from tests.replay.full_disk import disk_of


def double(x):
    return 2 * x


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def test_machine_code_is_kept_and_used_again():
    """This fails if Numba stops reading its private `_cache`."""
    first, second = compiled(double), compiled(double)
    assert (first(4), second(4)) == (8, 8)
    assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)


def test_a_function_runs_when_its_cache_cannot_be_written(tmp_path):
    with disk_of(10):
        assert compiled(double)(4) == 8
    assert not list(tmp_path.rglob("*.nbc"))
    assert compiled(eval("lambda x: 3 * x"))(4) == 12  # Numba finds no folder at all for this one


def test_numbas_own_cache_still_fails_on_a_full_disk():
    """Once it does not, `cache=True` can replace ours, here and in fox_kernels."""
    with disk_of(10), pytest.raises(OSError, match="too large"):
        numba.njit(cache=True)(double)(4)


@pytest.mark.parametrize("kept", [0, 100])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_compiled_again_and_mended(suffix, kept, tmp_path):
    def hits():
        function = compiled(double)
        assert function(4) == 8
        return len(function.stats.cache_hits)

    assert hits() == 0
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:kept])
    assert [hits(), hits()] == [0, 1]
