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
from fox_agent.agent.settings import (
    MOST_TABLE_ACTIONS,
    MOST_TABLE_ENTRIES,
    C51Settings,
    idle_with_counterfactuals,
)
from fox_agent.agent.spaces.counterfactuals import Counterfactuals
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import InvalidInputError

_FEWEST_ROWS_EACH = 3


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
    if 0 < entries <= MOST_TABLE_ENTRIES and actions <= MOST_TABLE_ACTIONS and rows >= fewest:
        if idle := idle_with_counterfactuals(settings):
            warnings.warn(
                f"Learning from counterfactuals has no use for {', '.join(idle)}. Pass "
                "counterfactual=False for an agent that explores.",
                stacklevel=3,
            )
        return table.levels.shape[1]
    problem = (
        f"Learning from counterfactuals takes 1 to {MOST_TABLE_ENTRIES} entries, at most "
        f"{MOST_TABLE_ACTIONS} actions and at least {fewest} steps. The env has {entries}, "
        f"{actions} and {rows:,}."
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
