import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fox_agent import C51
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.agent.model.draws import OwnDraws
from fox_agent.errors import CheckpointError
from tests.agent.tiny import small_agent

FILES = Path(__file__).parent / "files"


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


def test_own_draws_are_those_of_a_seeded_torch():
    def draw():
        layers = nn.Sequential(nn.Linear(3, 4), nn.Conv2d(1, 2, 3), nn.Embedding(2, 3))
        nn.init.orthogonal_(layers[0].weight)
        return [*layers.parameters(), torch.randn(3), torch.rand_like(torch.ones(2))]

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        expected = draw()
    with OwnDraws(7):
        torch.testing.assert_close(draw(), expected, rtol=0, atol=0)
