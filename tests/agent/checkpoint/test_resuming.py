"""Saving, loading and resuming, also with changed settings, and a second fit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from fox_agent import C51
from fox_agent.agent.rollout.serialization import pack, unpack
from tests.agent.tiny import (
    REGIME,
    RESUMES_WITHOUT_ITS_CALLBACK,
    SMALL,
    Corridor,
    Counting,
    assert_same_weights,
    small_agent,
    trained,
)
from tests.trainers import quiet_trainer


def saved(agent, folder):
    agent.trainer.save_checkpoint(folder / "agent.ckpt")
    return folder / "agent.ckpt"


def test_the_same_seed_gives_the_same_weights_and_leaves_global_state_alone():
    state = torch.get_rng_state()
    one = trained(seed=3)
    assert torch.equal(state, torch.get_rng_state())
    assert_same_weights(one, trained(seed=3))
    assert not np.array_equal(one.q_values(np.ones(4)), trained(seed=4).q_values(np.ones(4)))


@pytest.mark.parametrize("head", ["categorical", "scalar"])
def test_a_loaded_agent_predicts_the_same_without_its_env(tmp_path, head):
    gym.register("Fleeting-v0", Corridor)
    agent = trained("Fleeting-v0", head=head, gamma=np.float64(0.9), batch_size=np.int64(8))
    path = saved(agent, tmp_path)
    del gym.registry["Fleeting-v0"]
    torch.load(path, weights_only=True)
    np.testing.assert_array_equal(
        C51.load_from_checkpoint(path).q_values([0, 2]), agent.q_values([0, 2])
    )


def test_an_env_that_a_checkpoint_cannot_hold_is_asked_for_when_needed(tmp_path):
    path = saved(trained(Counting), tmp_path)
    with pytest.raises(ValueError, match=r"load_from_checkpoint\(path, env="):
        C51.load_from_checkpoint(path).evaluate()
    assert C51.load_from_checkpoint(path, env=Counting).evaluate(episodes=1) == [6]


def test_an_agent_with_its_own_encoder_asks_for_one_and_restores_its_weights(tmp_path):
    agent = trained(encoder=nn.Linear(4, 5))
    with pytest.raises(ValueError, match="encoder="):
        C51.load_from_checkpoint(saved(agent, tmp_path))
    assert_same_weights(
        C51.load_from_checkpoint(saved(agent, tmp_path), encoder=nn.Linear(4, 5)), agent
    )


@RESUMES_WITHOUT_ITS_CALLBACK
@pytest.mark.parametrize("env", [REGIME, lambda: gym.make(REGIME)], ids=["native", "single"])
@pytest.mark.parametrize(("when", "name"), [({}, "step=8"), ({"every_n_train_steps": 3}, "step=6")])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path, env, when, name):
    keep = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    whole, resumed = small_agent(env), small_agent(env)
    quiet_trainer(max_epochs=4, callbacks=[keep], enable_checkpointing=True).fit(whole)
    quiet_trainer(max_epochs=4).fit(resumed, ckpt_path=tmp_path / f"{name}.ckpt")
    assert resumed.env_steps == whole.env_steps
    assert_same_weights(resumed, whole)


def test_no_transition_spans_the_restart_of_an_env_that_cannot_be_saved(tmp_path):
    settings = {"env": lambda: Counting(length=50), "gamma": 1.0, "n_steps": 3, "use_per": False}
    path, resumed = saved(trained(epochs=1, **settings), tmp_path), small_agent(**settings)
    quiet_trainer(max_epochs=2).fit(resumed, ckpt_path=path)
    batch = resumed.replay.sample(1000)
    start, end = batch.obs["part0"][:, 0], batch.next_obs["part0"][:, 0]
    assert set((end - start).tolist()) == {1, 2, 3}
    torch.testing.assert_close(batch.reward, (end * (end + 1) - start * (start + 1)) / 2)


def test_a_checkpoint_without_replay_refills_it_before_updating(tmp_path):
    path, resumed = saved(trained(save_replay=False), tmp_path), small_agent(save_replay=False)
    assert torch.load(path)["fox_agent"]["training"]["processes"][0]["replay"] is None
    quiet_trainer(max_epochs=3).fit(resumed, ckpt_path=path)
    assert (resumed.env_steps, resumed._training.updates) == (240, 40)


def test_a_checkpoint_that_does_not_fit_is_refused_with_the_reason(tmp_path):
    path = saved(trained(), tmp_path)
    with pytest.raises(ValueError, match="other spaces"):
        quiet_trainer(max_epochs=3).fit(small_agent("Acrobot-v1"), ckpt_path=path)
    with pytest.raises(ValueError, match=r"trained with gamma=0\.99"):
        C51.load_from_checkpoint(path, gamma=0.5)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        C51.load_from_checkpoint(tmp_path / "none.ckpt")
    checkpoint = torch.load(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="cut short"):
        C51.load_from_checkpoint(path)
    with pytest.raises(ValueError, match="cut short"):
        quiet_trainer(max_epochs=3).fit(small_agent(), ckpt_path=path)
    checkpoint["fox_agent"]["version"] += 1
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match="Upgrade fox-agent"):
        C51.load_from_checkpoint(path)


def test_fits_in_threads_give_their_serial_results():
    """Another thread draws from torch's generator all the while, as a data loader's would."""
    done = threading.Event()

    def draw():
        while not done.wait(1e-4):
            torch.rand(1)

    with ThreadPoolExecutor(3) as pool:
        pool.submit(draw)
        try:
            agents = list(pool.map(lambda seed: trained(seed=seed), range(4)))
        finally:
            done.set()
    for seed, agent in enumerate(agents):
        assert_same_weights(agent, trained(seed=seed))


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


@RESUMES_WITHOUT_ITS_CALLBACK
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
