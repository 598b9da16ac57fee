"""Chooses a new agent's model and defaults, from its env, its settings and its custom parts."""

import math
from collections.abc import Sequence

import numpy as np

from fox_agent.agent.counterfactual import eligibility
from fox_agent.agent.counterfactual.table import require_table
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces import memory
from fox_agent.agent.spaces.layout import Layout
from fox_agent.agent.spaces.stages import stage_spans
from fox_agent.agent.variant import Variant
from fox_agent.errors import InvalidInputError

# Limits of the default. Each stage takes a forward pass, and holds the observation in replay again.
_MAX_STAGES, _MAX_STEP_BYTES = 16, 10_000


def choose_variant(settings: C51Settings, envs: AgentEnvs, custom_parts: Sequence[str]) -> Variant:
    """`custom_parts` names what the user replaced or added."""
    table = require_table(envs) if settings.counterfactual else envs.table
    variant = Variant()
    if table is not None:
        offered = table.variant(settings.risk_aversion)
        sizes = table.observations.shape[1], offered.knots or len(table.levels), len(table.holds)
        variant = offered if eligibility.accepts_table(settings, len(table), *sizes) else variant
    if settings.risk_aversion != 1 and variant.risk_aversion is None:
        raise InvalidInputError(eligibility.NEEDS_RETURN_FORECAST)
    if variant.levels is not None:
        return variant
    # The user's code is written for the env's own observations and branches.
    custom_code = [name for name in custom_parts if name not in ("an exploration", "logs")]
    conflicts = [*custom_code, *["logs"] * (envs.logs is not None)]
    staged = _is_staged(
        settings, envs, conflicts if settings.joint_actions else [*conflicts, *custom_parts]
    )
    variant = Variant(staged=staged, memory=memory.VERSION * settings.memory)
    if settings.cvar in (None, 1):
        return variant
    return variant._replace(threshold="ranking" if custom_code else "input")


def with_scaled_defaults(settings: C51Settings, envs: AgentEnvs, variant: Variant) -> C51Settings:
    """Fill in the defaults that follow the number of envs, if the agent steps any."""
    if variant.levels is not None or envs.is_offline:
        return settings
    size = _observation_bytes(envs.layout)
    size += 4 * memory.Memory(envs.layout).width if variant.memory else 0
    return settings.for_envs(envs.num_envs, size * _rows(envs.layout, variant.staged))


def _observation_bytes(layout: Layout) -> int:
    leaves = layout.observations.leaves.values()
    return max(sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in leaves), 1)


def _rows(layout: Layout, staged: bool) -> int:
    """Return the rows that an env step adds to replay."""
    return len(stage_spans(layout.actions.sizes)) if staged else 1


def _is_staged(settings: C51Settings, envs: AgentEnvs, conflicts: Sequence[str]) -> bool:
    layout = envs.layout
    if len(layout.actions.sizes) == 1 or settings.joint_actions is False:
        return False
    if settings.joint_actions:
        if conflicts:
            raise InvalidInputError(
                f"joint_actions=True does not support {conflicts[0]}. Leave one of them out."
            )
        return True
    stages = _rows(layout, True)
    is_cheap = stages <= _MAX_STAGES and stages * _observation_bytes(layout) <= _MAX_STEP_BYTES
    return not conflicts and (stages == 1 or is_cheap)
