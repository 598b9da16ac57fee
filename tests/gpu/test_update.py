import pytest
import torch

from tests.gpu.whole_update import WholeUpdate

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("error:.*could not be captured", "error:Replay stays on the host")
@pytest.mark.parametrize("cuda_graph", [True, False])
def test_a_fit_on_the_card_counts_steps_clips_saves_and_resumes(card, cuda_graph, tmp_path):
    pytest.importorskip("gymnasium")
    from pytorch_lightning import Trainer

    from fox_agent import C51

    def fit(steps, **resume):
        agent = C51("CartPole-v1", seed=0, learning_starts=100, cuda_graph=cuda_graph)
        trainer = Trainer(
            accelerator=card.type,
            devices=1,
            max_steps=steps,
            gradient_clip_val=1.0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(agent, **resume)
        assert trainer.global_step == steps
        assert agent._training.replay.device == card
        assert agent._training.updates > 10
        return agent, trainer

    agent, trainer = fit(60)
    trainer.save_checkpoint(path := tmp_path / "agent.ckpt")
    obs = [0.0, 0.1, 0.0, -0.1]
    torch.testing.assert_close(C51.load_from_checkpoint(path).q_values(obs), agent.q_values(obs))
    assert fit(90, ckpt_path=path)[0]._training.updates > agent._training.updates


# Last, because its last case provokes a failed capture, which can leave a process unusable.
class TestWholeUpdate(WholeUpdate):
    pass
