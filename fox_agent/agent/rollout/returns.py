"""Discounted returns along the trajectories collected since the callbacks were last fed."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.runner import Step
from fox_agent.agent.spaces.layout import Fields, joined
from fox_kernels.nn.jit import kernel

_TIMES = 3  # a size that has been reached this often is real
_TRUSTED, _ABSURD = 10.0, 1e4  # multiples of that size


class ReturnLog:
    """Feeds rewards to the policy's normaliser, and sums them into discounted returns.

    A return that is cut short, by a time limit or by the end of the log, is completed with the
    network's value. That value is noise until the log is `informed`: until it has held a reward
    other than 0, and either two different rewards or a termination. Meanwhile the value of the
    mean reward, paid until an episode terminates, stands in for it, and a return of 0 is added,
    which keeps the atoms open for an end that has not been found yet.
    """

    def __init__(self, policy: Policy, gamma: float) -> None:
        self.informed = False
        self.limit = RewardLimit()
        self._first_reward: float | None = None
        self._policy = policy
        self._gamma = gamma
        self._branches = len(policy.layout.actions.sizes)
        # A row for each step, (envs, 3 + branches): reward, valid, ended, then the value that
        # follows an end, which is NaN where the stand-in applies.
        self._rows: list[NDArray[np.float64]] = []
        self._unvalued: list[tuple[NDArray[np.float64], Step]] = []

    def add(self, step: Step) -> None:
        row = np.zeros((len(step.reward), 3 + self._branches))
        row[:, 0], row[:, 1], row[:, 2] = step.reward, step.valid, step.terminated | step.truncated
        if step.any_ended and step.truncated.any():
            row[step.truncated, 3:] = np.nan
            if self._trusts_values():
                self._unvalued.append((row, step))
        self._rows.append(row)

    def settle(self) -> None:
        """Value the episodes that were truncated since the last call, all in one pass."""
        unvalued, self._unvalued = self._unvalued, []
        if not unvalued:
            return
        steps = [step for _, step in unvalued]
        cut = torch.from_numpy(np.concatenate([step.truncated for step in steps]))
        obs = joined([step.next_obs for step in steps])
        values = self._policy.state_values({name: part[cut] for name, part in obs.items()})
        ends = np.cumsum([step.truncated.sum() for step in steps])
        for (row, step), own in zip(unvalued, np.split(values, ends[:-1]), strict=True):
            row[step.truncated, 3:] = own

    def clear(self) -> None:
        """Forget the log, because the envs restart and its trajectories will not go on."""
        self._rows, self._unvalued = [], []

    def feed_rewards(self, obs: Fields) -> Tensor | None:
        """Empty the log, and give its returns if there are atoms to place from them.

        `obs` is where the running trajectories have got to.
        """
        self.settle()
        last = self._rows[-1]
        running = last[:, 2] == 0
        values = self._policy.state_values(obs)[running] if self._trusts_values() else np.nan
        last[running, 3:] = values
        rows, self._rows = np.stack(self._rows), []
        valid = rows[..., 1] > 0
        rewards = rows[..., 0][valid]
        if not len(rewards):
            return None
        self.limit.observe(rewards)
        rows[..., 0] = rows[..., 0].clip(-self.limit.for_sums(1), self.limit.for_sums(1))
        rewards = rows[..., 0][valid]
        terminated = ((rows[..., 2] > 0) & (rows[..., 3] == 0))[valid]
        if self._first_reward is None:
            self._first_reward = float(rewards[0])
        varied = terminated.any() or (rewards != self._first_reward).any()
        self.informed = self.informed or bool(varied and rewards.any())
        policy = self._policy
        device = policy.padding.device
        fed = torch.tensor(rewards, dtype=torch.float32, device=device)
        policy.normalizer.observe(fed)
        if policy.support is None:
            return None
        policy.support.observe_rewards(fed)
        fading = 1 - self._gamma * (1 - terminated.mean())
        stand_in = rewards.mean() / fading if fading > 0 else 0.0
        after = np.nan_to_num(rows[..., 3:], nan=stand_in)
        returns = discounted_returns(rows[..., 0], rows[..., 2] > 0, after, self._gamma)[valid]
        if not self.informed and rewards.any():
            returns = np.concatenate([returns, np.zeros_like(returns[:1])])
        return torch.tensor(returns, dtype=torch.float32, device=device)

    def state_dict(self) -> dict[str, Any]:
        rows = torch.tensor(np.array(self._rows))
        return {
            "informed": self.informed,
            "first_reward": self._first_reward,
            "rows": rows,
            "limit": self.limit.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.informed = state["informed"]
        self._first_reward = state.get("first_reward")
        if "limit" in state:
            self.limit.load_state_dict(state["limit"])
        self._rows = list(state["rows"].cpu().numpy().copy())

    def _trusts_values(self) -> bool:
        return self.informed and self._policy.support is not None


@kernel
def discounted_returns(
    rewards: NDArray[np.float64], ended: NDArray[np.bool_], after: NDArray[np.float64], gamma: float
) -> NDArray[np.float64]:
    """(steps, envs, branches) returns. A trajectory is worth `after` once it has `ended`."""
    returns = np.empty_like(after)
    steps, envs, branches = after.shape
    for env in range(envs):
        for branch in range(branches):
            following = after[steps - 1, env, branch]
            for t in range(steps - 1, -1, -1):
                following = after[t, env, branch] if ended[t, env] else following
                returns[t, env, branch] = following = rewards[t, env] + gamma * following
    return returns


class RewardLimit:
    """The largest reward that may set a scale or an end of the atoms. Replay keeps the real one."""

    def __init__(self) -> None:
        self._largest = [0.0] * _TIMES  # sizes, rising
        self._warned = False

    def for_sums(self, steps: int) -> float:
        """The limit on a sum of that many rewards."""
        return min((_TRUSTED + steps - 1) * self._largest[0] or math.inf, 1e35)

    def observe(self, rewards: NDArray[np.float64]) -> None:
        sizes = np.abs(rewards)
        self._largest = np.sort(np.append(sizes, self._largest))[-_TIMES:].tolist()
        usual = self._largest[0]
        if not self._warned and sizes.max() > _ABSURD * usual > 0:
            self._warned = True
            warnings.warn(
                f"A reward of {rewards[sizes.argmax()]:g} is an outlier: the others reach about "
                f"{usual:g}. Unless it comes {_TIMES} times, it sets neither the scale nor the "
                "atoms' range. Check the env, or the data that it reads.",
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"largest": self._largest, "warned": self._warned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._largest, self._warned = state["largest"], state["warned"]
