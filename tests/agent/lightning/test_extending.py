"""The extension points: a head, a loss, `forward`, exploration, validation and replay."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from examples.quantile_head import QuantileHead
from fox_agent import C51, CategoricalHead, Exploration, Loss
from fox_agent.errors import CheckpointError
from tests.agent.tiny import (
    REGIME,
    RESUMES_WITHOUT_ITS_CALLBACK,
    SMALL,
    Cue,
    assert_same_weights,
    small_agent,
    trained,
)
from tests.trainers import quiet_trainer

OBS = np.random.default_rng(0).normal(0, 0.1, (5, 4))


def fitted(kind, env="CartPole-v1", epochs=2, **settings):
    agent = kind(env, **SMALL | settings)
    quiet_trainer(max_epochs=epochs).fit(agent)
    return agent


def test_forward_gives_differentiable_outputs_whose_values_are_the_q_values():
    agent, obs = trained(), torch.tensor(OBS, requires_grad=True)
    values = agent.normalizer.denormalize(agent.head.values(agent(obs)))
    np.testing.assert_allclose(values[:, 0].detach(), agent.q_values(OBS), atol=1e-4)
    assert torch.autograd.grad(values.sum(), obs)[0].abs().sum() > 0
    torch.testing.assert_close(agent(OBS[0]), agent(obs)[:1])
    assert not torch.equal(agent(OBS, target=True), agent(OBS))
    with pytest.raises(ValueError, match=r"shape \(8,\), but the agent expects \(4,\)"):
        agent(torch.zeros(8))


def test_an_overridden_loss_is_the_one_that_is_learned():
    class Contrary(C51):
        def compute_loss(self, batch):
            return super().compute_loss(batch._replace(action=1 - batch.action))

    agent = fitted(Contrary, Cue, epochs=4, learning_rate=1e-2, epsilon_end=0.5)
    assert (agent.update_path, agent.predict([0, 1]).tolist()) == ("fused_layers", [1, 0])


def test_a_loss_that_is_already_averaged_is_refused():
    class Averaged(C51):
        def compute_loss(self, batch):
            loss = super().compute_loss(batch)
            return Loss(loss.losses.mean(), loss.td_errors)

    with pytest.raises(ValueError, match=r"shaped \(16,\), but gave \[\(\), \(16,\)\]"):
        fitted(Averaged)


def test_an_overridden_forward_serves_learning_and_prediction_and_is_asked_for_again(tmp_path):
    class Blind(C51):
        def forward(self, obs, target=False):
            return super().forward(obs * 0, target)

    agent = fitted(Blind, normalize_observations=False)
    assert np.ptp(agent.q_values(OBS), axis=0).max() < 1e-5
    untrained = Blind("CartPole-v1", **SMALL)
    assert torch.equal(agent.network.hidden[0].weight, untrained.network.hidden[0].weight)
    assert not torch.equal(agent.network.hidden[0].bias, untrained.network.hidden[0].bias)
    agent.save(tmp_path / "blind.ckpt")
    with pytest.raises(CheckpointError, match="forward overridden"):
        C51.load_from_checkpoint(tmp_path / "blind.ckpt")
    with pytest.raises(ValueError, match="own forward"):
        agent.export()


class Sharper(CategoricalHead):
    def distribution(self, outputs):
        return super().distribution(2 * outputs)


@pytest.mark.parametrize("kind", [QuantileHead, Sharper])
@pytest.mark.parametrize("whole", [True, False])
def test_another_heads_checkpoint_is_never_loaded_as_c51(kind, whole, tmp_path):
    agent, path = trained(head=kind(SMALL["num_atoms"])), tmp_path / "agent.ckpt"
    (agent.trainer.save_checkpoint if whole else agent.save)(path)
    with pytest.raises(CheckpointError, match=f"head {kind.__name__}, but the agent has categ"):
        C51.load_from_checkpoint(path)
    with pytest.raises(CheckpointError, match=kind.__name__):
        quiet_trainer(max_epochs=3).fit(small_agent(), ckpt_path=path)
    with pytest.raises(CheckpointError, match="outputs 21, but the agent has 5"):
        C51.load_from_checkpoint(path, head=kind(5))
    loaded = C51.load_from_checkpoint(path, head=kind(SMALL["num_atoms"]))
    np.testing.assert_array_equal(loaded.q_values(OBS), agent.q_values(OBS))


def test_a_file_that_lacks_the_atoms_is_not_given_fresh_ones(tmp_path):
    trained().save(path := tmp_path / "agent.ckpt")
    checkpoint = torch.load(path)
    del checkpoint["state_dict"]["_learner.policy.head.support.atoms"]
    torch.save(checkpoint, path)
    with pytest.raises(CheckpointError, match=r"Missing key.*support\.atoms"):
        C51.load_from_checkpoint(path)


def test_a_subclass_that_brings_its_head_and_encoder_loads_by_itself(tmp_path):
    class QRDQN(C51):
        def __init__(self, env, **settings):
            super().__init__(env, head=QuantileHead(), encoder=nn.Linear(4, 8), **settings)

    (agent := fitted(QRDQN)).save(tmp_path / "agent.ckpt")
    loaded = QRDQN.load_from_checkpoint(tmp_path / "agent.ckpt")
    np.testing.assert_array_equal(loaded.q_values(OBS), agent.q_values(OBS))


def test_a_head_with_a_distribution_gets_cvar_export_and_popart():
    agent = trained(head=QuantileHead(8), cvar=0.25)
    atoms, probabilities = agent.return_distribution(OBS)
    assert atoms.shape == probabilities.shape == (5, 2, 8)
    np.testing.assert_allclose(agent.cvar(OBS, 0.25), atoms[..., :2].mean(-1), atol=1e-4)
    exported = agent.export().module()(torch.tensor(OBS, dtype=torch.float32))
    np.testing.assert_array_equal(exported, agent.predict(OBS))
    agent.normalizer.set_statistics(center=-0.3, scale=7.0)
    np.testing.assert_allclose(agent.return_distribution(OBS).atoms, atoms, atol=1e-3)


@pytest.mark.parametrize("name", ["head", "network", "normalizer", "replay"])
def test_assigning_a_component_is_refused_and_not_ignored(name):
    with pytest.raises(TypeError, match=f"{name} cannot be assigned"):
        setattr(small_agent(), name, QuantileHead())


def test_a_subclasss_own_parameters_are_trained_and_saved(tmp_path):
    class Mixing(C51):
        def __init__(self, env, **settings):
            super().__init__(env, **settings)
            self.mix = nn.Parameter(torch.eye(4))

        def forward(self, obs, target=False):
            return super().forward(obs @ self.mix, target)

        def compute_loss(self, batch):
            self.mix.register_hook(lambda gradient: setattr(self, "latest", gradient.clone()))
            return super().compute_loss(batch)

        def on_train_batch_end(self, *step):
            self.kept = self.mix.grad

    (agent := fitted(Mixing)).save(tmp_path / "agent.ckpt")
    assert not torch.equal(agent.mix, torch.eye(4))
    torch.testing.assert_close(agent.kept, agent.latest)  # not a sum over updates
    assert torch.equal(Mixing.load_from_checkpoint(tmp_path / "agent.ckpt").mix, agent.mix)


@pytest.mark.parametrize("passes", [1, 2])
def test_moving_the_atoms_does_not_fit_a_forward_into_the_weights(passes):
    class Sharp(C51):
        def forward(self, obs, target=False):
            return sum(C51.forward(self, obs, target) for _ in range(passes)) * 2 / passes

    agent = fitted(Sharp, Cue, epochs=4, learning_rate=3e-3)
    before, atoms = agent.q_values([0, 1]), agent.return_distribution(0).atoms
    agent.head.support.place(atoms[None] + 0.1 * np.diff(atoms).min())
    np.testing.assert_allclose(agent.q_values([0, 1]), before, atol=0.05)


@pytest.mark.parametrize("wrap", [nn.Sequential, nn.utils.spectral_norm])
def test_another_last_layer_trains_and_is_told_that_moves_are_not_followed(wrap):
    agent = small_agent()
    agent.network.last = wrap(agent.network.last)
    with pytest.warns(UserWarning, match="atoms have moved"):
        quiet_trainer(max_epochs=2).fit(agent)
    assert np.isfinite(agent.q_values(OBS)).all()


class Boltzmann(Exploration):
    temperature = 1.0

    def act(self, decision):
        noise = decision.random.gumbel(size=decision.q_values.shape)
        return (decision.q_values / self.temperature + noise).argmax(-1)

    def observe(self, outcome):
        self.temperature *= 0.8

    def state_dict(self):
        return {"temperature": np.float64(self.temperature)}

    def load_state_dict(self, state):
        self.temperature = state["temperature"]


def test_an_exploration_of_ones_own_chooses_the_actions():
    class Last(Exploration):
        def act(self, decision):
            return np.tile([1, 2], (len(decision.obs), 1))

    agent = trained(
        lambda: Cue(actions=spaces.MultiDiscrete([2, 3]), pay=lambda *_: 1.0), exploration=Last()
    )
    assert agent.replay.sample(64).action.unique(dim=0).tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"Last\.act must return integers shaped \(4, 1\)"):
        trained(exploration=Last())


@RESUMES_WITHOUT_ITS_CALLBACK
def test_an_explorations_state_is_resumed_and_its_absence_is_noticed(tmp_path):
    keep = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    whole, resumed = (small_agent(REGIME, exploration=Boltzmann()) for _ in range(2))
    quiet_trainer(max_epochs=2, callbacks=[keep], enable_checkpointing=True).fit(whole)
    quiet_trainer(max_epochs=2).fit(resumed, ckpt_path=tmp_path / "step=4.ckpt")
    assert_same_weights(resumed, whole)
    with pytest.warns(UserWarning, match="explored with Boltzmann, and now uses Epsilon"):
        quiet_trainer(max_epochs=2).fit(small_agent(REGIME), ckpt_path=tmp_path / "step=4.ckpt")


def test_a_validation_function_chooses_the_checkpoint(tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="val/return", mode="max")
    agent = small_agent(validation=lambda agent: -abs(agent.env_steps - 160))
    quiet_trainer(max_epochs=3, callbacks=[best], enable_checkpointing=True).fit(agent)
    assert C51.load_from_checkpoint(best.best_model_path).env_steps == 160
    assert agent.validate() == -80


def test_validate_gives_what_lightning_logs():
    agent = trained()
    assert agent.validate() == agent.trainer.callback_metrics["val/return"]
    assert small_agent(eval_episodes=0).validate() is None


def test_replay_is_there_before_a_fit_after_it_and_in_a_loaded_agent(tmp_path):
    looked_at = small_agent()
    assert len(looked_at.replay) == 0
    quiet_trainer(max_epochs=2).fit(looked_at)
    assert_same_weights(looked_at, trained())
    looked_at.trainer.save_checkpoint(tmp_path / "agent.ckpt")
    loaded = C51.load_from_checkpoint(tmp_path / "agent.ckpt")
    assert len(loaded.replay) == len(looked_at.replay) > 100
    loaded.replay.clear()
    quiet_trainer(max_epochs=1).fit(loaded)
    assert len(loaded.replay) <= 80


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_answers_with_its_own_weights(duplicate):
    agent = small_agent()
    twin, before = duplicate(agent), agent.q_values(OBS)
    nn.init.normal_(agent.network.last.weight)
    np.testing.assert_array_equal(twin.q_values(OBS), before)


@pytest.mark.parametrize("head", ["categorical", "scalar"])
def test_a_copy_made_during_a_fit_keeps_that_moments_weights_and_trains_on(head):
    def keep(trainer, agent):
        kept.append((copy.deepcopy(agent), agent.q_values(OBS)))

    kept, callback = [], LambdaCallback(on_train_epoch_end=keep)
    quiet_trainer(max_epochs=2, callbacks=[callback]).fit(small_agent(head=head))
    twin, values = kept[0]
    np.testing.assert_array_equal(twin.q_values(OBS), values)
    quiet_trainer(max_epochs=1).fit(twin)
    assert twin.env_steps == 2 * 80
