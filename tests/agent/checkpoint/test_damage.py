"""A damaged checkpoint is refused by name, and no action comes from a NaN."""

import re

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.plugins import TorchCheckpointIO

from fox_agent import C51
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.errors import CheckpointError
from tests.agent.tiny import assert_same_weights, small_agent, trained
from tests.trainers import quiet_trainer

OBS = np.linspace(-1, 1, 12).reshape(3, 4)


class OwnIO(TorchCheckpointIO):
    pass


def resume(path, plugins=None, **options):
    quiet_trainer(max_epochs=2, plugins=plugins).fit(small_agent(), ckpt_path=path, **options)


ROUTES = {
    "load_from_checkpoint": C51.load_from_checkpoint,
    "stored agent": StoredAgent,
    "fit": resume,
    "fit with objects": lambda path: resume(path, weights_only=False),
    "fit with a plugin": lambda path: resume(path, OwnIO()),
    "validate": lambda path: quiet_trainer().validate(small_agent(), ckpt_path=path),
}


@pytest.fixture(scope="module")
def agent():
    return trained(epochs=1)


@pytest.fixture
def path(agent, tmp_path):
    agent.trainer.save_checkpoint(tmp_path / "agent.ckpt")
    return tmp_path / "agent.ckpt"


@pytest.mark.parametrize("route", ROUTES)
def test_overwritten_weights_are_refused(agent, path, route):
    weights = agent.network.last.weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(CheckpointError, match=re.escape(str(path)) + ".*damaged"):
        ROUTES[route](path)


EDITS = {
    "NaN": lambda saved: saved["state_dict"]["_learner.policy.network.last.bias"].fill_(np.nan),
    "inf": lambda saved: saved["state_dict"]["_learner.policy.normalizer.scale"].fill_(np.inf),
    "lacks layout": lambda saved: saved["fox_agent"].pop("layout"),
    "lacks gamma": lambda saved: saved["fox_agent"]["settings"].pop("gamma"),
    "lacks state_dict": lambda saved: saved.pop("state_dict"),
}


@pytest.mark.parametrize("problem", EDITS)
@pytest.mark.parametrize("route", ["load_from_checkpoint", "stored agent", "fit"])
def test_a_whole_file_with_bad_content_is_refused(path, route, problem):
    EDITS[problem](saved := torch.load(path))
    torch.save(saved, path)
    with pytest.raises(CheckpointError, match=re.escape(str(path)) + f".*{problem}"):
        ROUTES[route](path)


@pytest.mark.parametrize("load", [C51.load_from_checkpoint, StoredAgent])
def test_a_missing_weight_is_refused(path, load):
    (saved := torch.load(path))["state_dict"].pop("_learner.policy.network.last.bias")
    torch.save(saved, path)
    with pytest.raises(CheckpointError, match=re.escape(str(path)) + ".*do not fit"):
        load(path)


@pytest.mark.parametrize("small", [False, True], ids=["whole", "small"])
def test_random_bytes_give_a_refusal_or_the_original_answers(agent, path, small):
    if small:
        agent.save(path)
    original, random, refusals = np.fromfile(path, np.uint8), np.random.default_rng(0), []
    # Half of the changes go to the archive's directory, which no checksum covers.
    for first in [0, original.tobytes().index(b"PK\x01\x02")] * 60:
        changed, start = original.copy(), random.integers(first, len(original))
        run = changed[start : start + random.choice([1, 1, 4, 2_000])]
        run ^= random.integers(1, 256, len(run), np.uint8)
        changed.tofile(path)
        try:
            loaded = StoredAgent(path) if small else C51.load_from_checkpoint(path)
        except CheckpointError as error:
            refusals.append(str(error))
        else:
            np.testing.assert_array_equal(loaded.q_values(OBS), agent.q_values(OBS))
            if not small:
                assert_same_weights(loaded, agent)
    assert 60 < len(refusals) < 120
    assert all(str(path) in message for message in refusals)


@pytest.mark.parametrize("head", ["categorical", "scalar"])
def test_weights_that_are_nan_answer_nothing(head):
    agent = small_agent(head=head)
    agent.network.hidden[0].weight.data[0, 0] = np.nan
    queries = [agent.predict, agent.q_values, lambda _: agent.evaluate(), lambda _: agent.export()]
    if head == "categorical":
        queries += [agent.return_distribution, lambda obs: agent.cvar(obs, 0.5)]
    for query in queries:
        with pytest.raises(ValueError, match="values are NaN"):
            query(OBS)


@pytest.mark.parametrize("layer_norm", [True, False])
@pytest.mark.parametrize("fused", [True, False])
def test_training_stops_before_it_acts_on_a_nan(fused, layer_norm):
    class Spoil(Callback):
        def on_train_batch_start(self, trainer, agent, *_):
            if trainer.global_step == 5:
                agent.network.hidden[0].weight.data[0, 0] = np.nan

    settings = {"fused": fused, "layer_norm": layer_norm, "eval_episodes": 0}
    agent = small_agent(**settings)
    with pytest.raises(ValueError, match="values are NaN"):
        quiet_trainer(max_epochs=3, callbacks=[Spoil()]).fit(agent)
    assert len(agent.replay) <= agent.env_steps == 100
