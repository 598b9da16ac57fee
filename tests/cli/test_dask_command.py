import re
from pathlib import Path

import pytest


def test_the_documented_worker_command_starts_one_thread_on_each_core(monkeypatch):
    dask_worker = pytest.importorskip("distributed.cli.dask_worker")
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text(encoding="utf-8")
    words = re.search(r"^dask worker (.*)", manual, re.MULTILINE)[1].split()
    threads = []

    class Counted(Exception):
        pass

    def nanny(*address, nthreads, **options):
        threads.append(nthreads)
        if len(threads) == 16 or nthreads > 1:
            raise Counted  # before any process starts

    for module in ("distributed.cli.dask_worker", "distributed.deploy.utils"):
        monkeypatch.setattr(f"{module}.CPU_COUNT", 16)
    monkeypatch.setattr("distributed.deploy.utils.nprocesses_nthreads.__defaults__", (16,))
    monkeypatch.setattr(dask_worker, "Nanny", nanny)
    for name in ("enable_proctitle_on_current", "enable_proctitle_on_children"):
        monkeypatch.setattr(dask_worker, name, lambda: None)
    monkeypatch.setattr("gc.set_threshold", lambda *thresholds: None)
    with pytest.raises(Counted):
        dask_worker.main(words, standalone_mode=False)
    assert threads == [1] * 16
