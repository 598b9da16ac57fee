"""Price series with the terms on which they are traded, and the envs over any part of them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError
from fox_agent.evaluation.splits import MIN_PERIOD_BARS, Fold, Period
from fox_envs import BracketTradingEnv, Features, Ledger, TradingEnv, latest_observation

COSTS = ("fee", "spread", "slippage", "borrow_rate")
DIRECTIONS = (-1, 0, 1)
_OBSERVED_PERCENT = 10


@dataclass(frozen=True)
class Market:
    """Each series is traded in an account of its own, with an equal share of the capital.

    Attributes:
        series: Bars by name.
        costs: The envs' keywords in `COSTS`.
        capital: Opening equity of all accounts together.
        menu: The envs' keywords that list the orders: ``positions``, or those of the bracket env.
        reward: The envs' keyword.
    """

    series: dict[str, pd.DataFrame]
    costs: dict[str, float]
    capital: float
    menu: dict[str, tuple[float, ...]]
    reward: str = "log_return"
    _kept: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def bracket(self) -> bool:
        return "positions" not in self.menu

    @property
    def observes_trade(self) -> bool:
        """Whether observations hold the open trade's return, and so depend on the path taken."""
        return self.bracket or self.reward == "shaped"

    @property
    def branches(self) -> dict[str, tuple[float, ...]]:
        """What each entry of an action chooses, and from which values."""
        if not self.bracket:
            return {"position": self.menu["positions"]}
        return {
            "direction": DIRECTIONS,
            "size": self.menu["sizes"],
            "stop_loss": self.menu["stop_losses"],
            "take_profit": self.menu["take_profits"],
        }

    @property
    def action_shape(self) -> tuple[int, ...]:
        return (len(self.branches),) if self.bracket else ()

    @property
    def share(self) -> float:
        """Each account's opening equity."""
        return self.capital / len(self.series)

    @property
    def cost_rate(self) -> float:
        return self.costs["fee"] + self.costs["spread"] + self.costs["slippage"]

    @property
    def rates(self) -> dict[str, Any]:
        """The costs, as keywords of `Ledger.settle`."""
        return {"cost_rate": self.cost_rate, "borrow_rate": self.costs["borrow_rate"]}

    def with_costs(self, costs: dict[str, float]) -> Market:
        other = dataclasses.replace(self, costs=costs)
        other._kept.update(self._kept)
        return other

    def at_costs(self, multiple: float) -> Market:
        return self.with_costs({name: cost * multiple for name, cost in self.costs.items()})

    def orders(self, actions: np.ndarray) -> np.ndarray:
        """What the ledger is asked for by each of the envs' actions."""
        if not self.bracket:
            return np.array(self.menu["positions"], float)[actions]
        side, size, stop, take = (
            np.array(values, float)[actions[:, branch]]
            for branch, values in enumerate(self.branches.values())
        )
        return np.column_stack([side * size, stop, take])

    def account_columns(self, position: np.ndarray, trade_return: np.ndarray) -> np.ndarray:
        """What follows the features in the envs' observations, for accounts in these states."""
        percent = np.clip(100 * trade_return, -_OBSERVED_PERCENT, _OBSERVED_PERCENT)
        return np.column_stack([position, percent][: 1 + self.observes_trade]).astype(np.float32)

    def test_bars(self, name: str, period: Period) -> pd.DataFrame:
        """The series' bars in ``period``, after the one at whose close trading starts."""
        return self.series[name].iloc[self._test_rows(name, period)]

    def ledger(self, name: str, period: Period) -> Ledger:
        """The ledger of `test_bars`."""
        if (name, period) not in self._kept:
            self._kept[name, period] = Ledger(self.series[name], self._test_rows(name, period))
        return self._kept[name, period]

    def feature_rows(self, name: str, period: Period, features: Features) -> np.ndarray:
        """The features on which the order for each bar of ``period`` is decided."""
        if (key := (name, period, id(features))) not in self._kept:
            bars, start = self.window(name, period, features)
            # Keeping the features too stops another object from taking their id.
            self._kept[key] = features.transform(bars)[start:-1], features
        return self._kept[key][0]

    def check(self, fold: Fold, bars_needed: int) -> None:
        """Refuse a fold in which some series has too few bars."""
        for name, bars in self.series.items():
            for label, period in fold.periods().items():
                needed = MIN_PERIOD_BARS + (bars_needed if label == "train" else 0)
                if (count := len(period.rows(bars.index))) < needed:
                    raise InvalidInputError(
                        f"{name} has {count} bars in the {label} period ({period.first} to "
                        f"{period.last}), and needs {needed}: give a longer history"
                        + (", or leave it out" if len(self.series) > 1 else "")
                    )

    def bars_in(self, period: Period) -> list[pd.DataFrame]:
        return [bars.iloc[period.rows(bars.index)] for bars in self.series.values()]

    def training_env(
        self, period: Period, features: Features, episode_length: int
    ) -> tuple[str, dict[str, Any]]:
        """The id and keywords of an env that holds no bar from outside ``period``."""
        name = "FoxBracketTrading-v0" if self.bracket else "FoxTrading-v0"
        keywords = self._keywords(self.bars_in(period), features, features.lookback)
        return f"fox_envs:{name}", keywords | {"episode_length": episode_length}

    def window(self, name: str, period: Period, features: Features) -> tuple[pd.DataFrame, int]:
        """The bars that ``period`` needs, and the row among them of its first decision."""
        bars = self.series[name]
        rows = period.rows(bars.index)
        first = max(rows.start - features.bars_needed, 0)
        return bars.iloc[first : rows.stop], rows.start - 1 - first

    def env(self, name: str, period: Period, features: Features) -> gym.Env[Any, Any]:
        """An env whose one episode has a step for each of the series' bars in ``period``."""
        bars, start = self.window(name, period, features)
        kind = BracketTradingEnv if self.bracket else TradingEnv
        return kind(**self._keywords(bars, features, start))

    def observe(
        self, name: str, features: Features, position: float, trade_return: float
    ) -> np.ndarray:
        """What the agent sees at the close of the series' last bar."""
        seen = trade_return if self.observes_trade else None
        latest = self.series[name].iloc[-features.bars_needed :]
        return latest_observation(latest, features, position, seen)

    def _test_rows(self, name: str, period: Period) -> slice:
        rows = period.rows(self.series[name].index)
        return slice(max(rows.start - 1, 0), rows.stop)

    def _keywords(self, bars: Any, features: Features, start: int) -> dict[str, Any]:
        return {
            "bars": bars,
            "features": features,
            "start": start,
            "initial_capital": self.share,
            "reward": self.reward,
            **self.costs,
            **self.menu,
        }
