"""Files written by released versions, which are never regenerated, and `StoredAgent`."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fox_agent import C51, C51Settings
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.agent.model.network import LocalGenerator
from fox_agent.agent.settings import RELEASED_VALUES
from fox_agent.errors import CheckpointError
from tests.agent.tiny import small_agent
from tests.trainers import quiet_trainer

FILES = Path(__file__).parents[1] / "files"
Q_VALUES = [-0.00829656, -0.00831888, -0.0082732]


@pytest.mark.parametrize("name", ["whole-v1.ckpt", "small-v1.ckpt"])
def test_a_version_1_checkpoint_predicts_what_it_did(name):
    agent = C51.load_from_checkpoint(FILES / name)
    np.testing.assert_allclose(agent.q_values([0.6, -1.0]), Q_VALUES, rtol=1e-4)


def test_a_version_1_checkpoint_resumes_with_its_replay():
    agent = C51.load_from_checkpoint(FILES / "whole-v1.ckpt")
    quiet_trainer(max_epochs=3).fit(agent, ckpt_path=FILES / "whole-v1.ckpt")
    assert (agent.env_steps, agent._training.updates) == (240, 50)
    assert len(agent.replay) > 200


@pytest.mark.parametrize("defaults", [{}, dataclasses.asdict(C51Settings())], ids=["plain", "CLI"])
def test_a_stored_agent_keeps_its_behaviour_under_newer_defaults(defaults, tmp_path):
    path = FILES / "whole-v1.ckpt"
    stored = torch.load(path)["fox_agent"]
    loaded = C51.load_from_checkpoint(path)
    assert dataclasses.asdict(loaded.settings) == RELEASED_VALUES | stored["settings"]
    assert C51.load_from_checkpoint(path, cut_returns=True).settings.cut_returns
    # A script that never named those settings, run twice over.
    named = {key: value for key, value in stored["settings"].items() if key not in RELEASED_VALUES}
    for epochs in (3, 4):
        resumed = C51(stored["envs"]["env"], **defaults | named)
        quiet_trainer(max_epochs=epochs).fit(resumed, ckpt_path=path)
        assert resumed.settings == loaded.settings
        resumed.trainer.save_checkpoint(path := tmp_path / "again.ckpt")


def test_every_default_that_was_added_or_changed_has_its_released_value():
    then = json.loads((FILES / "defaults-v1.json").read_text())
    now = json.loads(json.dumps(dataclasses.asdict(C51Settings())))
    assert RELEASED_VALUES.keys() == {name for name in now if then.get(name, ...) != now[name]}
    assert then | RELEASED_VALUES == RELEASED_VALUES | then


# The discrete agent's atoms lie near -100, where float32 steps by 8e-6 and CPUs differ by a few.
@pytest.mark.parametrize(("name", "atol"), [("discrete", 1e-4), ("image", 1e-5)])
def test_version_1_agents_on_other_inputs_predict_what_they_did(name, atol):
    then = json.loads((FILES / "answers.json").read_text())[f"{name}-v1.ckpt"]
    agent = C51.load_from_checkpoint(FILES / f"{name}-v1.ckpt")
    np.testing.assert_allclose(agent.q_values(then["obs"]), then["q_values"], atol=atol)


def test_a_version_2_checkpoint_predicts_what_it_did_and_resumes():
    path, then = FILES / "whole-v2.ckpt", json.loads((FILES / "answers.json").read_text())
    agent, then = C51.load_from_checkpoint(path), then[path.name]
    np.testing.assert_allclose(agent.q_values(then["obs"]), then["q_values"], rtol=1e-4)
    quiet_trainer(max_epochs=3).fit(agent, ckpt_path=path)
    assert (agent.env_steps, len(agent.replay) > 200) == (240, True)


@pytest.mark.parametrize("load", [C51.load_from_checkpoint, StoredAgent])
@pytest.mark.parametrize("name", ["logs-v2.ckpt", "logs-v3.ckpt"])
def test_an_agent_from_logs_chooses_what_it_did(name, load):
    """Neither has data for action 1, which looks best. Only version 3 records that."""
    then, agent = json.loads((FILES / "answers.json").read_text())[name], load(FILES / name)
    np.testing.assert_allclose(agent.q_values(then["obs"]), then["q_values"], atol=1e-3)
    assert agent.predict(then["obs"]).tolist() == then["actions"]


@pytest.mark.parametrize("cvar", [None, 0.2])
@pytest.mark.parametrize("path", sorted(FILES.glob("*.ckpt")), ids=lambda path: path.stem)
def test_it_answers_as_the_whole_agent_does(path, cvar):
    state = torch.get_rng_state()
    light, whole = StoredAgent(path, cvar=cvar), C51.load_from_checkpoint(path, cvar=cvar)
    assert torch.equal(state, torch.get_rng_state())
    assert light.settings == whole.settings
    observations = whole._policy.layout.observations
    obs = observations.nest({name: each.numpy() for name, each in observations.zeros().items()})
    for query in ("predict", "q_values", "return_distribution"):
        np.testing.assert_equal(getattr(light, query)(obs), getattr(whole, query)(obs))
    np.testing.assert_equal(light.cvar(obs, 0.1), whole.cvar(obs, 0.1))


def test_it_refuses_an_agent_that_needs_code(tmp_path):
    small_agent(encoder=nn.Linear(4, 4)).save(tmp_path / "agent.ckpt")
    with pytest.raises(CheckpointError, match="own encoder"):
        StoredAgent(tmp_path / "agent.ckpt")


def test_it_imports_no_framework():
    program = (
        "import sys; from fox_agent.agent.checkpoint.inference import StoredAgent;"
        f"StoredAgent({str(FILES / 'whole-v2.ckpt')!r}).predict([0.6, -1.0]); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "torch" in loaded
    slow = "pytorch_lightning lightning lightning_fabric torchmetrics gymnasium numba torch._dynamo"
    assert not loaded & set(slow.split())


def test_a_local_generator_draws_what_a_seeded_torch_does():
    def draw():
        layers = nn.Sequential(nn.Linear(3, 4), nn.Conv2d(1, 2, 3), nn.Embedding(2, 3))
        nn.init.orthogonal_(layers[0].weight)
        return [*layers.parameters(), torch.randn(3), torch.rand_like(torch.ones(2))]

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        expected = draw()
    with LocalGenerator(7):
        torch.testing.assert_close(draw(), expected, rtol=0, atol=0)
