import errno
import multiprocessing
import os
import signal
import time

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint

from fox_agent import C51
from fox_agent.agent.lightning import signals
from tests.agent.tiny import (
    REGIME,
    WORKER_RAISES,
    Counting,
    assert_same_weights,
    small_agent,
    trained,
)
from tests.trainers import quiet_trainer


@pytest.fixture(autouse=True)
def default_handlers():
    """Lightning leaves Ctrl-C ignored after it has handled one."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def saving_trainer(folder, *callbacks):
    callbacks = [ModelCheckpoint(folder), *callbacks]
    return quiet_trainer(max_epochs=4, callbacks=callbacks, enable_checkpointing=True)


class Signal(Callback):
    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_before_backward(self, trainer, *_):
        if trainer.global_step == self.step:
            signal.raise_signal(self.number)


@pytest.mark.parametrize("step", [5, 7], ids=["within an epoch", "on its last step"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_that_resumes_exactly(tmp_path, number, step):
    stopped, resumed = small_agent(REGIME), small_agent(REGIME)
    with pytest.raises(SystemExit):
        saving_trainer(tmp_path, Signal(number, step)).fit(stopped)
    assert stopped.env_steps == 20 * (step + 1)
    assert stopped._training.collector._runner is None
    with pytest.warns(UserWarning, match="Checkpoint directory .* is not empty"):
        saving_trainer(tmp_path).fit(resumed, ckpt_path="last")
    assert_same_weights(resumed, trained(REGIME, epochs=4))


class Failing(Counting):
    def __init__(self, how):
        super().__init__(length=50)
        self.how = how

    def step(self, action):
        if self.count[0] == 30 and self.how == "raises":
            raise ZeroDivisionError("the simulator broke")
        if self.count[0] == 30:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


@WORKER_RAISES
@pytest.mark.parametrize(
    ("how", "error", "cause"),
    [("raises", ZeroDivisionError, "simulator broke"), ("dies", RuntimeError, "killed by SIGKILL")],
)
def test_a_failing_worker_ends_the_run_with_its_cause_and_leaves_no_process(how, error, cause):
    before = set(multiprocessing.active_children())
    with pytest.raises(error, match=cause):
        trained(lambda: Failing(how), async_envs=True, num_envs=2, eval_max_steps=5)
    assert set(multiprocessing.active_children()) <= before


def test_envs_in_processes_give_the_same_agent_as_envs_in_line():
    assert_same_weights(trained(Counting, async_envs=True), trained(Counting))


def test_a_full_disk_is_named_and_spares_the_earlier_checkpoint(tmp_path, monkeypatch):
    agent, path = trained(), tmp_path / "agent.ckpt"
    agent.trainer.save_checkpoint(path)

    def fill(checkpoint, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch, "save", fill)
    with pytest.raises(OSError, match=r"No space left.*earlier file.*agent\.ckpt"):
        agent.trainer.save_checkpoint(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same_weights(C51.load_from_checkpoint(path), agent)


class Hanging(Counting):
    def step(self, action):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(20)
        pytest.fail("The second signal did not end the run.")


@pytest.mark.parametrize("where", ["saving", "not saving", "sanity check", "test"])
def test_a_second_sigterm_ends_a_run_whose_env_hangs(tmp_path, where, capfd, monkeypatch):
    monkeypatch.setattr(signals, "_GRACE_SECONDS", 0.05)
    before = signal.getsignal(signal.SIGTERM)
    agent = small_agent(Hanging, eval_episodes=0 if "saving" in where else 1)
    trainer = saving_trainer(tmp_path) if where == "saving" else quiet_trainer(max_epochs=1)
    with pytest.raises(SystemExit) as ending:
        (trainer.test if where == "test" else trainer.fit)(agent)
    assert ending.value.code == 128 + signal.SIGTERM
    assert capfd.readouterr().err.count("SIGTERM: stopping after this step") == 1
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_sigterm_that_arrives_twice_over_still_saves(tmp_path):
    twice = Signal(signal.SIGTERM, 5), Signal(signal.SIGTERM, 5)
    with pytest.raises(SystemExit):
        saving_trainer(tmp_path, *twice).fit(small_agent())
    assert C51.load_from_checkpoint(tmp_path / "last-interrupted.ckpt").env_steps == 120


def test_with_nowhere_to_save_one_sigterm_stops_after_the_step():
    agent = small_agent()
    with pytest.raises(SystemExit):
        quiet_trainer(max_epochs=4, callbacks=[Signal(signal.SIGTERM, 5)]).fit(agent)
    assert agent.env_steps == 120
