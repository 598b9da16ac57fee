"""The simulation behind the single-asset envs: market data, an order per action, and accounts."""

import bisect
import dataclasses
import itertools
import sys
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from fox_envs._arguments import OBSERVATION_LIMIT, discount, integer
from fox_envs._envs.simulation import (
    Simulation,
    check_cursors,
    checked_capital,
    checked_features,
    checked_reward,
    pad_holdings,
)
from fox_envs._errors import BarsError, EnvValueError
from fox_envs._features import Features
from fox_envs._leaks import warn_of_leaks
from fox_envs._ledger import holding, single_asset
from fox_envs._ledger.bars import ledger_bars
from fox_envs._ledger.terms import (
    CASH_RATE,
    DEFAULT_GAMMA,
    MULTIPLIER,
    SHAPED_BAR_SHARE,
    as_saved,
    check_volume,
    check_whole_contracts,
    cost_rate_of,
    terms_of,
)
from fox_envs._prices.load import as_series, checked_loading
from fox_envs._prices.times.parsing import UNIT
from fox_envs._prices.times.zones import first_bar_at

Reward = str | Callable[[dict[str, Any]], float]

BARS_DRAWN = 200

TIMES_PER_BLOCK, MAX_CACHED_BLOCKS = 128, 512


class TradingSimulation(Simulation):
    """The single-asset ledger as a `Simulation`, with one account per row.

    `orders` is (flat actions, 3): the target position, stop-loss distance and take-profit distance.
    """

    state_arrays = ("cursors", "accounts")

    def __init__(
        self,
        rows: int,
        orders: np.ndarray,
        action_space: spaces.Discrete | spaces.MultiDiscrete,
        has_brackets: bool,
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
        gamma: float = DEFAULT_GAMMA,
    ) -> None:
        if not (callable(reward) or reward in ("log_return", "shaped")):
            raise EnvValueError(
                f"reward must be 'log_return', 'shaped' or a function of info, got {reward!r}"
            )
        if render_mode not in (None, "rgb_array"):
            raise EnvValueError(f"render_mode must be None or 'rgb_array', got {render_mode!r}")
        features, self.capital = checked_features(features), checked_capital(initial_capital)
        leverage = max(float(np.abs(orders[:, 0]).max()), 1.0)
        self.orders, self.reward, self.render_mode = orders, reward, render_mode
        self.has_brackets, self.gamma = has_brackets, discount(gamma)
        self.terms = terms_of(
            cost_rate_of(fee, spread, slippage, contract, leverage),
            borrow_rate,
            bar_share=SHAPED_BAR_SHARE if reward == "shaped" else 1.0,
            cash_rate=cash_rate,
            impact=impact,
            max_leverage=max_leverage,
            contract=contract,
        )
        check_whole_contracts(orders[:, 0], self.terms)
        if contract and features.points is None and not features.means:
            features = dataclasses.replace(features, points=self.capital / self.terms[MULTIPLIER])
        if not contract and features.points is not None:
            raise EnvValueError("features with points are for a contract: give one")
        if not contract and max_leverage and np.abs(orders[:, 0]).max() > max_leverage:
            raise EnvValueError(
                f"max_leverage is {max_leverage:g}, and a position on offer is "
                f"{np.abs(orders[:, 0]).max():g}: raise the one, or leave out the other"
            )
        self.market = MarketData(bars, features, start, episode_length, loading, session, funding)
        lowest = self.market.bars[:, holding.LOW].min()
        if (not contract or features.points is None) and lowest <= 0:
            raise EnvValueError(
                "prices at or below zero need a contract, and any fitted features need points"
            )
        for first, stop in itertools.pairwise(self.market.offsets):
            check_volume(self.market.bars[first:stop, holding.VOLUME], self.terms)
        high = [OBSERVATION_LIMIT] * self.market.features.shape[1] + [leverage]
        if has_brackets or reward == "shaped":
            high.append(OBSERVATION_LIMIT)
        bound = np.array(high, np.float32)
        super().__init__(rows, spaces.Box(-bound, bound), action_space)
        self._reports_carry = bool(cash_rate) or funding is not None
        self.cursors = np.zeros((rows, 3), np.int64)  # holding.ROW, LAST_ROW and SERIES
        self.accounts = np.zeros((rows, holding.FIELDS))
        self.histories: list[deque[dict[str, Any]]] = [
            deque(maxlen=BARS_DRAWN) for _ in range(rows if render_mode else 0)
        ]

    def begin(self, row: int, rng: np.random.Generator, options: dict[str, Any]) -> None:
        market, account = self.market, self.accounts[row]
        self.cursors[row] = first, _, _ = market.episode(rng, options)
        account[:] = self.observations[row] = self.rewards[row] = 0
        self.terminated[row] = self.truncated[row] = False
        account[holding.EQUITY] = account[holding.CASH] = self.capital
        account[holding.FILL_PRICE] = market.bars[first, holding.OPEN]
        account[holding.PRICE] = market.bars[first, holding.CLOSE]
        self.observations[row, : market.features.shape[1]] = market.features[first]
        if self.histories:
            self.histories[row].clear()
            self.histories[row].append(self.info(row))

    def advance(self, actions: np.ndarray, idle: np.ndarray) -> None:
        single_asset.advance(
            actions,
            idle,
            self.orders,
            self.terms,
            self.gamma,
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
        info = dict(zip(holding.REPORTED, self.accounts[row].tolist(), strict=False))
        if self._reports_carry:
            info["carry"] = self.accounts.item(row, holding.CARRY)
        now, _, info["series"] = self.cursors[row].tolist()
        info["time"] = self.market.time(now, info["series"])
        return info

    def infos(self) -> dict[str, Any]:
        fields = self.accounts.T[: holding.CASH].copy()
        infos: dict[str, Any] = dict(zip(holding.REPORTED, fields, strict=True))
        if self._reports_carry:
            infos["carry"] = self.accounts[:, holding.CARRY].copy()
        infos["series"] = self.cursors[:, holding.SERIES].copy()
        infos["time"] = self.market.times[self.cursors[:, holding.ROW]]
        return infos

    def identity(self) -> str:
        market, settings = self.market, 0
        # Trailing unused terms are omitted, so that states saved before they existed still load.
        terms = np.r_[self.terms[:CASH_RATE], np.trim_zeros(as_saved(self.terms)[CASH_RATE:], "b")]
        timed = market.bars[:, holding.FUNDING : holding.BREAK]
        lengths = [self.capital, market.length, *market.firsts]
        for part in (self.orders, terms, lengths, *[timed] * bool(timed.any())):
            settings = zlib.crc32(np.array(part, float).data, settings)
        prices = np.ascontiguousarray(market.bars[:, : holding.TRADABLE])
        return (
            f"{self.rows} x trading, {len(market.bars)} bars, "
            f"{self.observations.shape[1]} observed values, "
            f"prices {zlib.crc32(prices.data):08x}, settings {settings:08x}"
        )

    def restore(self, state: dict[str, Any]) -> None:
        check_cursors(state, self.cursors.shape, len(self.market.bars))
        super().restore(state | {"accounts": pad_holdings(state["accounts"])})
        for row, history in enumerate(self.histories):
            history.clear()
            history.append(self.info(row))

    def frame(self, row: int) -> np.ndarray | None:
        if not self.histories:
            return None
        from fox_envs._envs.chart import draw  # Matplotlib is slow to import

        return draw(self.histories[row] or [self.info(row)])


class MarketData:
    """All series' bars and features, concatenated, and the sampling of episodes from them.

    A *bar* is an index within one series, and a *row* an index into the concatenated arrays.
    """

    def __init__(
        self,
        bars: Any,
        features: Features,
        start: Any,
        episode_length: int | None,
        loading: Mapping[str, Any] | None,
        session: Mapping[str, Any] | None,
        funding: str | None,
    ) -> None:
        loading = {**features._loading, **checked_loading(loading), "funding": funding}
        series = as_series(bars, features.columns, loading)
        for frame in series:
            warn_of_leaks(frame)
        self.indexes = [frame.index for frame in series]
        self._blocks: dict[tuple[int, int], list[pd.Timestamp]] = {}
        self.offsets = [0, *itertools.accumulate(map(len, series))]
        self.bars = np.concatenate(
            [ledger_bars(frame, slice(None), session, funding) for frame in series]
        )
        self.features = np.concatenate([features._rows(frame) for frame in series])
        self.times = np.concatenate([index.asi8 for index in self.indexes]).view(UNIT)
        self.length = len(self.bars)
        if episode_length is not None:
            self.length = integer("episode_length", episode_length, 1, sys.maxsize)

        self.firsts = [start_bar(index, start) for index in self.indexes]
        counts = [
            max(len(index) - first - self.length, 1)
            for index, first in zip(self.indexes, self.firsts, strict=True)
        ]
        self.starts_before = [0, *itertools.accumulate(counts)]

    def episode(self, rng: np.random.Generator, options: dict[str, Any]) -> tuple[int, int, int]:
        """Sample an episode uniformly. Returns its first row, last row and series."""
        low, high = 0, self.starts_before[-1]
        if "series" in options:
            series_id = integer("series", options["series"], 0)
            if series_id >= len(self.indexes):
                raise EnvValueError(f"series must be below {len(self.indexes)}, got {series_id}")
            low, high = self.starts_before[series_id : series_id + 2]
        draw = int(rng.integers(low, high))
        series_id = bisect.bisect_right(self.starts_before, draw) - 1
        bar = self.firsts[series_id] + draw - self.starts_before[series_id]
        if "start" in options:
            bar = start_bar(self.indexes[series_id], options["start"])
        first = self.offsets[series_id] + bar
        return first, min(first + self.length, self.offsets[series_id + 1] - 1), series_id

    def time(self, row: int, series_id: int) -> pd.Timestamp:
        """A row's timestamp. They are cached in blocks, since making one costs more than a step."""
        block, at = divmod(row - self.offsets[series_id], TIMES_PER_BLOCK)
        if (series_id, block) not in self._blocks:
            if len(self._blocks) == MAX_CACHED_BLOCKS:
                self._blocks.clear()
            first = block * TIMES_PER_BLOCK
            self._blocks[series_id, block] = list(
                self.indexes[series_id][first : first + TIMES_PER_BLOCK]
            )
        return self._blocks[series_id, block][at]


def start_bar(index: pd.DatetimeIndex, start: Any) -> int:
    """The index of the bar that `start` names: an integer, or the first bar at or after a time."""
    if len(index) < 2:
        raise BarsError(f"trading needs at least 2 bars, and there is {len(index)}")
    if isinstance(start, Integral | float):
        bar = integer("start", start, 0)
    else:
        try:
            time = pd.Timestamp(start)
        except (TypeError, ValueError) as error:
            raise EnvValueError(
                f"start must be a bar's position or a time, got {start!r}"
            ) from error
        bar = first_bar_at(index, time)
    if bar > len(index) - 2:
        raise EnvValueError(
            f"start={start!r} leaves no bar to trade: there are {len(index)} bars, "
            f"and the last is at {index[-1]}"
        )
    return bar
