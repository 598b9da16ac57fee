"""Monte Carlo returns of the collected trajectories, from which the callbacks first set scales."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.runner import Step
from fox_agent.agent.spaces.layout import Fields, concatenate_fields
from fox_kernels.nn.jit import kernel

_MIN_OCCURRENCES = 3  # a magnitude that has occurred this often is not an outlier
_CLIP_MULTIPLE, _WARN_MULTIPLE = 10.0, 1e4  # multiples of the largest such magnitude

# Columns of a step's (envs, 3 + branches) record. Checkpoints store the records as they are.
# `_BOOTSTRAP` is the value after an episode's end, or NaN where the fallback value applies.
_REWARD, _VALID, _ENDED, _BOOTSTRAP = range(4)


class ReturnTracker:
    """Passes rewards to the policy's normaliser, and sums them into discounted returns.

    A return that is cut short, by truncation or by `flush`, is bootstrapped from the network's
    value. That value is noise until the tracker is `informed`: until it has seen a nonzero reward,
    and either two different rewards or a termination. Until then the fallback is the discounted sum
    of the mean reward up to a termination, and one return of 0 is added, so that the atoms also
    cover an ending that has not been found yet.
    """

    def __init__(self, policy: Policy, gamma: float) -> None:
        self.informed = False
        self.limit = RewardLimit()
        self._first_reward: float | None = None
        self._policy = policy
        self._gamma = gamma
        self._branches = len(policy.sizes)
        self._rows: list[NDArray[np.float64]] = []
        self._pending: list[tuple[NDArray[np.float64], Step]] = []

    def add(self, step: Step) -> None:
        row = np.zeros((len(step.reward), _BOOTSTRAP + self._branches))
        row[:, _REWARD], row[:, _VALID] = step.reward, step.valid
        row[:, _ENDED] = step.terminated | step.truncated
        if step.any_ended and step.truncated.any():
            row[step.truncated, _BOOTSTRAP:] = np.nan
            if self._can_bootstrap():
                self._pending.append((row, step))
        self._rows.append(row)

    def bootstrap_truncations(self) -> None:
        """Compute the values of the truncations since the last call, in one forward pass."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        steps = [step for _, step in pending]
        cut = torch.from_numpy(np.concatenate([step.truncated for step in steps]))
        obs = concatenate_fields([step.next_obs for step in steps])
        values = self._policy.state_values({name: part[cut] for name, part in obs.items()})
        ends = np.cumsum([step.truncated.sum() for step in steps])
        for (row, step), own in zip(pending, np.split(values, ends[:-1]), strict=True):
            row[step.truncated, _BOOTSTRAP:] = own

    def clear(self) -> None:
        """Discard the recorded steps, because the envs restart."""
        self._rows, self._pending = [], []

    def flush(self, obs: Fields) -> Tensor | None:
        """Pass on the recorded rewards, and clear them. Return their returns if there are atoms.

        `obs` is the envs' current observations, from which unfinished episodes are bootstrapped.
        """
        self.bootstrap_truncations()
        last = self._rows[-1]
        running = last[:, _ENDED] == 0
        values = self._policy.state_values(obs)[running] if self._can_bootstrap() else np.nan
        last[running, _BOOTSTRAP:] = values
        rows, self._rows = np.stack(self._rows), []
        valid = rows[..., _VALID] > 0
        rewards = rows[..., _REWARD][valid]
        if not len(rewards):
            return None
        self.limit.observe(rewards)
        bound = self.limit.for_sums(1)
        rows[..., _REWARD] = rows[..., _REWARD].clip(-bound, bound)
        rewards = rows[..., _REWARD][valid]
        terminated = ((rows[..., _ENDED] > 0) & (rows[..., _BOOTSTRAP] == 0))[valid]
        if self._first_reward is None:
            self._first_reward = float(rewards[0])
        varied = terminated.any() or (rewards != self._first_reward).any()
        self.informed = self.informed or bool(varied and rewards.any())
        policy = self._policy
        device = policy.padding.device
        observed = torch.tensor(rewards, dtype=torch.float32, device=device)
        policy.normalizer.observe(observed)
        if policy.support is None:
            return None
        policy.support.observe_rewards(observed)
        denominator = 1 - self._gamma * (1 - terminated.mean())
        fallback = rewards.mean() / denominator if denominator > 0 else 0.0
        bootstrap = np.nan_to_num(rows[..., _BOOTSTRAP:], nan=fallback)
        ended = rows[..., _ENDED] > 0
        returns = discounted_returns(rows[..., _REWARD], ended, bootstrap, self._gamma)[valid]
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

    def _can_bootstrap(self) -> bool:
        return self.informed and self._policy.support is not None


@kernel
def discounted_returns(
    rewards: NDArray[np.float64],
    ended: NDArray[np.bool_],
    bootstrap: NDArray[np.float64],
    gamma: float,
) -> NDArray[np.float64]:
    """Return (steps, envs, branches) returns, from `bootstrap` where `ended` and at the end."""
    returns = np.empty_like(bootstrap)
    steps, envs, branches = bootstrap.shape
    for env in range(envs):
        for branch in range(branches):
            following = bootstrap[steps - 1, env, branch]
            for t in range(steps - 1, -1, -1):
                following = bootstrap[t, env, branch] if ended[t, env] else following
                returns[t, env, branch] = following = rewards[t, env] + gamma * following
    return returns


class RewardLimit:
    """Clips outliers among the rewards that set the scale and the atoms. Replay is not clipped."""

    def __init__(self) -> None:
        self._largest = [0.0] * _MIN_OCCURRENCES  # magnitudes, ascending
        self._warned = False

    def for_sums(self, steps: int) -> float:
        """Return the bound on the magnitude of a sum of `steps` rewards."""
        return min((_CLIP_MULTIPLE + steps - 1) * self._largest[0] or math.inf, 1e35)

    def observe(self, rewards: NDArray[np.float64]) -> None:
        sizes = np.abs(rewards)
        self._largest = np.sort(np.append(sizes, self._largest))[-_MIN_OCCURRENCES:].tolist()
        typical = self._largest[0]
        if not self._warned and sizes.max() > _WARN_MULTIPLE * typical > 0:
            self._warned = True
            warnings.warn(
                f"A reward of {rewards[sizes.argmax()]:g} is an outlier: the others reach about "
                f"{typical:g}. Unless it comes {_MIN_OCCURRENCES} times, it sets neither the scale "
                "nor the atoms' range. Check the env, or the data that it reads.",
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"largest": self._largest, "warned": self._warned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._largest, self._warned = state["largest"], state["warned"]
