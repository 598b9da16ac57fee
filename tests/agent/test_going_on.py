"""A second fit, and resuming with something changed."""

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from fox_agent import C51
from fox_agent.agent.rollout.env_state import pack, unpack
from tests.agent.tiny import SMALL, Counting, assert_same_weights, small_agent, trained
from tests.trainers import quiet_trainer


@pytest.fixture(scope="module")
def first_epoch(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "agent.ckpt"
    trained(epochs=1, seed=7).trainer.save_checkpoint(path)
    return path


def resumed(path, **settings):
    agent = small_agent(**settings)
    quiet_trainer(max_epochs=2).fit(agent, ckpt_path=path)
    return agent


def test_a_second_fit_goes_on_with_the_curriculum_and_epsilon():
    agent = trained(epochs=3)
    quiet_trainer(max_epochs=1).fit(agent)
    logged = agent.trainer.callback_metrics
    assert logged["curriculum/fraction"] == pytest.approx(0.25 + 0.25 * 2 / 3)
    assert logged["train/epsilon"] == pytest.approx(agent.settings.epsilon_end)


def test_resuming_without_the_curriculum_drops_its_bias(first_epoch):
    agent = resumed(first_epoch, curriculum=False)
    assert agent.trainer.callback_metrics["curriculum/fraction"] == 0.5


def test_a_new_learning_rate_applies(first_epoch):
    agent = resumed(first_epoch, learning_rate=1e-5, final_learning_rate_fraction=1.0)
    assert agent.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"buffer_size": 500}, "capacity was 2000"),
        ({"n_steps": 4}, "n_steps was 3"),
        ({"num_envs": 2}, "num_envs was 4"),
    ],
)
def test_replay_that_no_longer_fits_fills_again(first_epoch, change, named):
    with pytest.warns(UserWarning, match=f"{named}.*fill again"):
        agent = resumed(first_epoch, **change)
    assert agent.env_steps == 160
    assert 0 < agent.trainer.callback_metrics["replay/size"] < 100


def test_an_agent_with_no_seed_takes_the_runs(first_epoch):
    agent, seeded = resumed(first_epoch, seed=None), resumed(first_epoch, seed=7)
    assert agent.settings.seed == 7
    assert_same_weights(agent, seeded)


class Stateful(Counting):
    def state_dict(self):
        return {"count": self.count, "length": np.int64(self.length)}

    def load_state_dict(self, state):
        self.count, self.length = state["count"], state["length"]


def test_an_env_with_numpy_state_resumes_bit_for_bit(tmp_path):
    keep = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    whole = small_agent(Stateful)
    quiet_trainer(max_epochs=2, callbacks=[keep], enable_checkpointing=True).fit(whole)
    assert_same_weights(resumed(tmp_path / "step=4.ckpt", env=Stateful), whole)


def test_an_envs_state_keeps_its_types():
    state = {"a": (np.float32(1.5), [np.arange(3, dtype=np.uint8)]), 2: 2**100, "b": None}
    assert repr(unpack(pack(state))) == repr(state)


def test_an_env_state_that_no_checkpoint_can_hold_is_left_out(tmp_path):
    class Opaque(Stateful):
        def state_dict(self):
            return {"random": self.np_random}

    with pytest.warns(UserWarning, match="it holds a Generator"):
        trained(Opaque, epochs=1).trainer.save_checkpoint(tmp_path / "agent.ckpt")
    assert C51.load_from_checkpoint(tmp_path / "agent.ckpt").env_steps == 80


def test_a_foreign_object_in_a_checkpoint_is_named(first_epoch, tmp_path):
    torch.save(torch.load(first_epoch) | {"mine": Counting}, tmp_path / "agent.ckpt")
    with pytest.raises(ValueError, match=r"holds a .*Counting.*add_safe_globals"):
        C51.load_from_checkpoint(tmp_path / "agent.ckpt")


def test_a_subclass_loads_if_it_passes_the_settings_on(first_epoch):
    class Open(C51):
        def __init__(self, env, **settings):
            super().__init__(env, **settings)

    class Closed(C51):
        def __init__(self):
            super().__init__("CartPole-v1", **SMALL)

    assert Open.load_from_checkpoint(first_epoch).env_steps == 80
    with pytest.raises(TypeError, match=r"must take `env, \*\*settings`"):
        Closed.load_from_checkpoint(first_epoch)
