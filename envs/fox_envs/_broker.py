"""The simulation behind the trading envs: a market, a menu of orders and one account per row."""

import dataclasses
import itertools
import math
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fox_envs import _holding, _ledger
from fox_envs._arguments import number
from fox_envs._errors import InvalidInputError, InvalidTypeError
from fox_envs._features import Features
from fox_envs._market import Market
from fox_envs._simulation import OBSERVATION_LIMIT, SHAPED_BAR_SHARE, Simulation
from fox_envs._terms import (
    CASH_RATE,
    MULTIPLIER,
    as_saved,
    check_volume,
    check_whole,
    cost_rate_of,
    terms_of,
)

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
        fee: float | None = None,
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
        contract: Mapping[str, float] | None = None,
        session: Mapping[str, Any] | None = None,
        funding: str | None = None,
        cash_rate: float = 0.0,
        max_leverage: float | None = None,
        impact: float = 0.0,
    ) -> None:
        if not (callable(reward) or reward in ("log_return", "shaped")):
            raise InvalidInputError(
                f"reward must be 'log_return', 'shaped' or a function of info, got {reward!r}"
            )
        if render_mode not in (None, "rgb_array"):
            raise InvalidInputError(f"render_mode must be None or 'rgb_array', got {render_mode!r}")
        features, self.capital = checked_features(features), checked_capital(initial_capital)
        leverage = max(float(np.abs(orders[:, 0]).max()), 1.0)
        self.orders, self.reward, self.render_mode = orders, reward, render_mode
        self.terms = terms_of(
            cost_rate_of(fee, spread, slippage, contract, leverage),
            borrow_rate,
            bar_share=SHAPED_BAR_SHARE if reward == "shaped" else 1.0,
            cash_rate=cash_rate,
            impact=impact,
            max_leverage=max_leverage,
            contract=contract,
        )
        check_whole(orders[:, 0], self.terms)
        if contract and features.points is None and not features.means:
            features = dataclasses.replace(features, points=self.capital / self.terms[MULTIPLIER])
        if not contract and features.points is not None:
            raise InvalidInputError("features with points are for a contract: give one")
        if not contract and max_leverage and np.abs(orders[:, 0]).max() > max_leverage:
            raise InvalidInputError(
                f"max_leverage is {max_leverage:g}, and a position on offer is "
                f"{np.abs(orders[:, 0]).max():g}: raise the one, or leave out the other"
            )
        self.market = Market(bars, features, start, episode_length, loading, session, funding)
        if (not contract or features.points is None) and self.market.bars[
            :, _holding.LOW
        ].min() <= 0:
            raise InvalidInputError(
                "prices at or below zero need a contract, and any fitted features need points"
            )
        for first, stop in itertools.pairwise(self.market.offsets):
            check_volume(self.market.bars[first:stop, _holding.VOLUME], self.terms)
        high = [OBSERVATION_LIMIT] * self.market.features.shape[1] + [leverage]
        if shows_trade or reward == "shaped":
            high.append(OBSERVATION_LIMIT)
        bound = np.array(high, np.float32)
        super().__init__(rows, spaces.Box(-bound, bound), action_space)
        self._carries = bool(cash_rate) or funding is not None
        self.cursors = np.zeros((rows, 3), np.int64)  # current row, last row, series
        self.accounts = np.zeros((rows, _holding.FIELDS))
        self.histories: list[deque[dict[str, Any]]] = [
            deque(maxlen=BARS_DRAWN) for _ in range(rows if render_mode else 0)
        ]

    def begin(self, row: int, rng: np.random.Generator, options: dict[str, Any]) -> None:
        market, account = self.market, self.accounts[row]
        self.cursors[row] = first, _, _ = market.episode(rng, options)
        account[:] = self.observations[row] = self.rewards[row] = 0
        self.terminated[row] = self.truncated[row] = False
        account[_holding.EQUITY] = account[_holding.CASH] = self.capital
        account[_holding.FILL_PRICE] = market.bars[first, _holding.OPEN]
        account[_holding.PRICE] = market.bars[first, _holding.CLOSE]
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
                    self.rewards[row] = checked_reward(self.reward, self.info(row))

    def info(self, row: int) -> dict[str, Any]:
        info = dict(zip(_holding.REPORTED, self.accounts[row].tolist(), strict=False))
        if self._carries:
            info["carry"] = self.accounts.item(row, _holding.CARRY)
        now, _, info["series"] = self.cursors[row].tolist()
        info["time"] = self.market.time(now, info["series"])
        return info

    def infos(self) -> dict[str, Any]:
        fields = self.accounts.T[: _holding.CASH].copy()
        infos: dict[str, Any] = dict(zip(_holding.REPORTED, fields, strict=True))
        if self._carries:
            infos["carry"] = self.accounts[:, _holding.CARRY].copy()
        infos["series"] = self.cursors[:, 2].copy()
        infos["time"] = self.market.times[self.cursors[:, 0]]
        return infos

    def identity(self) -> str:
        market, settings = self.market, 0
        # Terms that are not in use are left out, so that states saved before them still fit.
        terms = np.r_[self.terms[:CASH_RATE], np.trim_zeros(as_saved(self.terms)[CASH_RATE:], "b")]
        timed = market.bars[:, _holding.FUNDING : _holding.BREAK]
        lengths = [self.capital, market.length, *market.firsts]
        for part in (self.orders, terms, lengths, *[timed] * bool(timed.any())):
            settings = zlib.crc32(np.array(part, float).data, settings)
        prices = np.ascontiguousarray(market.bars[:, : _holding.TRADED])
        return (
            f"{self.rows} x trading, {len(market.bars)} bars, "
            f"{self.observations.shape[1]} observed values, "
            f"prices {zlib.crc32(prices.data):08x}, settings {settings:08x}"
        )

    def restore(self, state: dict[str, Any]) -> None:
        check_cursors(state, self.cursors.shape, len(self.market.bars))
        super().restore(state | {"accounts": with_all_fields(state["accounts"])})
        for row, history in enumerate(self.histories):
            history.clear()
            history.append(self.info(row))

    def frame(self, row: int) -> np.ndarray | None:
        if not self.histories:
            return None
        from fox_envs._chart import draw  # Matplotlib is slow to import

        return draw(self.histories[row] or [self.info(row)])


