"""What the greedy policy would have earned over a table."""

import numpy as np
import torch

from fox_agent.agent.learning.counterfactual.learner import CounterfactualLearner
from fox_agent.agent.spaces.counterfactuals import Counterfactuals

_ROWS = 16_384


@torch.no_grad()
def replayed_return(
    learner: CounterfactualLearner, table: Counterfactuals, *, held_out: bool
) -> float:
    """Its total reward after costs over the table's last rows, starting from levels of 0.

    With `held_out`, each row's rewards are forecast by the one member that did not learn from it.
    """
    first = max(len(table) - _ROWS, 0)
    rows = torch.arange(first, len(table), device=learner.device)
    choices = learner.worth(rows, held_out=held_out).argmax(-1).tolist()
    state, actions, before = -1, [], []
    for chosen, end in zip(choices, table.ends[first:].tolist(), strict=True):
        before.append(state)
        actions.append(chosen[state])
        state = -1 if end else actions[-1]
    levels = np.vstack([table.levels, np.zeros_like(table.levels[:1])])
    costs = np.abs(levels[actions] - levels[before]) @ table.costs
    return float((table.rewards[np.arange(first, len(table)), actions] - costs).sum())
