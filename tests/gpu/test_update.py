"""The agent on a GPU. `tests/agent/dqn/test_cuda_graph.py` runs these cases on the emulator."""

import sys

import pytest
import torch

import fox_agent
from fox_kernels import dispatch
from tests.gpu.whole_fit import WholeFit, fit
from tests.gpu.whole_update import WholeUpdate
from tests.trainers import quiet_trainer

pytestmark = pytest.mark.gpu


class TestWholeFit(WholeFit):
    pass


def test_a_checkpoint_goes_on_from_the_gpu_to_the_cpu_and_back(accelerator, tmp_path):
    path, resume, updates = tmp_path / "agent.ckpt", None, 0
    for steps, where in ((10, accelerator), (20, "cpu"), (30, accelerator)):
        agent, trainer, _ = fit(where, steps, resume=resume)
        assert agent.replay.device == trainer.strategy.root_device
        assert agent._training.updates > updates
        assert agent.replay.metrics()["updates"] == 16 * agent._training.updates
        trainer.save_checkpoint(path)
        resume, updates = path, agent._training.updates


def test_without_cupy_the_network_trains_on_the_gpu_with_replay_on_the_host(
    gpu, accelerator, monkeypatch
):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(dispatch, "_load", dispatch._load.__wrapped__)
    with pytest.warns(UserWarning, match="stays on the host.*pip install"):
        agent, _, calls = fit(accelerator, 12)
    assert agent.replay.device.type == "cpu"
    assert calls == agent._training.updates > 10


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_default_agent_learns_cartpole(gpu, accelerator, precision):
    if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bfloat16")
    agent = fox_agent.C51("CartPole-v1", seed=0, eval_episodes=0)
    quiet_trainer(accelerator=accelerator, devices=1, max_epochs=10, precision=precision).fit(agent)
    assert agent.evaluate().mean() > 100  # Acting at random earns about 22.


# Last, because its last case provokes a failed capture.
class TestWholeUpdate(WholeUpdate):
    pass
