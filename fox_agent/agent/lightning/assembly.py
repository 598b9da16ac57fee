"""Chooses how an agent learns, and puts its parts together."""

import warnings
from collections.abc import Mapping

from torch import nn

from fox_agent.agent.learning.base import Loop
from fox_agent.agent.learning.counterfactual.learner import CounterfactualLearner
from fox_agent.agent.learning.counterfactual.loop import CounterfactualLoop
from fox_agent.agent.learning.learner import Learner
from fox_agent.agent.learning.loop import TrainingLoop
from fox_agent.agent.model.draws import OwnDraws
from fox_agent.agent.model.forecast_policy import ForecastPolicy
from fox_agent.agent.model.heads import Head
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.exploration import Exploration
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.counterfactuals import Counterfactuals
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import InvalidInputError

# The search for terms grows with the square of the entries.
_MOST_ENTRIES, _MOST_ACTIONS, _FEWEST_ROWS_EACH = 512, 256, 3
_FOR_STEPPING = (
    *("dueling", "n_steps", "double_q", "target_update_rate", "epsilon_start", "epsilon_end"),
    *("exploration_fraction", "exploration_repeat", "cut_returns", "adaptive_repeat"),
    *("layer_norm", "normalize_observations", "robust_observations", "atom_source", "per_signal"),
)


def may_be_counterfactual(settings: C51Settings, own_parts: Mapping[str, bool]) -> bool:
    """`own_parts` tells which parts of the ordinary agent the user has replaced."""
    replaced = [name for name, is_own in own_parts.items() if is_own]
    if settings.counterfactual and replaced:
        raise InvalidInputError(
            f"counterfactual=True has no place for {replaced[0]}. Leave one of them out."
        )
    return settings.counterfactual is not False and not replaced


def levels_of(table: Counterfactuals | None, settings: C51Settings) -> int | None:
    """How many entries of an observation the actions set. None to learn from steps."""
    if table is None:
        return None
    (rows, entries), actions = table.observations.shape, table.rewards.shape[1]
    fewest = _FEWEST_ROWS_EACH * settings.members
    if 0 < entries <= _MOST_ENTRIES and actions <= _MOST_ACTIONS and rows >= fewest:
        if idle := [n for n in _FOR_STEPPING if getattr(settings, n) != getattr(C51Settings, n)]:
            warnings.warn(
                f"Learning from counterfactuals has no use for {', '.join(idle)}. Pass "
                "counterfactual=False for an agent that explores.",
                stacklevel=3,
            )
        return table.levels.shape[1]
    problem = (
        f"Learning from counterfactuals takes 1 to {_MOST_ENTRIES} entries, at most "
        f"{_MOST_ACTIONS} actions and at least {fewest} steps. The env has {entries}, {actions} "
        f"and {rows:,}."
    )
    if settings.counterfactual:
        raise InvalidInputError(problem)
    warnings.warn(f"{problem} The agent will learn from its own steps.", stacklevel=3)
    return None


def assemble(
    layout: Layout,
    settings: C51Settings,
    levels: int | None,
    encoder: nn.Module | None = None,
    head: Head | None = None,
    exploration: Exploration | None = None,
) -> Loop:
    with OwnDraws(derived_seed(settings.seed, "network")):
        if levels is not None:
            forecasting = ForecastPolicy(layout, settings, levels)
            return CounterfactualLoop(CounterfactualLearner(forecasting, settings))
        policy = Policy(layout, settings, encoder, head)
    return TrainingLoop(Learner(policy, settings), exploration)
