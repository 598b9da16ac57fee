import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_leaves, tree_map

from fox_agent import C51
from tests.agent.tiny import Cue, small_agent, trained
from tests.trainers import quiet_trainer

MIXED = spaces.Dict(
    prices=spaces.Box(990, 1010, (3,), seed=0),
    day=spaces.Discrete(3, start=1, seed=0),
    chart=spaces.Box(0, 255, (8, 8, 2), np.uint8, seed=0),
)
BRANCHES = spaces.MultiDiscrete([2, 4], start=[-1, 10])
CASES = {
    "vector": (MIXED["prices"], spaces.Discrete(3, start=-1), {"cvar": 0.5}),
    "mixed": (MIXED, BRANCHES, {"head": "scalar", "grid_reach": 1}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    space, actions, settings = CASES[request.param]
    cues = [space.sample() for _ in range(20)]

    def pay(cue, action, random):
        return float(np.ravel(action)[0] == cue - 1)

    agent = trained(lambda: Cue(space, cues, actions, pay), 3, learning_rate=1e-2, **settings)
    batch = tree_map(lambda *parts: np.stack(parts), *cues)
    assert len(np.unique(agent.predict(batch), axis=0)) > 1
    return agent, batch


def test_the_exported_program_acts_as_the_agent_on_raw_observations(case, tmp_path):
    agent, batch = case
    torch.export.save(agent.export(), tmp_path / "policy.pt2")
    policy = torch.export.load(tmp_path / "policy.pt2").module()
    for obs in (batch, tree_map(lambda part: part[:1], batch)):
        np.testing.assert_array_equal(policy(tree_map(torch.tensor, obs)), agent.predict(obs))


def test_the_onnx_file_acts_as_the_agent(case, tmp_path):
    agent, batch = case
    agent.to_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    names = [f"obs_{key}" for key in batch] if isinstance(batch, dict) else ["obs"]
    (actions,) = session.run(["action"], dict(zip(names, tree_leaves(batch), strict=True)))
    np.testing.assert_array_equal(actions, agent.predict(batch))
    spoilt = tree_map(np.copy, batch)
    (spoilt["prices"] if isinstance(batch, dict) else spoilt)[:2, 0] = np.nan, np.inf
    actions[:2] = -(2**63)
    (answers,) = session.run(["action"], dict(zip(names, tree_leaves(spoilt), strict=True)))
    np.testing.assert_array_equal(answers, actions)


def test_a_small_checkpoint_predicts_the_same_and_can_start_a_run_but_not_resume_one(tmp_path):
    agent, small, whole = trained(), tmp_path / "small.ckpt", tmp_path / "whole.ckpt"
    agent.save(small)
    agent.trainer.save_checkpoint(whole)
    assert small.stat().st_size < whole.stat().st_size / 4
    loaded = C51.load_from_checkpoint(small)
    np.testing.assert_array_equal(loaded.q_values(np.ones(4)), agent.q_values(np.ones(4)))
    torch.testing.assert_close(
        loaded._learner.target.state_dict(), agent._policy.network.state_dict()
    )
    assert quiet_trainer().validate(small_agent(), ckpt_path=small, verbose=False)
    with pytest.raises(ValueError, match="for prediction alone"):
        quiet_trainer(max_epochs=3).fit(small_agent(), ckpt_path=small)
    quiet_trainer(max_epochs=1).fit(loaded)
    assert loaded._training.updates > 0
