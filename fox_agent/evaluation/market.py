"""Price series with their costs and trading rules, and the ledgers and envs built on them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError
from fox_agent.evaluation.splits import MIN_PERIOD_BARS, Fold, Period
from fox_envs import (
    BracketTradingEnv,
    Features,
    Ledger,
    PortfolioLedger,
    Timeline,
    TradingEnv,
    latest_observation,
)

COSTS = ("fee", "spread", "slippage", "borrow_rate")
TERMS = ("contract", "session", "funding", "cash_rate", "max_leverage", "max_gross", "max_net")
DIRECTIONS = (-1, 0, 1)
_MAX_TRADE_PERCENT = 10  # An observation clips the open trade's return to this.
# A position below this fraction of the smallest nonzero target counts as flat.
_DUST = 0.01


@dataclass(frozen=True)
class Market:
    """What is traded, at what costs, and with which actions.

    Each series has its own account with an equal share of the capital, unless they form a
    portfolio, which has one account.

    Attributes:
        series: Bars by name.
        costs: The env keywords in `COSTS`, and "impact" and "commission" where they are set.
        capital: Opening equity of all accounts together.
        choices: The env keywords that define the actions: ``positions``, or for bracket orders
            ``sizes``, ``stop_losses`` and ``take_profits``.
        reward: The env's reward, by name.
        terms: The env keywords in `TERMS` that are in use.
        portfolio: The number of assets that share one account, or 0 for separate accounts.
        target_volatility: The yearly volatility to which each account's positions are scaled.
    """

    series: dict[str, pd.DataFrame]
    costs: dict[str, float]
    capital: float
    choices: dict[str, tuple[float, ...]]
    reward: str = "log_return"
    terms: dict[str, Any] = field(default_factory=dict)
    portfolio: int = 0
    target_volatility: float | None = None
    _cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def bracket(self) -> bool:
        return "positions" not in self.choices

    @property
    def observes_trade(self) -> bool:
        """Whether observations include the open trade's return, which is path-dependent."""
        return self.bracket or self.reward == "shaped"

    @property
    def follows_orders(self) -> bool:
        """Whether the position held is always the last one that was ordered on a traded bar."""
        return not (self.caps_contracts or self.terms.get("session", {}).get("flat"))

    @property
    def caps_contracts(self) -> bool:
        """Whether margin or a leverage cap can leave fewer contracts than were ordered."""
        return bool(self.contract and (self.contract.get("margin") or "max_leverage" in self.terms))

    @property
    def has_exposure_limits(self) -> bool:
        """Whether a gross or net limit lets one asset's order reduce another's."""
        return bool(self.terms.keys() & {"max_gross", "max_net"})

    @property
    def contract(self) -> dict[str, float]:
        """The contract's specification. Empty if positions are fractions of equity."""
        commission = {"commission": self.costs["commission"]} if "commission" in self.costs else {}
        return self.terms.get("contract", {}) | commission

    @property
    def multiplier(self) -> float:
        return self.contract.get("multiplier") or 1.0

    @property
    def branches(self) -> dict[str, tuple[float, ...]]:
        """The values that each branch of an action chooses from."""
        if not self.bracket:
            return {"position": self.choices["positions"]}
        return {
            "direction": DIRECTIONS,
            "size": self.choices["sizes"],
            "stop_loss": self.choices["stop_losses"],
            "take_profit": self.choices["take_profits"],
        }

    @property
    def positions(self) -> np.ndarray:
        """The nonzero target positions."""
        sizes = self.choices.get("sizes", ())
        choices = np.array(
            self.choices.get("positions") or [*(-size for size in sizes), *sizes], float
        )
        return choices[choices != 0]

    @property
    def holdings(self) -> tuple[float, ...]:
        """The positions that a counterfactual agent forecasts, in its order."""
        if not self.bracket:
            return tuple(self.choices["positions"])
        return tuple(np.union1d(self.positions, 0.0).tolist())

    @property
    def dust(self) -> float:
        """The largest position that counts as flat."""
        return _DUST * float(np.abs(self.positions).min())

    @property
    def action_shape(self) -> tuple[int, ...]:
        return (len(self.branches),) if self.bracket else ()

    @property
    def account_capital(self) -> float:
        """Each account's opening equity."""
        return self.capital / (self.portfolio or len(self.series))

    @property
    def position_scale(self) -> int:
        """The agent's position is this many times the weight in the account: N in a portfolio."""
        return self.portfolio or 1

    @property
    def cost_rate(self) -> float:
        return self.costs["fee"] + self.costs["spread"] + self.costs["slippage"]

    @property
    def ledger_keywords(self) -> dict[str, Any]:
        """The cost and limit keywords of `Ledger.settle`."""
        return self._rates("max_leverage") | {"contract": self.contract}

    @property
    def portfolio_ledger_keywords(self) -> dict[str, Any]:
        """The cost and limit keywords of `PortfolioLedger.settle`."""
        return self._rates("max_gross", "max_net")

    def with_costs(self, costs: dict[str, float]) -> Market:
        return self._replace(costs=costs)

    def unconstrained(self) -> Market:
        """A copy with no session, margin or position limit, for the buy-and-hold benchmark."""
        terms = {
            name: term for name, term in self.terms.items() if name in ("funding", "cash_rate")
        }
        if self.contract:
            terms["contract"] = self.terms["contract"] | {"margin": 0, "maintenance": None}
        return self._replace(terms=terms)

    def within(self, period: Period) -> Market:
        """A copy without the portfolio's assets that cannot be traded in ``period``."""
        if not self.portfolio:
            return self
        return self._replace(
            series={n: b for n, b in self.series.items() if self.filled_rows(n, period)}
        )

    def closed_by(self, last: pd.Timestamp) -> Market:
        """A copy without the bars that are still open when the first bar after ``last`` starts."""
        timeline = self.timeline()
        row = timeline.times.searchsorted(last, side="right")
        pairs = zip(self.series.items(), timeline.closes, strict=True)
        series = {name: bars.iloc[: closes.searchsorted(row)] for (name, bars), closes in pairs}
        if (key := ("closed", last)) not in self._cache:
            self._cache[key] = {}
        other = dataclasses.replace(self, series={n: b for n, b in series.items() if len(b)})
        object.__setattr__(other, "_cache", self._cache[key])
        return other

    def at_costs(self, multiple: float) -> Market:
        """A copy with every cost times ``multiple``."""
        return self.with_costs({name: cost * multiple for name, cost in self.costs.items()})

    def orders(self, actions: np.ndarray) -> np.ndarray:
        """Convert env actions to ledger orders. A portfolio's are weights of the one account."""
        return self.single_asset_orders(actions) / self.position_scale

    def single_asset_orders(self, actions: np.ndarray) -> np.ndarray:
        """Convert env actions to orders for a single-asset account, as the agent sees them."""
        if not self.bracket:
            return np.array(self.choices["positions"], float)[actions]
        side, size, stop, take = (
            np.array(values, float)[actions[:, branch]]
            for branch, values in enumerate(self.branches.values())
        )
        return np.column_stack([side * size, stop, take])

    def nearest_positions(self, held: np.ndarray) -> np.ndarray:
        """The target position nearest to each of ``held``, by ratio.

        A position drifts with the price, and a limit may reduce it. The result is 0 for dust, and
        where no target is on the same side.
        """
        choices = self.positions
        ratios = np.where(np.abs(held) > self.dust, held, 0.0)[:, None] / choices
        factors = np.divide(1, ratios, out=np.full(ratios.shape, np.inf), where=ratios > 0)
        factors = np.maximum(factors, ratios)
        return np.where(factors.min(axis=1) < np.inf, choices[factors.argmin(axis=1)], 0.0)

    def account_columns(self, position: np.ndarray, trade_return: np.ndarray) -> np.ndarray:
        """The account state that follows the features in an observation, (rows, 1 or 2)."""
        percent = np.clip(100 * trade_return, -_MAX_TRADE_PERCENT, _MAX_TRADE_PERCENT)
        return np.column_stack([position, percent][: 1 + self.observes_trade]).astype(np.float32)

    def test_bars(self, name: str, period: Period) -> pd.DataFrame:
        """The series' bars in ``period``, preceded by the bar at whose close trading starts."""
        return self.series[name].iloc[self._test_rows(name, period)]

    def timeline(self, period: Period | None = None) -> Timeline:
        """The shared timeline of all the bars, or of each series' `test_bars` in ``period``."""
        if (key := ("timeline", period, *self.series)) not in self._cache:
            rows = None if period is None else [self._test_rows(n, period) for n in self.series]
            self._cache[key] = Timeline([bars.index for bars in self.series.values()], rows)
        return self._cache[key]

    def only(self, name: str) -> Market:
        """A market of one series, with its share of the capital."""
        return self._replace(series={name: self.series[name]}, capital=self.account_capital)

    def ledger(self, name: str, period: Period) -> Ledger:
        """The ledger of `test_bars`."""
        if (key := (name, period, "session" in self.terms)) not in self._cache:
            self._cache[key] = Ledger(
                self.series[name], self._test_rows(name, period), **self._timing
            )
        return self._cache[key]

    def portfolio_ledger(self, period: Period) -> PortfolioLedger:
        """The portfolio's ledger of every series' `test_bars`."""
        if (key := (period, "session" in self.terms, *self.series)) not in self._cache:
            rows = [self._test_rows(name, period) for name in self.series]
            self._cache[key] = PortfolioLedger(self.series, rows, **self._timing)
        return self._cache[key]

    def run_policy(self, period: Period, policy: Callable[[int, np.ndarray], np.ndarray]) -> None:
        """Step the ledger of a market that has one account, asking ``policy`` for each target."""
        if self.portfolio:
            keywords = self.portfolio_ledger_keywords
            self.portfolio_ledger(period).run_policy(self.capital, policy, **keywords)
        else:
            (name,) = self.series
            self.ledger(name, period).run_policy(self.capital, policy, **self.ledger_keywords)

    def feature_rows(self, name: str, period: Period, features: Features) -> np.ndarray:
        """The features on which the order for each bar of ``period`` is decided."""
        if not self.filled_rows(name, period):
            return np.zeros((0, len(features.names)), np.float32)
        if (key := (name, period, id(features))) not in self._cache:
            bars, start = self.window(name, period, features)
            # Caching the features too stops another object from reusing their id.
            self._cache[key] = features.transform(bars)[start:-1], features
        return self._cache[key][0]

    def check(self, fold: Fold, bars_needed: int) -> None:
        """Refuse a fold in which some series has too few bars."""
        for label, period in fold.periods().items():
            needed = MIN_PERIOD_BARS + (bars_needed if label == "train" else 0)
            counts = {name: len(period.rows(bars.index)) for name, bars in self.series.items()}
            # A portfolio's assets list and delist, so one with enough bars will do.
            name = (max if self.portfolio else min)(counts, key=counts.__getitem__)
            if counts[name] < needed:
                raise InvalidInputError(
                    f"{name} has {counts[name]} bars in the {label} period ({period.first} to "
                    f"{period.last}), and needs {needed}: give a longer history"
                    + (", or leave it out" if len(self.series) > 1 and not self.portfolio else "")
                )

    def bars_in(self, period: Period, lookback: int = 0) -> list[pd.DataFrame]:
        """Each series' bars that close within ``period``.

        A portfolio leaves out the assets that have too few after the first ``lookback``.
        """
        closed = self.closed_by(period.last).series
        parts = [bars.iloc[period.rows(bars.index)] for bars in closed.values()]
        return [
            each for each in parts if not self.portfolio or len(each) > lookback + MIN_PERIOD_BARS
        ]

    def training_env(
        self, period: Period, features: Features, episode_length: int
    ) -> tuple[str, dict[str, Any]]:
        """The id and keywords of an env that holds no bar from outside ``period``."""
        name = "FoxBracketTrading-v0" if self.bracket else "FoxTrading-v0"
        keywords = self._env_keywords(
            self.bars_in(period, features.lookback), features, features.lookback
        )
        return f"fox_envs:{name}", keywords | {"episode_length": episode_length}

    def window(self, name: str, period: Period, features: Features) -> tuple[pd.DataFrame, int]:
        """The bars that ``period`` needs, and the row among them of its first decision."""
        bars = self.series[name]
        rows = self.filled_rows(name, period)
        first = max(rows.start - features.bars_needed, 0)
        return bars.iloc[first : rows.stop], rows.start - 1 - first

    def env(self, name: str, period: Period, features: Features) -> gym.Env[Any, Any]:
        """An env whose one episode has a step for each of the series' bars in ``period``."""
        bars, start = self.window(name, period, features)
        kind = BracketTradingEnv if self.bracket else TradingEnv
        return kind(**self._env_keywords(bars, features, start))

    def observe(
        self, name: str, features: Features, position: float, trade_return: float
    ) -> np.ndarray:
        """The observation at the close of the series' last bar."""
        seen = trade_return if self.observes_trade else None
        latest = self.series[name].iloc[-features.bars_needed :]
        return latest_observation(latest, features, position, seen)

    @property
    def _timing(self) -> dict[str, Any]:
        return {name: self.terms.get(name) for name in ("session", "funding")}

    def _rates(self, *limits: str) -> dict[str, Any]:
        terms = {name: self.terms[name] for name in ("cash_rate", *limits) if name in self.terms}
        costs = {name: self.costs.get(name, 0.0) for name in ("borrow_rate", "impact")}
        return {"cost_rate": self.cost_rate, **costs, **terms}

    def _replace(self, **changes: Any) -> Market:
        """A modified copy that shares this one's cache of timelines, ledgers and features."""
        other = dataclasses.replace(self, **changes)
        object.__setattr__(other, "_cache", self._cache)
        return other

    def filled_rows(self, name: str, period: Period) -> range:
        """The series' rows in ``period`` on which orders can fill: never its very first."""
        rows = period.rows(self.series[name].index)
        return range(max(rows.start, 1), rows.stop)

    def _test_rows(self, name: str, period: Period) -> slice:
        rows = self.filled_rows(name, period)
        return slice(rows.start - 1, rows.stop)

    def _env_keywords(self, bars: Any, features: Features, start: int) -> dict[str, Any]:
        return {
            "bars": bars,
            "features": features,
            "start": start,
            "initial_capital": self.account_capital,
            "reward": self.reward,
            **{name: cost for name, cost in self.costs.items() if name != "commission"},
            **{
                name: term
                for name, term in self.terms.items()
                if name not in ("max_gross", "max_net")
            },
            **({"contract": self.contract} if self.contract else {}),
            **self.choices,
        }
