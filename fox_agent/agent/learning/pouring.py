"""Fills replay from logs, and feeds the callbacks as a warm-up would have."""

import dataclasses

import numpy as np

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.learning.learner import Learner
from fox_agent.agent.rollout.collector import Collector
from fox_agent.agent.rollout.logs import CheckedLogs
from fox_agent.agent.settings import C51Settings
from fox_agent.errors import InvalidInputError

_ROWS_AT_ONCE = 4_096
_SPARE = 1.05  # for the ends of the envs' stretches, and for stacks that begin an episode


def with_room_for(logs: CheckedLogs, settings: C51Settings, is_chosen: bool) -> C51Settings:
    """Replay grows to hold the logs, unless the user has chosen its size."""
    if is_chosen and settings.buffer_size < logs.rows_needed:
        raise InvalidInputError(
            f"The logs need a buffer_size of {logs.rows_needed:,}, not {settings.buffer_size:,}. "
            "Raise it, or leave it out."
        )
    size = max(settings.buffer_size, round(_SPARE * logs.rows_needed))
    return settings if is_chosen else dataclasses.replace(settings, buffer_size=size)


def pour(
    logs: CheckedLogs, envs: int, collector: Collector, learner: Learner, group: ProcessGroup
) -> None:
    """Another policy chose these actions, so each counts as exploratory."""
    policy, settings, replay = learner.policy, learner.settings, learner.replay
    assert replay is not None
    exploratory = np.ones(envs, bool) if settings.cut_returns else None
    collector.returns.clear()
    for count, (step, choices) in enumerate(logs.steps(envs, group.rank, group.size), 1):
        collector.store(step, choices, exploratory, replay)
        if count % max(_ROWS_AT_ONCE // envs, 1) == 0:
            policy.inputs.observe(collector.take_seen(), settings, group)
    if seen := collector.take_seen():
        policy.inputs.observe(seen, settings, group)
    returns = collector.returns.feed_rewards(step.next_obs)
    if policy.support is not None and returns is not None:
        policy.support.observe(returns)
