"""Acts in the training envs, and stores what happens."""

from collections import deque
from typing import Any

import numpy as np

from fox_agent.agent.layout import Fields
from fox_agent.agent.policy import Policy
from fox_agent.agent.returns import ReturnLog
from fox_agent.agent.stepper import Stepper
from fox_agent.replay.transitions import TransitionReplay

_RECENT_EPISODES = 20


class Collector:
    """Epsilon-greedy experience. Between `close` and the next `open` it keeps its place."""

    def __init__(self, policy: Policy, gamma: float, seed: int) -> None:
        self.env_steps = 0
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self.returns = ReturnLog(policy, gamma)
        self._policy = policy
        self._sizes = np.array(policy.layout.actions.sizes)
        self._random = np.random.default_rng(seed)
        self._stepper: Stepper | None = None
        self._paused: dict[str, Any] | None = None
        self._totals = np.zeros(0)
        self._seen: list[Fields] = []

    @property
    def stepper(self) -> Stepper:
        assert self._stepper is not None, "the collector is closed"
        return self._stepper

    def open(self, stepper: Stepper, replay: TransitionReplay) -> None:
        """Go on where the envs were if they can be restored, and else start new episodes."""
        self._stepper = stepper
        if self._paused is not None:
            stepper.reset(0)  # Gymnasium's wrappers insist on a reset before any step
            if stepper.restore(self._paused):
                return
        replay.cut()
        self.returns.clear()
        stepper.reset(int(self._random.integers(2**31)))
        self._totals = np.zeros(stepper.count)

    def close(self) -> None:
        stepper, self._stepper = self._stepper, None
        if stepper is not None:
            try:
                self._paused = stepper.state_dict()
            finally:
                stepper.close()

    def step(self, epsilon: float, replay: TransitionReplay) -> None:
        stepper = self.stepper
        explore, draw = self._random.random((2, stepper.count, len(self._sizes)))
        choices = (draw * self._sizes).astype(np.int64)
        if epsilon < 1:
            choices = np.where(explore < epsilon, choices, self._policy.act(stepper.obs))
        step = stepper.step(choices)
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
        self.env_steps += stepper.count
        self._totals += step.reward
        ended = step.terminated | step.truncated
        if ended.any():
            self.episodes += int(ended.sum())
            self.recent_returns.extend(self._totals[ended].tolist())
            self._totals[ended] = 0

    def update_observation_statistics(self) -> None:
        seen, self._seen = self._seen, []
        for name, standardizer in self._policy.inputs.standardizers.items():
            standardizer.observe(np.concatenate([fields[name] for fields in seen]))

    def state_dict(self) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "episodes": self.episodes,
            "recent_returns": list(self.recent_returns),
            "totals": self._totals.tolist(),
            "random": self._random.bit_generator.state,
            "returns": self.returns.state_dict(),
            "envs": self._paused if self._stepper is None else self._stepper.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.env_steps = state["env_steps"]
        self.episodes = state["episodes"]
        self.recent_returns = deque(state["recent_returns"], maxlen=_RECENT_EPISODES)
        self._totals = np.array(state["totals"])
        self._random.bit_generator.state = state["random"]
        self.returns.load_state_dict(state["returns"])
        self._paused = state["envs"]
