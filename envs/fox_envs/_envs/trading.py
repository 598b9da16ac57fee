"""FoxTrading-v0 and FoxBracketTrading-v0: two action spaces over the single-asset ledger."""

import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from fox_envs._arguments import (
    MAX_ENVS,
    MAX_ORDERS,
    OBSERVATION_LIMIT,
    check_names,
    choices,
    integer,
    number,
)
from fox_envs._envs.base import BatchedEnv, Shapeable, SingleEnv
from fox_envs._envs.counterfactuals import counterfactuals_of
from fox_envs._envs.trading_simulation import TradingSimulation
from fox_envs._errors import BarsError, BarsWarning, EnvValueError
from fox_envs._features import Features
from fox_envs._prices.load import as_bars

_METADATA = {"render_modes": ["rgb_array"], "render_fps": 20}


def _position_simulation(
    rows: int, bars: Any, *, positions: Sequence[float] = (-1, 0, 1), **settings: Any
) -> TradingSimulation:
    orders = [(number("positions", each), 0, 0) for each in choices("positions", positions)]
    return TradingSimulation(
        rows, np.array(orders), spaces.Discrete(len(orders)), False, bars, **settings
    )


def _bracket_simulation(
    rows: int,
    bars: Any,
    *,
    directions: Sequence[int] = (-1, 0, 1),
    sizes: Sequence[float] = (0.25, 0.5, 1.0),
    stop_losses: Sequence[float | None] = (0.01, 0.02, 0.05),
    take_profits: Sequence[float | None] = (0.02, 0.05, 0.1),
    flat_actions: bool = False,
    **settings: Any,
) -> TradingSimulation:
    directions = choices("directions", directions)
    if not set(directions) <= {-1, 0, 1}:
        raise EnvValueError(f"directions can be -1, 0 and 1, got {directions!r}")
    branches = (
        directions,
        [_positive("sizes", each) for each in choices("sizes", sizes)],
        _distances("stop_losses", stop_losses),
        _distances("take_profits", take_profits),
    )
    counts = [len(branch) for branch in branches]
    if math.prod(counts) > MAX_ORDERS:
        raise EnvValueError(
            f"directions, sizes, stop_losses and take_profits must make at most {MAX_ORDERS:,} "
            f"combinations, got {math.prod(counts):,}"
        )
    orders = np.array(
        [(side * size, stop, take) for side, size, stop, take in itertools.product(*branches)]
    )
    space = spaces.Discrete(len(orders)) if flat_actions else spaces.MultiDiscrete(counts)
    return TradingSimulation(rows, orders, space, True, bars, **settings)


def _positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise EnvValueError(f"{name} must be above 0, got {value!r}")
    return float(value)


def _distances(name: str, values: Any) -> list[float]:
    """Exit levels as fractions of the entry price. The ledger encodes None as 0."""
    return [0.0 if each is None else _positive(name, each) for each in choices(name, values)]


def _inherits_step(env: Any, base: type) -> bool:
    """Whether `step` and `reset` are not overridden, which could change rewards or observations."""
    return all(getattr(type(env), name) is getattr(base, name) for name in ("step", "reset"))


class TradingEnv(SingleEnv[TradingSimulation], Shapeable):
    """Action i targets a position of `positions[i]` times equity, filled at the next open.

    `bars` is a DataFrame, a price file, or a list of them. The settings are `positions`, `fee`,
    `spread`, `slippage`, `borrow_rate`, `initial_capital`, `episode_length`, `features`, `start`,
    `reward`, `render_mode`, `loading`, `contract`, `session`, `funding`, `cash_rate`,
    `max_leverage`, `impact` and `gamma`.
    """

    metadata = _METADATA
    _make_simulation = staticmethod(_position_simulation)

    def __init__(self, bars: Any = None, **settings: Any) -> None:
        check_names(settings, self._make_simulation, TradingSimulation.__init__)
        simulation = self._make_simulation(1, bars, **settings)
        super().__init__(simulation, simulation.render_mode)

    def counterfactuals(self) -> dict[str, Any] | None:
        """Every action's reward at every bar, or None under a custom reward."""
        return counterfactuals_of(self._simulation) if _inherits_step(self, SingleEnv) else None


class TradingVectorEnv(BatchedEnv[TradingSimulation], Shapeable):
    """`num_envs` copies of `TradingEnv` that share one copy of the bars."""

    metadata = _METADATA
    _make_simulation = staticmethod(_position_simulation)

    def __init__(
        self,
        num_envs: int = 1,
        bars: Any = None,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **settings: Any,
    ) -> None:
        check_names(settings, self._make_simulation, TradingSimulation.__init__)
        simulation = self._make_simulation(
            integer("num_envs", num_envs, 1, MAX_ENVS), bars, **settings
        )
        super().__init__(simulation, simulation.render_mode, autoreset_mode)

    def counterfactuals(self) -> dict[str, Any] | None:
        """As `TradingEnv.counterfactuals`."""
        return counterfactuals_of(self._simulation) if _inherits_step(self, BatchedEnv) else None


class BracketTradingEnv(TradingEnv):
    """An action picks one each of `directions`, `sizes`, `stop_losses` and `take_profits`.

    `flat_actions=True` numbers the combinations instead, for algorithms that need Discrete.
    """

    _make_simulation = staticmethod(_bracket_simulation)


class BracketTradingVectorEnv(TradingVectorEnv):
    """`num_envs` copies of `BracketTradingEnv` that share one copy of the bars."""

    _make_simulation = staticmethod(_bracket_simulation)


def latest_observation(
    bars: pd.DataFrame, features: Features, position: float, trade_return: float | None = None
) -> np.ndarray:
    """The observation at the last bar's close, given a `position` as a multiple of equity.

    Give the open trade's log return only for an env that observes it: the bracket env, or one
    with the shaped reward.
    """
    bars = as_bars(bars, features.columns, features._loading)
    if len(bars) < features.bars_needed:
        problem = (
            f"the features need the latest {features.bars_needed} bars, "
            f"and there are only {len(bars)}: give a longer history"
        )
        if len(bars) <= features.lookback:
            raise BarsError(problem)
        warnings.warn(f"{problem}. The longest horizons are cut short", BarsWarning, stacklevel=2)
    account = [number("position", position)]
    if trade_return is not None:
        percent = 100 * number("trade_return", trade_return)
        account.append(min(max(percent, -OBSERVATION_LIMIT), OBSERVATION_LIMIT))
    row = features._rows(bars.iloc[-features.bars_needed :])[-1]
    return np.concatenate([row, np.array(account, np.float32)])


def run_actions(
    env: gym.Env[Any, Any],
    actions: Iterable[Any],
    seed: int | None = None,
    options: dict[str, Any] | None = None,
) -> pd.DataFrame:
    """Reset a trading env and take `actions` until they, or the episode, end.

    Returns one row per step, indexed by time: the step's info and its reward.
    """
    _, first = env.reset(seed=seed, options=options)
    steps = []
    for action in actions:
        _, reward, terminated, truncated, info = env.step(action)
        steps.append(info | {"reward": reward})
        if terminated or truncated:
            break
    return pd.DataFrame(steps, columns=[*first, "reward"]).set_index("time")
