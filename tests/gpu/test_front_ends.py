"""Stable-Baselines3 and the command line, with replay on the GPU."""

import json

import pytest
import torch

from fox_agent import cli

pytestmark = pytest.mark.gpu


def test_stable_baselines3_learns_from_a_buffer_on_the_gpu(backend):
    sb3 = pytest.importorskip("stable_baselines3", reason="needs Stable-Baselines3")
    from fox_agent.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback

    sizes = {"buffer_size": 500, "learning_starts": 40, "batch_size": 16}
    model = sb3.DQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=PrioritizedReplayBuffer,
        device=backend.device,
        seed=0,
        **sizes,
    )
    before = [each.detach().clone() for each in model.q_net.parameters()]
    model.learn(120, callback=PrioritizedReplayCallback())
    assert model.replay_buffer.sample(4).observations.device == backend.device
    assert model.replay_buffer.metrics()["updates"] == 16 * 20
    assert not any(map(torch.equal, before, model.q_net.parameters()))


def test_the_command_line_trains_on_the_gpu(accelerator, tmp_path):
    budget = (
        "--steps 160 --steps-per-epoch 80 --learning-starts 64 --batch-size 16 --hidden-sizes 16"
    )
    where = ["--accelerator", "cuda" if accelerator == "gpu" else accelerator]
    command = ["train", "CartPole-v1", *budget.split(), *where, "--out", str(tmp_path / "run")]
    assert cli.main([*command, "--eval-episodes", "1", "--quiet"]) == 0
    training = json.loads((tmp_path / "run/seed-0/training.json").read_text())
    assert training["update_path"] == "cuda_graph"
