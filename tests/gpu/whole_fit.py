"""`Trainer.fit` of the real agent on the CUDA kernels. These run on a GPU and on the emulator.

They need a fixture `accelerator`, and Gymnasium.
"""

from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import fox_agent
from fox_agent.replay import TransitionReplay
from tests.trainers import quiet_trainer

SMALL = {
    "seed": 0,
    "num_envs": 4,
    "rollout_length": 2,
    "updates_per_step": 1,
    "steps_per_epoch": 40,
    "learning_starts": 32,
    "batch_size": 16,
    "buffer_size": 500,
    "hidden_sizes": (16,),
    "eval_episodes": 1,
}
CLIP = 1e-4


def fit(accelerator, steps, *, resume=None, trainer=None, **settings):
    """Returns the agent, its Trainer, and how often the learner's Python ran."""
    agent = fox_agent.C51("CartPole-v1", **SMALL | settings)
    trainer = quiet_trainer(accelerator=accelerator, devices=1, max_steps=steps, **trainer or {})
    real = TransitionReplay.sample
    with mock.patch.object(TransitionReplay, "sample", autospec=True, side_effect=real) as update:
        trainer.fit(agent, ckpt_path=resume)
    return agent, trainer, update.call_count


def mean_gradient_norm(trainer):
    """Adam's running mean is never longer than the longest gradient that it was given."""
    means = [state["exp_avg"].flatten() for state in trainer.optimizers[0].state.values()]
    return float(torch.cat(means).norm())


class WholeFit:
    @pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`, callbacks used")
    @pytest.mark.parametrize("cuda_graph", [True, False])
    def test_a_fit_counts_steps_clips_saves_and_resumes(self, accelerator, cuda_graph, tmp_path):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1)
        options = {"gradient_clip_val": CLIP, "enable_checkpointing": True, "callbacks": saver}
        agent, trainer, calls = fit(accelerator, 12, trainer=options, cuda_graph=cuda_graph)
        replay, updates = agent.replay, agent._training.updates
        assert trainer.global_step == 12
        assert (replay.device, replay._backend.name) == (trainer.strategy.root_device, "cuda")
        assert replay.metrics()["updates"] == 16 * updates > 16 * 10
        assert calls == (5 if cuda_graph else updates)  # Three to warm up, the capture, its check.
        assert 0 < mean_gradient_norm(trainer) <= CLIP

        obs, loaded = [0.0, 0.1, 0.0, -0.1], fox_agent.C51.load_from_checkpoint
        torch.testing.assert_close(
            loaded(tmp_path / "step=12.ckpt").q_values(obs), agent.q_values(obs)
        )
        # Resumed the other way, since a checkpoint holds the optimiser as it was set up.
        resumed, trainer, calls = fit(
            accelerator, 12, resume=tmp_path / "step=6.ckpt", cuda_graph=not cuda_graph
        )
        assert (trainer.global_step, resumed._training.updates) == (12, updates)
        assert calls == (12 if cuda_graph else 5)
        assert resumed.replay.metrics()["updates"] == 16 * updates
        assert mean_gradient_norm(trainer) > 10 * CLIP  # This time nothing clipped.

    @pytest.mark.parametrize("head", ["categorical", "scalar"])
    def test_with_its_callbacks_the_agent_ends_alike_with_the_graph_and_without(
        self, accelerator, head
    ):
        # Uniform draws, which no last digit of a priority can move.
        settings = {"head": head, "use_per": False, "curriculum_warmup_epochs": 1}
        graphed, plain = (
            fit(accelerator, 16, cuda_graph=graph, epsilon_end=1.0, **settings)[0]
            for graph in (True, False)
        )
        torch.testing.assert_close(graphed.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
