"""Files written by released versions. They are never regenerated."""

from pathlib import Path

import numpy as np
import pytest

from fox_agent import C51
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
