"""The steps in one of SB3's own buffers, as they were added."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from fox_agent.errors import InvalidTypeError

_STOCK = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def arguments_of(buffer: ReplayBuffer) -> dict[str, Any]:
    """What makes a `PrioritizedReplayBuffer` like it."""
    if type(buffer) not in _STOCK:  # a subclass, such as HER's, may mean something else by its rows
        raise InvalidTypeError(
            f"Only SB3's {', '.join(kind.__name__ for kind in _STOCK)} can be converted, not a "
            f"{type(buffer).__name__}. Read a saved one with the model's load_replay_buffer first."
        )
    names = ["observation_space", "action_space", "device", "n_envs", "optimize_memory_usage"]
    names += ["handle_timeout_termination", *["n_steps", "gamma"] * hasattr(buffer, "n_steps")]
    size = buffer.buffer_size * buffer.n_envs
    return {"buffer_size": size} | {name: getattr(buffer, name) for name in names}


def positions(buffer: ReplayBuffer) -> list[int]:
    """Oldest first. With optimized memory, the row at `pos` has lost its observation."""
    older = range(buffer.pos + buffer.optimize_memory_usage, buffer.buffer_size * buffer.full)
    return [*older, *range(buffer.pos)]


def steps(buffer: ReplayBuffer, rows: list[int]) -> Iterator[tuple[Any, ...]]:
    """The arguments of `add` for each of those positions."""
    for row in rows:
        if buffer.optimize_memory_usage:
            after = _row(buffer.observations, (row + 1) % buffer.buffer_size)
        else:
            after = _row(buffer.next_observations, row)
        infos = [{"TimeLimit.truncated": bool(flag)} for flag in buffer.timeouts[row]]
        outcome = buffer.actions[row], buffer.rewards[row], buffer.dones[row] > 0
        yield _row(buffer.observations, row), after, *outcome, infos


def _row(values: Any, row: int) -> Any:
    if isinstance(values, dict):
        return {key: part[row] for key, part in values.items()}
    return values[row]
