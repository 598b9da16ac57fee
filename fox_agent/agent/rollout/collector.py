"""Acts in the training envs, and stores what happens."""

from collections import deque
from typing import Any

import numpy as np

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.exploration import Explorer
from fox_agent.agent.rollout.returns import ReturnLog
from fox_agent.agent.rollout.runner import EnvRunner
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields
from fox_agent.replay.transitions import TransitionReplay

_RECENT_EPISODES = 20


class Collector:
    """Epsilon-greedy experience. Between `close` and the next `open` it keeps its place."""

    def __init__(self, policy: Policy, settings: C51Settings, seed: int) -> None:
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self.returns = ReturnLog(policy, settings.gamma)
        self._policy = policy
        self._explorer = Explorer(policy.layout.actions.sizes, settings.exploration_repeat)
        self._random = np.random.default_rng(seed)
        self._runner: EnvRunner | None = None
        self._paused: dict[str, Any] | None = None
        self._totals = np.zeros(0)
        self._seen: list[Fields] = []

    @property
    def runner(self) -> EnvRunner:
        assert self._runner is not None, "the collector is closed"
        return self._runner

    def open(self, runner: EnvRunner, replay: TransitionReplay) -> None:
        """Go on where the envs were if they can be restored, and else start new episodes."""
        self._runner = runner
        if self._paused is not None:
            runner.reset(0)  # Gymnasium's wrappers insist on a reset before any step
            if runner.restore(self._paused):
                return
        replay.cut()
        self.returns.clear()
        runner.reset(int(self._random.integers(2**31)))
        self._explorer.reset(runner.count)
        self._totals = np.zeros(runner.count)

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            try:
                self._paused = runner.state_dict()
            finally:
                runner.close()

    def step(self, epsilon: float, replay: TransitionReplay) -> None:
        runner = self.runner
        if epsilon < 1:
            choices = self._policy.act(runner.obs)
        else:
            choices = np.zeros(self._explorer.runs.shape[:2], np.int64)
        self._explorer.perturb(choices, epsilon, self._random)
        step = runner.step(choices)
        replay.add(
            step.obs,
            choices,
            step.reward,
            step.next_obs,
            step.terminated,
            step.truncated,
            step.valid,
        )
        self.returns.add(step)
        self._seen.append(step.obs)
        self._totals += step.reward
        if step.any_ended:
            ended = step.terminated | step.truncated
            self.episodes += int(ended.sum())
            self.recent_returns.extend(self._totals[ended].tolist())
            self._totals[ended] = self._explorer.runs[ended] = 0

    def update_observation_statistics(self, group: ProcessGroup) -> None:
        seen, self._seen = self._seen, []
        for name, standardizer in self._policy.inputs.standardizers.items():
            own = standardizer.moments(np.concatenate([fields[name] for fields in seen]))
            for moments in group.gather(own):
                standardizer.merge(*moments)

    def state_dict(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            "recent_returns": list(self.recent_returns),
            "totals": self._totals.tolist(),
            "runs": self._explorer.runs.tolist(),
            "random": self._random.bit_generator.state,
            "returns": self.returns.state_dict(),
            "envs": self._paused if self._runner is None else self._runner.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.episodes = state["episodes"]
        self.recent_returns = deque(state["recent_returns"], maxlen=_RECENT_EPISODES)
        self._totals = np.array(state["totals"])
        self._explorer.runs = np.array(state["runs"], np.int64)
        self._random.bit_generator.state = state["random"]
        self.returns.load_state_dict(state["returns"])
        self._paused = state["envs"]
