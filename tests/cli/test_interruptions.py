"""Signals, kills, failing envs and bad disks: a run ends with the cause, and can go on."""

import contextlib
import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from fox_agent import C51
from tests.cli.checkpoints import same, weights
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars

REGIME = "FoxRegime-v0 --eval-episodes 1 --episodes 1 --eval-max-steps 20"
FAULTY = "tests.cli.faulty:Faulty-v0 --epochs 2 --eval-episodes 0 --episodes 1 --out run"

# The command, in a process that is killed half way through writing its third last.ckpt.
KILLED_WHILE_SAVING = """
import os, signal, sys
from fox_agent.cli import main

def fsync(descriptor, saves=[]):
    if any(name.startswith(".last") for _, _, names in os.walk("run") for name in names):
        saves.append(descriptor)
    if len(saves) == 3:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        signal.raise_signal(signal.SIGKILL)

os.fsync = fsync
main(sys.argv[1:])
"""


@pytest.mark.filterwarnings("ignore:An evaluation episode had not ended")
@pytest.mark.parametrize(("number", "at_step"), [(signal.SIGTERM, 161), (signal.SIGINT, 320)])
def test_a_signal_saves_and_the_resumed_run_ends_with_the_same_weights(
    fox, tiny, monkeypatch, number, at_step
):
    words = f"train {REGIME} {tiny} --epochs 4"
    assert fox(words, "--out whole").status == 0
    training_step = C51.training_step

    def signalling(agent, batch, batch_idx):
        result = training_step(agent, batch, batch_idx)
        if agent.env_steps >= at_step:
            signal.raise_signal(number)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(C51, "training_step", signalling)
        stopped = fox(words)
    (folder,) = Path("runs").iterdir()
    assert stopped.status == 128 + number
    assert f"--resume {folder}" in stopped.err
    assert C51.load_from_checkpoint(folder / "seed-0/last.ckpt").env_steps >= at_step
    assert "has not finished" in fox("evaluate", folder).error
    assert fox("train FoxRegime-v0 --resume").status == 0
    assert same(weights("whole"), weights(folder))
    assert same(weights("whole", "best.ckpt"), weights(folder, "best.ckpt"))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_closes_the_envs(fox, tiny, name):
    stopped = fox(f"train {FAULTY} {tiny} --env-kwargs fault={name}")
    assert stopped.status == 128 + getattr(signal, name)
    assert sum(int(steps) >= 15 for steps in Path("closed").read_text().split()) == 8
    assert fox("train --resume run").status == 0


def test_a_second_ctrl_c_stops_at_once(fox, tiny, monkeypatch):
    def impatient(agent, batch, batch_idx):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(C51, "training_step", impatient)
    stopped = fox(f"train {REGIME} {tiny} --quiet")
    assert (stopped.status, stopped.err) == (130, "fox-agent: interrupted\n")


def test_a_second_sigterm_ends_a_run_whose_env_hangs(fox, tiny, monkeypatch, capfd):
    monkeypatch.setattr("fox_agent.agent.lightning.signals._GRACE_SECONDS", 0.1)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: None)
    with pytest.raises(SystemExit, match="143"):
        fox(f"train {FAULTY} {tiny} --env-kwargs fault=hang")
    assert "SIGTERM: stopping after this step" in capfd.readouterr().err


