"""Chooses the thresholds at which training episodes start, for the CVaR of whole episodes."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.runner import Step
from fox_agent.agent.rollout.serialization import pack, unpack
from fox_agent.agent.spaces.layout import THRESHOLD, Fields, concatenate_fields

_STARTS, _EPISODES = 32, 2_048
_UNIFORM_SHARE = 0.2
_JITTER, _BANDWIDTH = 0.03, 0.015  # of the candidates' range
_PRIOR_EPISODES = 5.0
_NEAR = 2.0  # times the jitter: how far from the best v the trend is fitted
_PRIOR_TREND = 0.5  # the standard deviation of that trend, in CVaR per unit of v


class ThresholdSearch:
    """Estimates the best first threshold v, from the episodes of training.

    The slope of the CVaR in v is `1 - P(total < v) / level`, under the policy for that v. Recent
    episodes measure that probability. The network's own prediction serves as a weak prior, since
    dividing by the level would magnify its errors. That slope is exact only for an optimal policy,
    and a learned one errs more as v asks more of it, so the realised shortfalls add a linear trend.
    """

    def __init__(self, policy: Policy) -> None:
        assert policy.start_threshold is not None
        self._policy, self._table = policy, policy.start_threshold
        self._starts: deque[Fields] = deque(maxlen=_STARTS)
        self._first: NDArray[np.float32] | None = None  # each env's v, or NaN before its first step
        # (episodes, 2): v, and the total less v. All but the first part are new.
        self._outcomes = [np.zeros((0, 2), np.float32)]

    def draw(
        self, count: int, random: np.random.Generator, totals: Sequence[float]
    ) -> NDArray[np.float32]:
        """Return (count, 1) thresholds: most near the best, and some anywhere among the candidates.

        Until there is an estimate, they are drawn from the `totals` of recent episodes.
        """
        if not self._table.is_set:
            return random.choice(totals or [0.0], (count, 1)).astype(np.float32)
        low, high = self._table.candidates[[0, -1]].tolist()
        near = self._policy.first_thresholds(count) + random.normal(
            0, _JITTER * (high - low), (count, 1)
        )
        is_uniform = random.random((count, 1)) < _UNIFORM_SHARE
        return np.where(is_uniform, random.uniform(low, high, (count, 1)), near).astype(np.float32)

    def restart(self) -> None:
        """Note that every env starts a new episode."""
        self._first = None

    def observe(self, step: Step, *, is_own: bool) -> None:
        """`is_own` is False for logged steps, whose outcomes are another policy's."""
        if self._first is None:
            self._first = np.full(len(step.valid), np.nan, np.float32)
        begins = np.flatnonzero(np.isnan(self._first) & step.valid)
        self._first[begins] = step.obs[THRESHOLD][begins, 0]
        for row in begins[-_STARTS:]:
            self._starts.append({name: x[row : row + 1].copy() for name, x in step.obs.items()})
        if step.any_ended:
            ended = step.terminated | step.truncated
            if is_own:
                excess = -step.next_obs[THRESHOLD][ended, 0]
                self._outcomes.append(np.column_stack([self._first[ended], excess]))
            self._first[ended] = np.nan

    @torch.no_grad()
    def estimate(self, group: ProcessGroup) -> None:
        """Set the policy's `start_threshold`. A collective call."""
        policy, new = self._policy, sum(map(len, self._outcomes[1:]))
        self._outcomes = [
            np.concatenate(self._outcomes)[-min(max(new, _EPISODES), 8 * _EPISODES) :]
        ]
        parts = group.gather((list(self._starts), self._outcomes[0]))
        if not (starts := [each for own, _ in parts for each in own][-_STARTS:]):
            return
        fields = policy.on_device(concatenate_fields(starts))
        del fields[THRESHOLD]
        normalised, shortfalls = policy.shortfalls(fields)
        candidates = policy.to_raw(normalised)
        spacing = max((candidates[-1] - candidates[0]) / (len(candidates) - 1), 1e-30)
        predicted = shortfalls.mean(0).cpu().double().numpy() * float(policy.normalizer.scale)
        prior = (-np.gradient(predicted, spacing)).clip(0, 1)

        thresholds, excess = np.concatenate([own for _, own in parts]).astype(np.float64).T
        span, level = spacing * len(candidates), policy.cvar or 1.0
        kernel = np.exp(-(((candidates[:, None] - thresholds) / (_BANDWIDTH * span)) ** 2) / 2)
        counts = kernel.sum(1) + _PRIOR_EPISODES
        chances = (kernel @ (excess < 0) + _PRIOR_EPISODES * prior) / counts
        expected = spacing * (chances / 2 - chances.cumsum())

        offsets, reach = thresholds - self._table.best(level), _NEAR * _JITTER * span
        if (near := np.abs(offsets) < reach).sum() > 1:
            x, center = offsets[near] - offsets[near].mean(), thresholds[near].mean()
            y = (excess.clip(max=0) - np.interp(thresholds, candidates, expected))[near]
            trend = x @ y / (x @ x + y.var() / (_PRIOR_TREND * level) ** 2 + 1e-300)
            expected += trend * (candidates - center).clip(-reach, reach)
        self._table.candidates.copy_(torch.from_numpy(candidates))
        self._table.shortfalls.copy_(torch.from_numpy(expected))

    def state_dict(self) -> dict[str, Any]:
        outcomes = [self._outcomes[0], np.concatenate([self._outcomes[0][:0], *self._outcomes[1:]])]
        return pack({"starts": list(self._starts), "first": self._first, "outcomes": outcomes})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = unpack(state)
        self._starts = deque(state["starts"], maxlen=_STARTS)
        self._first, self._outcomes = state["first"], state["outcomes"]
