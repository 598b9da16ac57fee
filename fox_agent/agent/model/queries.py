"""The public inference methods: actions, Q-values and distributions, as NumPy arrays."""

from collections.abc import Sequence
from typing import Any

from fox_agent.agent.model.actor import Actor
from fox_agent.agent.model.policy import Policy, check_finite
from fox_agent.agent.model.values import (
    PerBranch,
    ReturnDistribution,
    distribution_at,
    renormalised,
    values_at,
)
from fox_agent.ranges import Range

_CVAR_LEVELS = Range(above=0, at_most=1)


class QueryMixin:
    """Inference methods, shared by `C51` and `StoredAgent`.

    Each takes one observation or a batch. For MultiDiscrete actions, values come as a list with an
    array for each branch.
    """

    @property
    def _policy(self) -> Policy:
        raise NotImplementedError

    def predict(self, obs: Any, cvar: float | None = None, action_mask: Any = None) -> Any:
        """Return the greedy action among those tried in training, ready for `env.step`.

        With `cvar`, it acts as if the episode began here. `actor` also counts the rewards so far.

        Args:
            obs: One observation or a batch.
            cvar: Choose by the CVaR at this level, where 1 is the mean. None uses the agent's
                `cvar` setting.
            action_mask: The legal actions, as in the env's `info["action_mask"]`.
        """
        policy = self._policy
        if cvar is not None:
            cvar = _CVAR_LEVELS.checked("The CVaR level", float, float(cvar))
        fields, single = policy.layout.fields_to_act_on(obs, action_mask)
        choices = policy.greedy(policy.with_tried_mask(fields), cvar)
        return policy.layout.actions.as_given(choices, single)

    def actor(self) -> Actor:
        """Return an object that acts through episodes, and keeps what the agent needs of them."""
        return Actor(self._policy)

    def q_values(self, obs: Any) -> PerBranch:
        """Return each action's expected discounted return, in the env's reward units."""
        return values_at(self._policy, *self._policy.layout.fields(obs))

    def cvar(self, obs: Any, level: float) -> PerBranch:
        """Return each action's CVaR: the mean of the worst `level` fraction of its returns."""
        level = _CVAR_LEVELS.checked("The CVaR level", float, float(level))
        return values_at(self._policy, *self._policy.layout.fields(obs), level)

    def return_distribution(self, obs: Any) -> ReturnDistribution:
        """Return the atoms, in the env's reward units, and each action's probabilities on them."""
        return distribution_at(self._policy, *self._policy.layout.fields(obs))

    def forecast(self, obs: Any, actions: Sequence[int] | None = None) -> ReturnDistribution:
        """Return the distribution of each action's one-step reward, before its cost.

        Each action has its own atoms. Only an agent that learned from counterfactuals has this. If
        its actions can exit, the rows are the holdings, such as the positions in rising order.
        `actions` selects some of the rows, which saves time if there are many.
        """
        policy = self._policy
        fields, single = policy.layout.fields(obs)
        outputs = policy.forecast(fields, slice(None) if actions is None else list(actions))
        points, probs = policy.head.distribution(outputs)
        rows = 0 if single else slice(None)
        atoms = check_finite(policy.to_raw(points)[rows, 0])
        return ReturnDistribution(atoms, renormalised(probs)[rows, 0])
