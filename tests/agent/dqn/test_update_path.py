"""The fused update serves only what it knows. Whatever else is asked for, it is not ignored."""

import dataclasses

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fox_agent import C51, C51Settings, CategoricalHead
from fox_agent.agent.dqn import eligibility
from tests.agent.tiny import SMALL, assert_same_weights, small_agent
from tests.trainers import quiet_trainer


def test_every_setting_is_classified_once():
    lists = eligibility.RESTRICTED, eligibility.IMPLEMENTED, eligibility.OUTSIDE_THE_UPDATE
    classified = sorted(name for names in lists for name in names)
    assert classified == sorted(field.name for field in dataclasses.fields(C51Settings))


def test_a_setting_that_is_not_classified_turns_fusing_off(monkeypatch):
    assert small_agent().fusable()
    monkeypatch.setattr(eligibility, "IMPLEMENTED", eligibility.IMPLEMENTED - {"dueling"})
    assert not small_agent().fusable()


def test_other_heads_encoders_and_precisions_are_not_fused():
    class Subclass(CategoricalHead):
        pass

    for settings in ({"head": Subclass()}, {"encoder": nn.Identity()}):
        assert not small_agent(**settings).fusable()
    assert small_agent(head="scalar").fusable()
    assert not small_agent(fused=False).fusable()
    assert not small_agent().fusable("bf16-mixed")


def nothing(*arguments):
    pass


CHANGES = {
    "activation": lambda a: a.network.hidden.__setitem__(2, nn.Tanh()),
    "extra layer": lambda a: a.network.hidden.append(nn.Dropout()),
    "epsilon of a norm": lambda a: setattr(a.network.hidden[1], "eps", 0.1),
    "no bias": lambda a: setattr(a.network.hidden[0], "bias", None),
    "frozen": lambda a: a.network.last.bias.requires_grad_(False),
    "parametrised": lambda a: parametrizations.weight_norm(a.network.last),
    "pruned": lambda a: prune.identity(a.network.last, "weight"),
    "method of a layer": lambda a: setattr(a.network.hidden[2], "forward", torch.tanh),
    "method of the head": lambda a: setattr(a.head, "loss", nothing),
    "method of the agent": lambda a: setattr(a, "compute_loss", nothing),
    "hook on the agent": lambda a: a.register_forward_hook(nothing),
    "forward hook": lambda a: a.network.last.register_forward_hook(nothing),
    "forward pre-hook": lambda a: a.network.register_forward_pre_hook(nothing),
    "backward hook": lambda a: a.network.last.register_full_backward_hook(nothing),
    "backward pre-hook": lambda a: a.network.last.register_full_backward_pre_hook(nothing),
    "gradient hook": lambda a: a.network.last.bias.register_hook(nothing),
    "accumulation hook": lambda a: a.network.last.bias.register_post_accumulate_grad_hook(nothing),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_not_fused(change):
    agent = small_agent()
    CHANGES[change](agent)
    assert not agent.fusable()


def test_a_patched_class_and_a_hook_on_all_modules_are_noticed(monkeypatch):
    agent = small_agent()
    with nn.modules.module.register_module_forward_hook(nothing):
        assert not agent.fusable()
    assert agent.fusable()
    monkeypatch.setattr(CategoricalHead, "loss", nothing)
    assert not agent.fusable()


def test_tanh_in_place_of_relu_trains_as_on_the_plain_path_and_is_asked_for_again(tmp_path):
    class Smooth(C51):
        def __init__(self, env, **settings):
            super().__init__(env, **settings)
            self.network.hidden[2] = nn.Tanh()

    agent, plain = (Smooth("CartPole-v1", **SMALL, fused=fused) for fused in (True, False))
    for each in (agent, plain):
        quiet_trainer(max_epochs=2).fit(each)
    assert_same_weights(agent, plain)
    assert isinstance(agent._learner.target.hidden[2], nn.Tanh)
    agent.save(path := tmp_path / "agent.ckpt")
    with pytest.raises(ValueError, match=r"trained with layers .*Tanh"):
        C51.load_from_checkpoint(path)
    obs = np.ones(4)
    assert (Smooth.load_from_checkpoint(path).q_values(obs) == agent.q_values(obs)).all()


@pytest.mark.parametrize("where", ["parameter", "optimizer", "all optimizers"])
def test_a_hook_that_is_added_for_one_epoch_runs_at_each_of_its_updates(where):
    calls, paths = [], []

    class Hooks(Callback):
        def on_train_epoch_start(self, trainer, agent):
            register = {
                "parameter": agent.network.last.bias.register_hook,
                "optimizer": trainer.optimizers[0].register_step_post_hook,
                "all optimizers": register_optimizer_step_pre_hook,
            }[where]
            if trainer.current_epoch == 1:
                self.handle = register(lambda *_: calls.append(1))

        def on_train_epoch_end(self, trainer, agent):
            paths.append(agent.update_path)
            if trainer.current_epoch == 1:
                self.handle.remove()

    quiet_trainer(max_epochs=3, callbacks=[Hooks()]).fit(small_agent())
    assert len(calls) == 20
    assert paths == ["fused", "plain", "fused"]
