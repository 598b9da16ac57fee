import signal

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint

from fox_agent.agent.lightning import checkpoint
from tests.agent.tiny import (
    REGIME,
    RESUMES_WITHOUT_ITS_CALLBACK,
    assert_same_weights,
    small_agent,
    trained,
)
from tests.trainers import quiet_trainer


@pytest.fixture(autouse=True)
def every_replay_is_large(monkeypatch):
    monkeypatch.setattr(checkpoint, "LARGE_REPLAY_BYTES", 0)


def fit(folder, *callbacks, epochs=2, **settings):
    agent = small_agent(REGIME, total_steps=320, **settings)
    callbacks = [ModelCheckpoint(folder, "routine"), *callbacks]
    quiet_trainer(max_epochs=epochs, callbacks=callbacks, enable_checkpointing=True).fit(agent)
    return agent


def has_replay(path):
    return torch.load(path)["fox_agent"]["training"]["processes"][0]["replay"] is not None


@RESUMES_WITHOUT_ITS_CALLBACK
def test_it_is_saved_at_the_end_and_the_run_goes_on_exactly(tmp_path):
    agent = fit(tmp_path)
    assert not has_replay(tmp_path / "routine.ckpt")
    resumed = small_agent(REGIME, total_steps=320)
    quiet_trainer(max_epochs=4).fit(resumed, ckpt_path=tmp_path / "last-with-replay.ckpt")
    assert_same_weights(resumed, trained(REGIME, epochs=4, total_steps=320))
    agent.trainer.save_checkpoint(tmp_path / "asked.ckpt")
    assert has_replay(tmp_path / "asked.ckpt")


@RESUMES_WITHOUT_ITS_CALLBACK
def test_a_routine_checkpoint_says_where_the_replay_is(tmp_path):
    fit(tmp_path)
    with pytest.warns(UserWarning, match=r"resume from the run's last-with-replay\.ckpt"):
        quiet_trainer(max_epochs=3).fit(small_agent(REGIME), ckpt_path=tmp_path / "routine.ckpt")


@pytest.mark.parametrize(("minutes", "is_due"), [(1e-9, True), (30, False)])
def test_it_is_saved_by_the_clock(tmp_path, minutes, is_due):
    path, seen = tmp_path / "last-with-replay.ckpt", []
    look = LambdaCallback(on_train_epoch_end=lambda *_: seen.append(path.exists()))
    fit(tmp_path, look, replay_save_minutes=minutes)
    assert seen == [is_due] * 2


def test_it_is_saved_on_interruption(tmp_path):
    def interrupt(trainer, *_):
        if trainer.current_epoch == 1:
            signal.raise_signal(signal.SIGINT)

    # A background job ignores SIGINT.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit):
        fit(tmp_path, LambdaCallback(on_train_epoch_start=interrupt))
    signal.signal(signal.SIGINT, earlier)
    assert has_replay(tmp_path / "last-interrupted.ckpt")


def test_it_can_be_kept_in_every_checkpoint(tmp_path):
    fit(tmp_path, replay_save_minutes=None)
    assert [(each.name, has_replay(each)) for each in tmp_path.iterdir()] == [
        ("routine.ckpt", True)
    ]