@pytest.fixture(scope="module")
def killed(tmp_path_factory, tiny):
    """A run made here in `whole`, then again in `run` by a new process that is killed."""
    folder = tmp_path_factory.mktemp("killed")
    words = f"train a.csv {tiny} --epochs 2 --checkpoint-seconds 0 --quiet --resume --out"
    with contextlib.chdir(folder):
        make_bars(500).to_csv("a.csv")
        assert run_command(words, "whole").status == 0
        process = subprocess.run(
            [sys.executable, "-u", "-c", KILLED_WHILE_SAVING, *words.split(), "run"],
            env=os.environ | {"NUMBA_DEBUG_CACHE": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
    assert process.returncode == -signal.SIGKILL
    return SimpleNamespace(folder=folder, words=words, numba_log=process.stdout)


def test_a_run_killed_during_a_save_ends_as_if_it_had_not_been(killed, monkeypatch):
    monkeypatch.chdir(killed.folder)
    assert list(Path("run/seed-0").glob(".last.ckpt*"))
    assert 0 < C51.load_from_checkpoint("run/seed-0/last.ckpt").env_steps < 320
    assert run_command(killed.words, "run").status == 0
    assert same(weights("whole"), weights("run"))
    assert Path("run/metrics.json").read_text() == Path("whole/metrics.json").read_text()
    assert not list(Path("run/seed-0").glob(".last.ckpt*"))


def test_a_second_process_compiles_no_kernel_again(killed):
    assert "[cache] data loaded" in killed.numba_log
    assert "[cache] data saved" not in killed.numba_log


def test_a_full_disk_is_named_and_damages_no_checkpoint(fox, cartpole, monkeypatch):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {path: path.read_bytes() for path in Path("run/seed-0").glob("*.ckpt")}
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert ".ckpt: No space left" in fox("train --resume run --epochs 3").error
    assert {path: path.read_bytes() for path in Path("run/seed-0").glob("*.ckpt*")} == before
    assert fox("train --resume run").status == 0


def cut_short(path):
    path.write_bytes(path.read_bytes()[:5000])


def from_a_newer_version(path):
    checkpoint = torch.load(path)
    checkpoint["fox_agent"]["version"] += 1
    torch.save(checkpoint, path)


def for_other_spaces(path):
    C51("Acrobot-v1").save(path)


@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (cut_short, "cut short"),
        (from_a_newer_version, "Upgrade"),
        (for_other_spaces, "other spaces"),
    ],
)
def test_a_bad_checkpoint_is_named_and_left_as_it_is(fox, cartpole, name, spoil, cause):
    spoil(Path("run/seed-0", name))
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    error = fox("train --resume run --epochs 3").error
    assert f"run/seed-0/{name}" in error
    assert cause in error
    assert {path: path.read_bytes() for path in before} == before

    Path("run/seed-0/training.json").unlink()  # as in a run that was killed
    assert cause in fox("train --resume run").error
    assert all(path.read_bytes() == before[path] for path in Path("run/seed-0").glob("*.ckpt"))


def test_a_finished_run_without_its_last_checkpoint_is_not_silently_started_over(fox, cartpole):
    Path("run/seed-0/last.ckpt").unlink()
    assert "no checkpoint at run/seed-0/last.ckpt" in fox("train --resume run --epochs 3").error
    assert fox("evaluate run").status == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("fault=NaN", "reward of NaN"),
        ("fault=raise", "TwoPartError: the simulator is on fire (in fail, "),
        ("fault=pipe", "the simulator hung up"),
        ("fault=pipe --async-envs", "the simulator hung up"),
        ("fault=SIGKILL --async-envs", "killed by SIGKILL"),
    ],
)
def test_a_failing_env_ends_the_run_with_its_cause_and_leaves_no_process(fox, tiny, options, cause):
    assert cause in fox(f"train {FAULTY} {tiny} --num-envs 2 --env-kwargs {options}").error
    assert multiprocessing.active_children() == []


def test_a_worker_that_dies_ends_the_run_with_its_cause_and_leaves_no_process(fox, tiny):
    error = fox(f"train {FAULTY} {tiny} --seeds 2 --jobs 2 --env-kwargs fault=SIGKILL").error
    assert "died of signal 9" in error
    assert multiprocessing.active_children() == []
    assert len(fox("train --resume run --jobs 1 --json").json["seeds"]) == 2


def test_workers_end_with_a_killed_parent(tmp_path, tiny):
    words = f"train --demo {tiny} --seeds 2 --jobs 2 --checkpoint-seconds 0 --epochs 100000"
    command = [sys.executable, "-m", "fox_agent.cli", *words.split(), "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as parent:
        while not list(tmp_path.glob("seed-*")):
            assert parent.poll() is None
            time.sleep(0.02)
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(workers) >= 2
    deadline = time.monotonic() + 60
    while any(_is_running(worker) for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
