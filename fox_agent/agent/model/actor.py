"""Acts greedily through episodes, carrying the state that the policy needs between steps."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fox_agent.agent.model.export import state_size
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.model.values import PerBranch, ReturnDistribution, distribution_at, values_at
from fox_agent.agent.spaces.layout import MEMORY, THRESHOLD, Fields, init_stacks, push_stacks
from fox_agent.errors import InvalidInputError


class Actor:
    """Acts in one env or a batch of them. It takes observations as the env gives them.

    It keeps the last `history` observations, the `memory`, and for `cvar`, the rewards so far.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._layout = policy.layout.unstacked()
        self._fields: Fields = {}

    @property
    def state_size(self) -> int:
        """The width of the state that the exported policy carries for this actor's `memory`."""
        return state_size(self._policy)

    def reset(self, obs: Any, *, action_mask: Any = None) -> Any:
        """Start an episode in every env, and return the first actions."""
        policy = self._policy
        fields, single = self._layout.fields_to_act_on(obs, action_mask)
        remembered = {} if policy.memory is None else {MEMORY: policy.memory.start(fields)}
        if policy.layout.history > 1:
            fields = init_stacks(fields, policy.layout.history)
        fields |= remembered
        if policy.start_threshold is not None:
            fields[THRESHOLD] = policy.first_thresholds(_count(fields))
        return self._act(fields, single)

    def step(
        self,
        obs: Any,
        reward: ArrayLike,
        *,
        action_mask: Any = None,
        episode_start: ArrayLike | None = None,
    ) -> Any:
        """Return the next actions.

        Args:
            obs: The observations that followed the last actions.
            reward: What the last actions earned.
            action_mask: The legal actions, as in the env's `info["action_mask"]`.
            episode_start: Where `obs` begins an episode. The reward is ignored there.
        """
        policy, before = self._policy, self._fields
        if not before:
            raise InvalidInputError("Call actor.reset(obs) before actor.step.")
        fields, single = self._layout.fields_to_act_on(obs, action_mask)
        if (count := _count(fields)) != _count(before):
            raise InvalidInputError(
                f"The actor was reset with {_count(before)} observations, and now has {count}. "
                "Call reset to change the number of envs."
            )
        rewards = _per_env("reward", reward, count)
        is_first = np.zeros(count, np.bool_)
        if episode_start is not None:
            is_first = _per_env("episode_start", episode_start, count) != 0
        if (memory := policy.memory) is not None:
            remembered = memory.after(before[MEMORY], self._choices, rewards, fields)
            fields[MEMORY] = memory.restarted(remembered, fields, is_first)
        if policy.layout.history > 1:
            fields = push_stacks(before, fields, is_first)
        if THRESHOLD in before:
            fields[THRESHOLD] = before[THRESHOLD] - rewards.astype(np.float32)[:, None]
            fields[THRESHOLD][is_first] = policy.first_thresholds(int(is_first.sum()))
        return self._act(fields, single)

    def q_values(self) -> PerBranch:
        """Like the agent's, at the latest observations and all that the actor keeps."""
        return values_at(self._policy, self._latest(), self._single)

    def return_distribution(self) -> ReturnDistribution:
        """Like the agent's, at the latest observations and all that the actor keeps."""
        return distribution_at(self._policy, self._latest(), self._single)

    def _latest(self) -> Fields:
        if not self._fields:
            raise InvalidInputError("Call actor.reset(obs) first.")
        return self._fields

    def _act(self, fields: Fields, single: bool) -> Any:
        policy = self._policy
        choices = policy.greedy(policy.with_tried_mask(fields))
        self._fields, self._choices, self._single = fields, choices, single
        return policy.layout.actions.as_given(choices, single)


def _count(fields: Fields) -> int:
    return len(next(iter(fields.values())))


def _per_env(name: str, given: ArrayLike, count: int) -> np.ndarray:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or array.size != count or not np.isfinite(array).all():
        raise InvalidInputError(
            f"{name} must be one finite number for each of the {count} envs, not {given!r}."
        )
    return array.reshape(count)
