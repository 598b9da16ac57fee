import multiprocessing
import subprocess
import sys
import time
import warnings
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

from fox_agent.errors import WorkerError
from fox_agent.experiment import train
from tests.cli.checkpoints import same, weights
from tests.cli.conftest import run_command
from tests.experiment.conftest import TINY, hourly_bars
from tests.experiment.test_training import global_state

BARS = hourly_bars().rename(columns={"close": "c_mid"})
SETTINGS = TINY | {"columns": {"close": "c_mid"}, "progress": False}


def test_a_cluster_that_loses_a_worker_gives_the_local_results(run, tmp_path, monkeypatch):
    with ExitStack() as stack:
        options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
        cluster = stack.enter_context(LocalCluster(n_workers=0, processes=False, **options))
        workers = []
        for name in "ab":  # Each has a folder of its own, in which the run's path leads nowhere.
            (home := tmp_path / name).mkdir()
            monkeypatch.setenv("TMPDIR", str(home))
            words = ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--no-dashboard"]
            command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, *words]
            worker = subprocess.Popen(command, cwd=home, stderr=subprocess.DEVNULL)
            stack.callback(worker.wait)
            stack.callback(worker.kill)
            workers.append(worker)
        cluster.wait_for_workers(2, timeout=120)

        def kill_one_at_work():
            deadline = time.monotonic() + 120
            while not list(tmp_path.glob("a/fox-agent-*")) and time.monotonic() < deadline:
                time.sleep(0.005)
            workers[0].kill()

        stack.enter_context(ThreadPoolExecutor(1)).submit(kill_one_at_work)
        made = train(BARS, seeds=2, cluster=cluster.scheduler_address, out="run", **SETTINGS)
    assert list(tmp_path.glob("a/fox-agent-*"))  # The job that it never finished.
    assert made.metrics["seeds"] == run.metrics["seeds"]
    assert same(weights("run"), weights(run.path))
    assert list(Path("run/seed-1").glob("events.*"))
    assert "cluster" not in Path("run/config.yaml").read_text()


@pytest.mark.filterwarnings("error:.*has no workers")
def test_a_run_says_what_it_waits_for_once_the_last_worker_has_gone():
    def close_the_worker_under_a_job():
        deadline = time.monotonic() + 60
        while not cluster.scheduler.tasks and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.3)
        had_a_worker.append(bool(client.nthreads()))
        cluster.scale(0)

    had_a_worker = []
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with (
        LocalCluster(n_workers=1, processes=False, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(close_the_worker_under_a_job)
        address = cluster.scheduler_address
        never_starts = client.get_executor(resources={"absent": 1})
        for where in ({"executor": never_starts}, {"cluster": address}):
            with pytest.raises(UserWarning, match=f"waits for one: .*dask worker {address}"):
                train("CartPole-v1", **where, **TINY, progress=False)
            assert had_a_worker == [True]


def test_async_envs_on_a_daemonic_worker_is_refused_with_the_setting_to_change(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with ThreadPoolExecutor(1) as pool, pytest.raises(WorkerError, match="async_envs=False"):
        train("CartPole-v1", executor=pool, async_envs=True, **TINY, progress=False)


class FailsOnTheSecond(Executor):
    submitted = 0

    def submit(self, function, *arguments):
        self.submitted += 1
        future = Future()
        if self.submitted == 2:
            future.set_exception(ConnectionError("the worker went away"))
        else:
            future.set_result(function(*arguments))
        return future


def test_a_lost_job_is_named_and_the_finished_ones_are_kept(run):
    executor = FailsOnTheSecond()
    with pytest.raises(WorkerError, match=r"seed 1: .*went away.*train\(resume='run'\)"):
        train(BARS, seeds=2, executor=executor, out="run", **SETTINGS)
    made = train(resume="run", executor=executor, progress=False)
    assert made.metrics["seeds"] == run.metrics["seeds"]
    assert executor.submitted == 3


def test_an_executor_that_is_shut_down_is_named_as_the_cause():
    class Gone(Executor):
        def submit(self, function, *arguments):
            (future := Future()).cancel()
            future.set_running_or_notify_cancel()
            return future

    with pytest.raises(WorkerError, match="seed 0: its job was cancelled"):
        train(BARS, executor=Gone(), **SETTINGS)


def test_a_bad_executor_or_address_is_refused_and_leaves_nothing():
    with pytest.raises(TypeError, match="executor must be"):
        train(BARS, executor=4, **SETTINGS)
    assert "no Dask scheduler answers" in run_command("train --demo --cluster no://where").error
    assert list(Path().iterdir()) == []


def test_filters_that_overlapping_threads_leave_behind_end_with_the_call(monkeypatch):
    """pandas uses `catch_warnings`. Two threads in it can exit out of order, and leak a filter."""

    def read(*arguments):
        first, second = warnings.catch_warnings(), warnings.catch_warnings()
        first.__enter__()
        warnings.simplefilter("ignore", BytesWarning)
        second.__enter__()
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        raise LookupError

    monkeypatch.setattr("fox_agent.experiment.data.dataset.read_series", read)
    before = list(warnings.filters)
    with pytest.raises(LookupError):
        train(BARS, **SETTINGS)
    assert warnings.filters == before


def test_two_calls_in_threads_give_their_serial_results(run):
    before = global_state()
    with ThreadPoolExecutor(2) as pool:
        made = list(pool.map(lambda n: train(BARS, seed=n, out=f"{n}/run", **SETTINGS), (0, 1)))
    assert [each.metrics["seeds"][0] for each in made] == run.metrics["seeds"]
    assert same(weights("0/run"), weights(run.path))
    assert global_state() == before
