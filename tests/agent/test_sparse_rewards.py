"""Before the goal is first found, every step pays the same and there is nothing to exploit."""

import gymnasium as gym
import pytest

from tests.agent.tiny import small_agent, trained
from tests.trainers import quiet_trainer


class Search(gym.Env):
    """Pays `cost` a step. From step `found` on, the goal pays 5 or ends the episode."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, cost, found=10**9, ends=False):
        self.cost, self.found, self.ends, self.steps = cost, found, ends, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.steps += 1
        goal = self.steps >= self.found
        reward = 5.0 if goal and not self.ends else self.cost
        return int(action), reward, goal and self.ends, self.steps % 15 == 0, {}


@pytest.mark.parametrize("cost", [-1.0, -1e-6, 1e6])
def test_atoms_span_all_from_never_ending_to_ending_now(cost):
    agent = trained(lambda: Search(cost), epochs=4, eval_episodes=0)
    atoms = agent.return_distribution(0)[0] / (cost / (1 - agent.settings.gamma))
    assert (atoms.min(), atoms.max()) == pytest.approx((-0.1, 1.1), abs=0.03)


@pytest.mark.parametrize("head", ["categorical", "scalar"])
@pytest.mark.parametrize(("cost", "ends"), [(0.0, False), (-1.0, False), (-1.0, True)])
def test_epsilon_falls_only_once_the_goal_has_been_found(cost, ends, head):
    agent = small_agent(lambda: Search(cost, 50, ends), head=head, total_steps=80, eval_episodes=0)
    for epochs, epsilon in ((2, 1.0), (4, 0.02)):
        trainer = quiet_trainer(max_epochs=epochs)
        trainer.fit(agent)
        assert float(trainer.callback_metrics["train/epsilon"]) == pytest.approx(epsilon)
