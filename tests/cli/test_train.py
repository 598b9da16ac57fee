import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

from fox_agent.cli.run_folder import Run

REGIME = "FoxRegime-v0 --eval-episodes 1 --episodes 1 --eval-max-steps 20"


class Faulty(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float("nan"), False, False, {}


def weights(folder, name="last.ckpt"):
    return torch.load(Path(folder) / "seed-0" / name, weights_only=True)["state_dict"]


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.fixture
def cartpole(fox, tiny):
    """The arguments of a run that has been made in the folder `run`."""
    words = f"train CartPole-v1 {tiny} --epochs 2 --episodes 3 --eval-episodes 2 --out run"
    assert fox(words).status == 0
    return words


def test_a_run_is_repeated_from_its_own_config_and_evaluated_again(fox, cartpole):
    first = fox("evaluate run --json").json
    again = fox("train --config run/config.yaml --json").json
    assert Path(again["folder"]).parent == Path("runs")
    assert again["seeds"] == first["seeds"]
    assert same(weights("run"), weights(again["folder"]))

    other = fox("evaluate run --episodes 5 --seed 1 --json").json
    assert len(other["seeds"][0]["returns"]) == 5
    assert Path(other["folder"]).parent == Path("run/evaluations")
    assert "other spaces" in fox("evaluate run Acrobot-v1").error
    assert "needs a run on prices" in fox("predict run latest.csv").error


def test_a_run_is_replaced_only_when_asked_and_users_files_stay(fox, cartpole):
    Path("run/notes.txt").write_text("mine")
    before = weights("run")
    assert "already holds a run" in fox(cartpole, "--seed 1").error
    assert "ontinuous" in fox("train Pendulum-v1 --out run --overwrite").error
    assert same(before, weights("run"))
    assert fox(cartpole, "--seed 1 --overwrite").status == 0
    assert [path.name for path in Path("run").glob("seed-*")] == ["seed-1"]
    assert Path("run/notes.txt").read_text() == "mine"


def test_a_folder_that_is_not_a_run_is_never_overwritten(fox):
    Path("config.yaml").write_text("mine: true")
    assert "is not a run" in fox("train --demo --out . --overwrite").error
    assert Path("config.yaml").read_text() == "mine: true"


def test_resuming_keeps_the_settings_and_may_add_to_the_budget(fox, cartpole):
    assert "started with gamma" in fox("train --resume run --gamma 0.5").error
    assert "not fewer" in fox("train --resume run --epochs 1").error
    with Run.open(Path("run")).locked():
        assert "another fox-agent" in fox("train --resume run").error
    before = weights("run")
    assert fox(cartpole, "--resume").status == 0
    assert same(before, weights("run"))
    assert fox("train --resume run --epochs 3 --seeds 2").status == 0
    run = Run.open(Path("run"))
    curves = [[point["steps"] for point in run.training(job)["curve"]] for job in run.jobs]
    assert curves == [[160, 320, 480]] * 2


@pytest.mark.parametrize(("number", "at_step"), [(signal.SIGTERM, 240), (signal.SIGINT, 320)])
def test_a_signal_saves_and_the_resumed_run_ends_with_the_same_weights(
    fox, tiny, monkeypatch, number, at_step
):
    from fox_agent import C51

    words = f"train {REGIME} {tiny} --epochs 4"
    assert fox(words, "--out whole").status == 0

    def signal_once(agent, *arguments):
        result = training_step(agent, *arguments)
        if agent.env_steps == at_step:
            signal.raise_signal(number)
        return result

    training_step = C51.training_step
    with monkeypatch.context() as patch:
        patch.setattr(
            C51, "training_step", lambda s, batch, batch_idx: signal_once(s, batch, batch_idx)
        )
        stopped = fox(words)
    (folder,) = Path("runs").iterdir()
    assert stopped.status == 128 + number
    assert f"--resume {folder}" in stopped.err
    assert "has not finished" in fox("evaluate", folder).error
    assert fox("train FoxRegime-v0 --resume").status == 0
    assert same(weights("whole"), weights(folder))
    assert same(weights("whole", "best.ckpt"), weights(folder, "best.ckpt"))


def test_a_full_disk_or_a_cut_file_is_named_and_damages_no_checkpoint(fox, cartpole, monkeypatch):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    last = Path("run/seed-0/last.ckpt")
    before = last.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert ".ckpt: No space left" in fox("train --resume run --epochs 3").error
    assert last.read_bytes() == before
    assert not list(last.parent.glob("*.partial"))
    last.write_bytes(before[: len(before) // 2])
    assert "last.ckpt is cut short" in fox("train --resume run").error


def test_a_nan_reward_ends_the_run_with_its_cause(fox, tiny, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Faulty-v0", Faulty, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, "Faulty-v0", spec)
    error = fox("train Faulty-v0", tiny).error
    assert "reward" in error
    assert "nan" in error.lower()


def test_workers_end_with_a_killed_parent_and_the_run_resumes(fox, tiny):
    words = f"train {REGIME} {tiny} --seeds 2 --jobs 2 --checkpoint-seconds 0 --epochs 40 --out run"
    command = [sys.executable, "-m", "fox_agent.cli", *words.split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as parent:
        while not list(Path("run").glob("seed-*/last.ckpt")):
            assert parent.poll() is None
            time.sleep(0.02)
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(workers) >= 2
    deadline = time.monotonic() + 60
    while any(_is_running(worker) for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not Path("run/metrics.json").exists()
    assert len(fox("train --resume run --jobs 1 --json").json["seeds"]) == 2


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
