import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from fox_agent import C51
from fox_callbacks import AtomWarmStart, RobustPopArt
from tests.agent.tiny import Corridor, Cue, small_agent, trained
from tests.trainers import quiet_trainer

QUICK = {"epochs": 4, "learning_rate": 1e-2, "epsilon_end": 0.5, "eval_episodes": 0}
THOROUGH = QUICK | {"epochs": 8, "steps_per_epoch": 200, "batch_size": 32, "epsilon_end": 0.3}
THOROUGH |= {"target_update_rate": 0.1, "n_steps": 1}


def test_the_default_agent_learns_to_balance_the_pole():
    agent = C51("CartPole-v1", seed=0, eval_episodes=0)
    before = agent.evaluate(episodes=10).mean()
    quiet_trainer(max_epochs=4).fit(agent)
    assert before < 60
    assert agent.evaluate(episodes=10).mean() > 100  # ten seeds give 119 to 496, by the CPU too


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("head", ["categorical", "scalar"])
def test_q_values_are_in_reward_units_though_the_median_reward_is_not_zero(scale, head):
    agent = trained(lambda: Corridor(scale), gamma=0.9, head=head, **THOROUGH)
    np.testing.assert_allclose(agent.q_values([0, 1, 2]), Corridor(scale).q_values(0.9), rtol=0.05)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_q_values_are_right_with_every_setting_at_its_default(scale):
    agent = C51(lambda: Corridor(scale), seed=0)
    quiet_trainer(max_epochs=5).fit(agent)
    np.testing.assert_allclose(agent.q_values([0, 1, 2]), Corridor(scale).q_values(0.99), rtol=0.05)


@pytest.mark.parametrize(
    ("gamma", "options"),
    [(1.0, {}), (0.99, {}), (0.9, {"use_per": False, "dueling": False, "double_q": False})],
)
def test_q_values_are_right_for_other_discounts_and_the_plainest_agent(gamma, options):
    agent = trained(Corridor, gamma=gamma, **THOROUGH | options)
    np.testing.assert_allclose(agent.q_values([0, 1, 2]), Corridor().q_values(gamma), rtol=0.05)


def test_a_time_limit_is_not_the_end_of_the_world():
    class Limited(Cue):
        def step(self, action):
            obs, reward, *_ = super().step(action)
            return obs, reward, False, True, {}

    agent = trained(Limited, gamma=0.5, updates_per_step=3, **THOROUGH)
    np.testing.assert_allclose(agent.q_values([0, 1]), [[2, 1], [1, 2]], rtol=0.05)


def test_tiny_rewards_that_first_appear_after_the_warm_up_are_learned():
    paid = iter(range(10**6))

    def pay(cue, action, random):
        return 1e-9 * (action == cue) * (next(paid) > 100)

    agent = trained(lambda: Cue(pay=pay), **THOROUGH)
    np.testing.assert_allclose(agent.q_values([0, 1]), 1e-9 * np.eye(2), atol=2e-10)


def picture(shape, dtype, value):
    dark, lit = np.zeros(shape, dtype), np.zeros(shape, dtype)
    lit[1:4] = value
    return spaces.Box(0, value, shape, dtype), (dark, lit)


VECTOR = np.float32([[1000, 1e-4], [1000, 2e-4]])
OBSERVATIONS = {
    "vector": (spaces.Box(0, 2000, (2,)), tuple(VECTOR)),
    "scalar": (spaces.Box(0, 1, ()), (np.float32(0), np.float32(1))),
    "discrete from 5": (spaces.Discrete(3, start=5), (5, 7)),
    "multi-discrete": (spaces.MultiDiscrete([2, 3]), (np.array([1, 0]), np.array([1, 2]))),
    "tuple": (
        spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 2000, (2,))]),
        tuple(zip((1, 1), VECTOR, strict=True)),
    ),
    "dict": (
        spaces.Dict([("z", spaces.MultiBinary(2)), ("a", spaces.Tuple([spaces.Discrete(2)]))]),
        tuple({"z": np.int8([0, 1]), "a": (cue,)} for cue in (0, 1)),
    ),
    "colour image": picture((36, 36, 3), np.uint8, 255),
    "channels first": picture((4, 16, 20), np.uint8, 255),
    "grey image": picture((8, 8), np.uint8, 255),
    "planes": picture((6, 6, 7), np.bool_, 1),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_every_kind_of_observation_is_learned_from(name):
    space, cues = OBSERVATIONS[name]
    agent = trained(lambda: Cue(space, cues), **QUICK | {"learning_rate": 3e-3})
    assert [agent.predict(cue) for cue in cues] == [0, 1]


def test_images_are_stored_as_bytes():
    space, cues = OBSERVATIONS["colour image"]
    agent = trained(lambda: Cue(space, cues), epochs=1)
    assert agent.replay.sample(2).obs["part0"].dtype == torch.uint8


