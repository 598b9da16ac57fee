"""Files written by released versions. They are never regenerated."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from fox_agent import C51, C51Settings
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.agent.settings import RELEASED_VALUES
from tests.trainers import quiet_trainer

FILES = Path(__file__).parent / "files"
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
