"""The table in which an env reports every action's reward at every step."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.counterfactual.growth import MAX_KNOTS, choose_knots
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.spaces.layout import Layout
from fox_agent.agent.variant import Variant
from fox_agent.errors import InvalidInputError

_KEYS = ("observations", "rewards", "levels", "costs", "ends", "times")
_PATH_KEYS = ("states", "holds", "exits")
_ALL_KEYS = (*_KEYS, "returns", *_PATH_KEYS)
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

    An observation is a row of `observations`, followed by the levels that the last action set, and
    then any path entries.

    Attributes:
        observations: (steps, entries).
        rewards: (steps, actions), before the cost of changing the levels.
        levels: (actions, levels) that each action sets, such as a position.
        costs: (levels,) the cost of changing each level by 1.
        ends: (steps,) true at the last row of each series.
        times: (steps,) numbers that increase with time. Rows of one time are held out together.
        states: (any, levels + path entries) a sample of the ends of observations.
        holds: (actions,) the column of `rewards` and row of `levels` that each action holds.
        exits: See `run_exits`. None if every action holds its levels through the step.
        returns: (steps,) if the one level is a position in an asset, that asset's simple return.
            A reward is then `log(1 + position * return + interest)`.
        positions: (actions,) the whole list, if `rewards` and `levels` are only those of its knots.
    """

    observations: NDArray[np.float32]
    rewards: NDArray[np.float64]
    levels: NDArray[np.float32]
    costs: NDArray[np.float64]
    ends: NDArray[np.bool_]
    times: NDArray[Any]
    states: NDArray[np.float32]
    holds: NDArray[np.int64]
    exits: Callable[..., Any] | None
    returns: NDArray[np.float64] | None = None
    positions: NDArray[np.float32] | None = None

    @classmethod
    def read(cls, given: Any, layout: Layout) -> "CounterfactualTable":
        """Validate what an env's `counterfactuals()` returned against its spaces."""
        if not isinstance(given, Mapping) or not {*_KEYS[:2]} <= given.keys() <= {*_ALL_KEYS}:
            found = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise InvalidInputError(
                "counterfactuals() must return None, or a dict with observations and rewards, and "
                f"perhaps {', '.join(_ALL_KEYS[2:])}. It gave {found}."
            )
        leaves = list(layout.observations.leaves.values())
        exits = given.get("exits")
        if (exits is None) != ("holds" not in given) or not (
            exits is None or (callable(exits) and "states" in given)
        ):
            raise InvalidInputError(
                "counterfactuals() must give exits as a function, together with holds and states."
            )
        if (
            (layout.actions.shape and exits is None)
            or len(leaves) > 1
            or len(leaves[0].shape) != 1
            or leaves[0].sizes
        ):
            raise InvalidInputError(
                "An env with counterfactuals() needs observations in a flat Box, and without "
                "exits, Discrete actions. Or pass counterfactual=False."
            )
        steps, actions = len(given["rewards"]), math.prod(layout.actions.sizes)
        columns = actions if exits is None else np.shape(given["rewards"])[-1]
        levels = np.shape(given.get("costs", ()))[:1] or (0,)
        sampled, width = (*np.shape(given.get("states", [np.zeros(levels)])), 0, 0)[:2]
        width = max(width, levels[0])
        expected = {
            "observations": ((steps, leaves[0].shape[0] - width), np.float32, None),
            "rewards": ((steps, columns), np.float64, None),
            "levels": ((columns, *levels), np.float32, np.zeros((columns, 0))),
            "states": ((max(sampled, 1), width), np.float32, np.zeros((1, width))),
            "holds": ((actions,), np.int64, np.arange(actions)),
            "costs": (levels, np.float64, np.zeros(0)),
            "ends": ((steps,), np.bool_, np.zeros(steps)),
            "times": ((steps,), np.float64, np.arange(steps)),
        }
        if "returns" in given:
            if levels != (1,):
                raise InvalidInputError(
                    "counterfactuals() must give returns together with one level, the position."
                )
            expected["returns"] = ((steps,), np.float64, None)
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
        if not np.isin(arrays["holds"], np.arange(columns)).all():
            raise InvalidInputError(f"counterfactuals() must give holds from 0 to {columns - 1}.")
        arrays["ends"][-1:] = True
        return cls(**arrays, exits=exits)

    def variant(self, risk_aversion: float | None) -> Variant:
        """Return the model that learns from this table. With None, it ignores `returns`."""
        holdings, levels = self.levels.shape
        plain = Variant(levels, self.states.shape[1] - levels, holdings * (self.exits is not None))
        if self.returns is None or risk_aversion is None:
            return plain
        is_long = self.exits is None and len(np.unique(self.levels)) > MAX_KNOTS
        return plain._replace(risk_aversion=risk_aversion, knots=MAX_KNOTS * is_long)

    def for_variant(self, variant: Variant) -> "CounterfactualTable":
        """Return the part of this table that the model learns from, or raise if it cannot."""
        if (offered := self.variant(variant.risk_aversion)) != variant:
            raise InvalidInputError(
                f"The env's counterfactuals do not fit the agent: they are for {offered}, and it "
                f"is {variant}."
            )
        if not variant.knots:
            return (
                dataclasses.replace(self, returns=None) if offered.risk_aversion is None else self
            )
        knots = choose_knots(positions := self.levels[:, 0])
        return dataclasses.replace(
            self, rewards=self.rewards[:, knots], levels=self.levels[knots], positions=positions
        )

    @property
    def outcomes(self) -> NDArray[np.float64]:
        """(steps, outcomes) what is forecast: the asset's return, or else the rewards."""
        return self.rewards if self.returns is None else self.returns[:, None]

    def run_exits(
        self, rows: NDArray[np.int64], states: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], ...]:
        """Return what each action does from the given states at the given rows.

        That is (rows, actions) its reward less its holding's, (rows, actions) the share of the step
        that it misses, which is above 0 if it exits to levels of 0, and (rows, holdings, state
        entries) the next states without an exit.
        """
        assert self.exits is not None
        found = tuple(np.array(each, np.float32) for each in self.exits(rows, states))
        shapes = [(len(rows), len(self.holds))] * 2 + [
            (len(rows), len(self.levels), states.shape[1])
        ]
        if [each.shape for each in found] != shapes or not all(np.isfinite(x).all() for x in found):
            raise InvalidInputError(
                f"The env's exits must return three finite arrays shaped {shapes}. They were "
                f"shaped {[each.shape for each in found]}."
            )
        return found

    def __len__(self) -> int:
        return len(self.rewards)

    def fingerprint(self) -> int:
        total = 0
        for name in _KEYS + _PATH_KEYS[:2] * (self.exits is not None):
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
            "This agent learns from counterfactuals, and its env offers none. Custom rewards "
            "and most wrappers rule them out. For such an env, make a new "
            "agent without counterfactual=True."
        )
    return envs.table