def checked_features(features: Any) -> Features:
    if not isinstance(features, Features | None):
        raise InvalidTypeError(
            f"features must be made by Features.fit(training_bars, columns), got {features!r}"
        )
    return features or Features()


def checked_capital(capital: Any) -> float:
    if number("initial_capital", capital) <= 0:
        raise InvalidInputError(f"initial_capital must be above 0, got {capital!r}")
    return float(capital)


def check_cursors(state: dict[str, Any], shape: tuple[int, ...], bars: int) -> None:
    """Compiled code does not check bounds, so a damaged cursor must not reach it."""
    cursors = np.array(state["cursors"], np.int64).reshape(shape)
    running = ~np.logical_or(state["terminated"], state["truncated"])
    now, last = cursors[:, 0], cursors[:, 1]
    if ((now < 0) | (last >= bars) | (now + running > last.clip(1))).any():
        raise InvalidInputError("this env state is damaged: it points outside the bars")


def with_all_fields(holdings: Any) -> np.ndarray:
    """Versions 1 and 2 of an env's state end before fields that were 0 in them."""
    holdings = np.array(holdings, float, ndmin=1)
    if holdings.shape[-1] not in (_holding.CARRY, _holding.PENDING):
        return holdings
    missing = np.zeros((*holdings.shape[:-1], _holding.FIELDS - holdings.shape[-1]))
    return np.concatenate([holdings, missing], axis=-1)


def checked_reward(function: Callable[[dict[str, Any]], float], info: dict[str, Any]) -> float:
    time, reward = info["time"], function(info)
    try:
        if math.isfinite(reward):
            return reward
    except TypeError:
        pass
    raise InvalidInputError(
        f"the reward function must return a finite number, got {reward!r} at {time}"
    )
