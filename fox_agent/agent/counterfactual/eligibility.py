"""Decides whether the counterfactual algorithm applies. Imports no torch.

`applies` answers from the settings and sizes alone. `is_wanted` and `accepts_table` are its two
halves, for an agent that is being built: they also warn, or raise under `counterfactual=True`.
"""

import warnings
from collections.abc import Sequence

from fox_agent.agent.settings import (
    MAX_TABLE_ACTIONS,
    MAX_TABLE_FEATURES,
    C51Settings,
    changed_dqn_only_settings,
)
from fox_agent.errors import InvalidInputError

_MIN_ROWS_PER_MEMBER = 3
_MAX_ACTIONS_WITH_EXITS = 2_048
NEEDS_RETURN_FORECAST = (
    "risk_aversion is for the agent that forecasts an asset's return, as the default one on prices "
    "does, and this agent does not. Leave it out: cvar makes any categorical agent averse to risk."
)


def applies(settings: C51Settings, features: int, holdings: int, actions: int) -> bool:
    """Return whether an agent would learn from a long enough table of this width."""
    return (
        settings.counterfactual is not False
        and not _conflicts(settings)
        and _is_within_limits(features, holdings, actions)
    )


def is_wanted(settings: C51Settings, custom_parts: Sequence[str]) -> bool:
    """Return whether to ask the env for a table. `custom_parts` names what the user replaced."""
    conflicts = [*custom_parts, *_conflicts(settings)]
    if settings.counterfactual and conflicts:
        raise InvalidInputError(
            f"counterfactual=True does not support {conflicts[0]}. Leave one of them out."
        )
    return settings.counterfactual is not False and not conflicts


def accepts_table(
    settings: C51Settings, rows: int, features: int, holdings: int, actions: int
) -> bool:
    """Return whether to learn from a table of this size, and warn of ignored settings if so."""
    min_rows = _MIN_ROWS_PER_MEMBER * settings.members
    if _is_within_limits(features, holdings, actions) and rows >= min_rows:
        if unused := changed_dqn_only_settings(settings):
            warnings.warn(
                f"Learning from counterfactuals has no use for {', '.join(unused)}. Pass "
                "counterfactual=False for an agent that explores.",
                stacklevel=3,
            )
        return True
    problem = (
        f"Learning from counterfactuals takes 1 to {MAX_TABLE_FEATURES} features, at most "
        f"{MAX_TABLE_ACTIONS} actions ({_MAX_ACTIONS_WITH_EXITS:,} with exits) and at least "
        f"{min_rows} steps. The env has {features}, {actions} and {rows:,}."
    )
    if settings.counterfactual:
        raise InvalidInputError(problem)
    warnings.warn(f"{problem} The agent will learn from its own steps.", stacklevel=3)
    return False


def _conflicts(settings: C51Settings) -> list[str]:
    in_use = {
        "another head": settings.head != "categorical",
        "action_mask": settings.action_mask,
        "history": settings.history > 1,
        "memory": settings.memory,
        "deep exploration": settings.exploration == "deep",
    }
    return [name for name, is_used in in_use.items() if is_used]


def _is_within_limits(features: int, holdings: int, actions: int) -> bool:
    return (
        0 < features <= MAX_TABLE_FEATURES
        and holdings <= MAX_TABLE_ACTIONS
        and actions <= _MAX_ACTIONS_WITH_EXITS
    )
