"""The simulation behind the trading envs: a market, a menu of orders and one account per row."""

import math
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fox_envs import _ledger
from fox_envs._arguments import number
from fox_envs._errors import InvalidInputError, InvalidTypeError
from fox_envs._features import Features
from fox_envs._market import Market
from fox_envs._simulation import OBSERVATION_LIMIT, SHAPED_BAR_SHARE, Simulation

Reward = str | Callable[[dict[str, Any]], float]

BARS_DRAWN = 200


class Broker(Simulation):
    """`orders` has a row (target position, stop distance, take-profit distance) per flat action."""

    changing = ("cursors", "accounts")

    def __init__(
        self,
        rows: int,
        orders: np.ndarray,
        action_space: spaces.Discrete | spaces.MultiDiscrete,
        shows_trade: bool,
        bars: Any,
        /,
        *,
        fee: float = 5e-4,
        spread: float = 0.0,
        slippage: float = 0.0,
        borrow_rate: float = 0.0,
        initial_capital: float = 10_000.0,
        episode_length: int | None = None,
        features: Features | None = None,
        start: Any = 0,
        reward: Reward = "log_return",
        render_mode: str | None = None,
        loading: Mapping[str, Any] | None = None,
    ) -> None:
        if not (callable(reward) or reward in ("log_return", "shaped")):
            raise InvalidInputError(
                f"reward must be 'log_return', 'shaped' or a function of info, got {reward!r}"
            )
        if render_mode not in (None, "rgb_array"):
            raise InvalidInputError(f"render_mode must be None or 'rgb_array', got {render_mode!r}")
        if not isinstance(features, Features | None):
            raise InvalidTypeError(
                f"features must be made by Features.fit(training_bars, columns), got {features!r}"
            )
        self.capital = number("initial_capital", initial_capital)
        if self.capital <= 0:
            raise InvalidInputError(f"initial_capital must be above 0, got {initial_capital!r}")
        leverage = max(float(np.abs(orders[:, 0]).max()), 1.0)
        costs = {"fee": fee, "spread": spread, "slippage": slippage}
        cost_rate = sum(number(name, value, 0) for name, value in costs.items())
        if cost_rate * leverage >= 1:
            raise InvalidInputError(
                f"fee + spread + slippage is {cost_rate:g}, so one trade would take all equity: "
                "costs are fractions of traded value (5 basis points are 5e-4)"
            )
        bar_share = SHAPED_BAR_SHARE if reward == "shaped" else 1.0
        borrow_rate = number("borrow_rate", borrow_rate, 0)

        self.orders, self.reward, self.render_mode = orders, reward, render_mode
        self.terms = np.array([cost_rate, borrow_rate, bar_share, OBSERVATION_LIMIT])
        self.market = Market(bars, features or Features(), start, episode_length, loading)
        high = [OBSERVATION_LIMIT] * self.market.features.shape[1] + [leverage]
        if shows_trade or reward == "shaped":
            high.append(OBSERVATION_LIMIT)
        bound = np.array(high, np.float32)
        super().__init__(rows, spaces.Box(-bound, bound), action_space)
        self.cursors = np.zeros((rows, 3), np.int64)  # current row, last row, series
        self.accounts = np.zeros((rows, _ledger.FIELDS))
        self.histories: list[deque[dict[str, Any]]] = [
            deque(maxlen=BARS_DRAWN) for _ in range(rows if render_mode else 0)
        ]

    def begin(self, row: int, rng: np.random.Generator, options: dict[str, Any]) -> None:
        market, account = self.market, self.accounts[row]
        self.cursors[row] = first, _, _ = market.episode(rng, options)
        account[:] = self.observations[row] = self.rewards[row] = 0
        self.terminated[row] = self.truncated[row] = False
        account[_ledger.EQUITY] = account[_ledger.CASH] = self.capital
        account[_ledger.FILL_PRICE] = market.bars[first, _ledger.OPEN]
        account[_ledger.PRICE] = market.bars[first, _ledger.CLOSE]
        self.observations[row, : market.features.shape[1]] = market.features[first]
        if self.histories:
            self.histories[row].clear()
            self.histories[row].append(self.info(row))

    def advance(self, actions: np.ndarray, idle: np.ndarray) -> None:
        _ledger.advance(
            actions,
            idle,
            self.orders,
            self.terms,
            self.market.bars,
            self.market.features,
            self.cursors,
            self.accounts,
            self.observations,
            self.rewards,
            self.terminated,
            self.truncated,
        )
        if self.histories or callable(self.reward):
            for row in np.flatnonzero(~idle).tolist():
                if self.histories:
                    self.histories[row].append(self.info(row))
                if callable(self.reward):
                    self.rewards[row] = _checked_reward(self.reward, self.info(row))

    def info(self, row: int) -> dict[str, Any]:
        info = dict(zip(_ledger.REPORTED, self.accounts[row].tolist(), strict=False))
        now, _, info["series"] = self.cursors[row].tolist()
        info["time"] = self.market.time(now, info["series"])
        return info

    def infos(self) -> dict[str, Any]:
        infos: dict[str, Any] = dict(zip(_ledger.REPORTED, self.accounts.T.copy(), strict=False))
        infos["series"] = self.cursors[:, 2].copy()
        infos["time"] = self.market.times[self.cursors[:, 0]]
        return infos

    def identity(self) -> str:
        market, settings = self.market, 0
        for part in (self.orders, self.terms, [self.capital, market.length, *market.firsts]):
            settings = zlib.crc32(np.array(part, float).data, settings)
        prices = np.ascontiguousarray(market.bars[:, : _ledger.TRADED])
        return (
            f"{self.rows} x trading, {len(market.bars)} bars, "
            f"{self.observations.shape[1]} observed values, "
            f"prices {zlib.crc32(prices.data):08x}, settings {settings:08x}"
        )

    def restore(self, state: dict[str, Any]) -> None:
        # Compiled code does not check bounds, so a damaged cursor must not reach it.
        cursors = np.array(state["cursors"], np.int64).reshape(self.cursors.shape)
        running = ~np.logical_or(state["terminated"], state["truncated"])
        now, last = cursors[:, 0], cursors[:, 1]
        if ((now < 0) | (last >= len(self.market.bars)) | (now + running > last.clip(1))).any():
            raise InvalidInputError("this env state is damaged: it points outside the bars")
        super().restore(state)
        for row, history in enumerate(self.histories):
            history.clear()
            history.append(self.info(row))

    def frame(self, row: int) -> np.ndarray | None:
        if not self.histories:
            return None
        from fox_envs._chart import draw  # Matplotlib is slow to import

        return draw(self.histories[row] or [self.info(row)])


def _checked_reward(function: Callable[[dict[str, Any]], float], info: dict[str, Any]) -> float:
    time, reward = info["time"], function(info)
    try:
        if math.isfinite(reward):
            return reward
    except TypeError:
        pass
    raise InvalidInputError(
        f"the reward function must return a finite number, got {reward!r} at {time}"
    )
