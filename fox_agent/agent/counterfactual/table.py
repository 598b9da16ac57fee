"""The table in which an env reports every action's reward at every step."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import InvalidInputError

_KEYS = ("observations", "rewards", "levels", "costs", "ends", "times")
# Wrappers that change neither observations nor rewards.
_PASSIVE_WRAPPERS = (
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.TimeLimit,
    gym.wrappers.vector.RecordEpisodeStatistics,
)


@dataclass(frozen=True)
class CounterfactualTable:
    """An exogenous process, and every action's reward at each of its steps.

    An observation is a row of `observations`, followed by the levels that the last action set.

    Attributes:
        observations: (steps, entries).
        rewards: (steps, actions), before the cost of changing the levels.
        levels: (actions, levels) that each action sets, such as a position.
        costs: (levels,) the cost of changing each level by 1.
        ends: (steps,) true at the last row of each series.
        times: (steps,) numbers that increase with time. Rows of one time are held out together.
    """

    observations: NDArray[np.float32]
    rewards: NDArray[np.float64]
    levels: NDArray[np.float32]
    costs: NDArray[np.float64]
    ends: NDArray[np.bool_]
    times: NDArray[Any]

    @classmethod
    def read(cls, given: Any, layout: Layout) -> "CounterfactualTable":
        """Validate what an env's `counterfactuals()` returned against its spaces."""
        if not isinstance(given, Mapping) or not {*_KEYS[:2]} <= given.keys() <= {*_KEYS}:
            found = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise InvalidInputError(
                "counterfactuals() must return None, or a dict with observations and rewards, and "
                f"perhaps {', '.join(_KEYS[2:])}. It gave {found}."
            )
        leaves = list(layout.observations.leaves.values())
        if layout.actions.shape or len(leaves) > 1 or len(leaves[0].shape) != 1 or leaves[0].sizes:
            raise InvalidInputError(
                "An env with counterfactuals() needs Discrete actions and observations in a flat "
                "Box. Or pass counterfactual=False."
            )
        steps, (actions,) = len(given["rewards"]), layout.actions.sizes
        levels = np.shape(given.get("costs", ()))[:1] or (0,)
        expected = {
            "observations": ((steps, leaves[0].shape[0] - levels[0]), np.float32, None),
            "rewards": ((steps, actions), np.float64, None),
            "levels": ((actions, *levels), np.float32, np.zeros((actions, 0))),
            "costs": (levels, np.float64, np.zeros(0)),
            "ends": ((steps,), np.bool_, np.zeros(steps)),
            "times": ((steps,), np.float64, np.arange(steps)),
        }
        arrays: dict[str, Any] = {}
        for name, (shape, dtype, default) in expected.items():
            array: NDArray[Any] = np.array(given.get(name, default), dtype)
            arrays[name] = array
            if array.shape != shape or not np.isfinite(array).all():
                raise InvalidInputError(
                    f"counterfactuals() must give {name} as finite numbers shaped {shape}, to fit "
                    f"the env's spaces and one cost for each level. It gave the shape {array.shape}"
                    + (", with NaN or infinity." if array.shape == shape else ".")
                )
        if (arrays["costs"] < 0).any():
            raise InvalidInputError("counterfactuals() must give costs of at least 0.")
        arrays["ends"][-1:] = True
        return cls(**arrays)

    def __len__(self) -> int:
        return len(self.rewards)

    def fingerprint(self) -> int:
        total = 0
        for name in _KEYS:
            total = zlib.crc32(getattr(self, name).tobytes(), total)
        return total


def read_table(env: Any, layout: Layout) -> CounterfactualTable | None:
    """Return the env's validated table, or None if it has none or a wrapper may invalidate it."""
    while type(env) in _PASSIVE_WRAPPERS:
        env = env.env
    given = env.counterfactuals() if hasattr(type(env), "counterfactuals") else None
    return None if given is None else CounterfactualTable.read(given, layout)


def require_table(envs: AgentEnvs) -> CounterfactualTable:
    """Return the training env's table, and raise if it has none."""
    if envs.table is None:
        raise InvalidInputError(
            "This agent learns from counterfactuals, and its env offers none. Brackets, shaped "
            "or custom rewards and most wrappers rule them out. For such an env, make a new "
            "agent without counterfactual=True."
        )
    return envs.table