def test_a_users_encoder_gets_the_observations_own_structure_and_is_trained():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.dropout = nn.Embedding(2, 8), nn.Dropout(0.2)

        def forward(self, obs):
            return self.dropout(self.table(obs["a"][0]))

    torch.manual_seed(0)
    encoder, (space, cues) = Encoder(), OBSERVATIONS["dict"]
    before = encoder.table.weight.clone()
    agent = trained(lambda: Cue(space, cues), encoder=encoder, **QUICK)
    assert [agent.predict(cue) for cue in cues] == [0, 1]
    assert not torch.equal(before, encoder.table.weight)
    np.testing.assert_array_equal(agent.q_values(cues[0]), agent.q_values(cues[0]))


def test_each_branch_of_a_multi_discrete_action_is_learned_on_its_own_atoms():
    actions = spaces.MultiDiscrete([2, 4], start=[-1, 10])

    def pay(cue, action, random):
        return float(action[0] == cue - 1) + float(action[1] == 13 - cue) - 5

    staged, agent = (
        trained(lambda: Cue(actions=actions, pay=pay), joint_actions=joint, **THOROUGH)
        for joint in (None, False)
    )
    np.testing.assert_array_equal(staged.predict([0, 1]), [[-1, 13], [0, 12]])
    np.testing.assert_array_equal(agent.predict([0, 1]), [[-1, 13], [0, 12]])
    atoms, probabilities = agent.return_distribution(0)
    assert [p.shape for p in probabilities] == [(2, 21), (4, 21)]
    assert [q.shape for q in agent.q_values([0, 1, 1])] == [(3, 2), (3, 4)]
    assert [row.shape for row in atoms] == [(21,), (21,)]
    agent._policy.support.atoms[1] += 1
    np.testing.assert_array_equal(agent.return_distribution(0).atoms[0], atoms[0])
    assert (agent.return_distribution(0).atoms[1] > atoms[1]).all()


def test_acting_on_cvar_avoids_a_gamble_that_the_mean_prefers():
    def pay(cue, action, random):
        return 0.0 if action == 0 else random.choice([-2.0, 2.0], p=[0.25, 0.75])

    agent = trained(lambda: Cue(pay=pay), **THOROUGH | {"epsilon_end": 1.0})
    assert (agent.predict(0), agent.predict(0, cvar=0.2)) == (1, 0)
    np.testing.assert_allclose(agent.q_values(0), [0, 1], atol=0.25)
    np.testing.assert_allclose(agent.cvar(0, 0.1), [0, -2], atol=0.4)
    np.testing.assert_allclose(agent.cvar(0, 1.0), agent.q_values(0), atol=1e-3)
    atoms, probabilities = agent.return_distribution(0)
    np.testing.assert_allclose(probabilities @ atoms, agent.q_values(0), atol=1e-3)
    assert probabilities[1, atoms < -1].sum() == pytest.approx(0.25, abs=0.07)


def test_the_original_designs_options_learn_too():
    callbacks = [AtomWarmStart(source="rewards"), RobustPopArt("welford")]
    agent = trained(Cue, callbacks=callbacks, gamma=0.0, **QUICK)
    np.testing.assert_array_equal(agent.predict([0, 1]), [0, 1])


@pytest.mark.parametrize("bound", [1e6, np.finfo(np.float32).max])
def test_a_grid_with_loose_bounds_is_learned_from(bound):
    cues = np.zeros((2, 2, 6, 6), np.float32)
    cues[1] = 1
    agent = trained(lambda: Cue(spaces.Box(-bound, bound, (2, 6, 6)), cues), **QUICK)
    np.testing.assert_allclose(agent.q_values(cues), np.eye(2), atol=0.3)


def test_multi_binary_actions_are_learned():
    def pay(cue, action, random):
        return float((action == [cue, 1 - cue]).sum())

    agent = trained(lambda: Cue(actions=spaces.MultiBinary(2), pay=pay), **QUICK)
    assert agent.predict([0, 1]).tolist() == [[0, 1], [1, 0]]


def test_a_frozen_part_of_an_encoder_stays_frozen():
    frozen, live = nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4)
    with pytest.warns(UserWarning, match="in eval mode at the start of training"):
        trained(encoder=nn.Sequential(frozen, live))
    assert frozen.num_batches_tracked == 0 < live.num_batches_tracked


def test_an_agent_left_in_eval_mode_still_finds_its_scale():
    agent = small_agent(lambda: Corridor(1e6)).eval()
    with pytest.warns(UserWarning, match="in eval mode at the start of training"):
        quiet_trainer(max_epochs=1).fit(agent)
    assert agent.trainer.callback_metrics["popart/scale"] == 1e6
