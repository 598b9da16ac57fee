import numba
import pytest

from fox_envs import _compile
from fox_envs._compile import compiled


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def cache_hits():
    @compiled
    def double(x):
        return 2 * x

    assert double(4) == 8
    return len(double.stats.cache_hits)


def test_machine_code_is_cached():
    assert [cache_hits(), cache_hits()] == [0, 1]


def test_a_change_to_the_ledgers_shared_files_invalidates_the_cache(monkeypatch):
    assert cache_hits() == 0
    monkeypatch.setattr(_compile, "_CHECKSUM", _compile._CHECKSUM ^ 1)
    assert [cache_hits(), cache_hits()] == [0, 1]


def test_a_function_runs_where_numba_finds_no_cache_folder():
    """A function with no source file meets the same error as one in a read-only installation."""
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(eval("lambda x: 3 * x"))
    assert compiled(eval("lambda x: 3 * x"))(4) == 12
