"""FoxPortfolio-v0: an action branch for each asset, and one account."""

import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from fox_envs._arguments import MAX_ENVS, OBSERVATION_LIMIT, check_names, choices, integer, number
from fox_envs._envs.base import BatchedEnv, SingleEnv
from fox_envs._envs.simulation import (
    Simulation,
    check_cursors,
    checked_capital,
    checked_features,
    checked_reward,
    with_all_fields,
)
from fox_envs._envs.trading_simulation import locate
from fox_envs._errors import InvalidInputError, InvalidTypeError
from fox_envs._features import Features
from fox_envs._features.cross_section import standing_names, with_standing
from fox_envs._leaks import warn_of_leaks
from fox_envs._ledger import holding, multi_asset
from fox_envs._ledger.bars import SharedBars
from fox_envs._ledger.terms import MAINTENANCE, as_saved, check_volume, cost_rate_of, terms_of
from fox_envs._prices.assets import as_assets
from fox_envs._prices.load import checked_loading
from fox_envs._prices.times.parsing import UNIT

_OF_ACCOUNT = ("equity", "log_return", "turnover", "cost", "carry")
_OF_ASSETS = ("position", "units", "price", "filled", "profit")


class Portfolio(Simulation):
    changing = ("cursors", "books")
    branched = True

    def __init__(
        self,
        rows: int,
        bars: Any,
        /,
        *,
        positions: Sequence[float] = (-1, 0, 1),
        max_gross: float | None = None,
        max_net: float | None = None,
        fee: float | None = None,
        spread: float = 0.0,
        slippage: float = 0.0,
        impact: float = 0.0,
        borrow_rate: float = 0.0,
        cash_rate: float = 0.0,
        funding: str | None = None,
        session: Mapping[str, Any] | None = None,
        initial_capital: float = 10_000.0,
        episode_length: int | None = None,
        features: Features | None = None,
        start: Any = 0,
        reward: str | Callable[[dict[str, Any]], float] = "log_return",
        render_mode: None = None,
        loading: Mapping[str, Any] | None = None,
    ) -> None:
        if not (callable(reward) or reward == "log_return"):
            raise InvalidInputError(f"reward must be 'log_return' or a function, got {reward!r}")
        if render_mode is not None:  # On a TypeError, SB3's make_vec_env asks again without.
            raise InvalidTypeError(f"a portfolio draws nothing: render_mode is {render_mode!r}")
        menu = np.array([number("positions", each) for each in choices("positions", positions)])
        leverage, features = max(float(np.abs(menu).max()), 1.0), checked_features(features)
        cost_rate = cost_rate_of(fee, spread, slippage, None, leverage)
        limits: dict[str, Any] = {"max_gross": max_gross, "max_net": max_net}
        self.terms = terms_of(cost_rate, borrow_rate, cash_rate=cash_rate, impact=impact, **limits)
        self.capital, self.reward = checked_capital(initial_capital), reward

        assets = as_assets(bars, features.columns, {**checked_loading(loading), "funding": funding})
        for frame in assets.values():
            warn_of_leaks(frame)
            check_volume(frame["volume"].to_numpy(), self.terms)
        self.names, self.weights = tuple(assets), menu / len(assets)
        shared = SharedBars(assets, session, funding)
        self.timeline, self.bars = shared.times, shared.bars
        self._checksum = zlib.crc32(shared.as_saved().data)
        self._times = self.timeline.asi8.view(UNIT)
        added = standing_names(features.columns)
        self.feature_names = (*features.names, *added, "has_bar")
        self.features = np.zeros((*self.bars.shape[:2], len(self.feature_names)), np.float32)
        compared = with_standing(assets, features.columns, features.lookback)
        every = shared.timeline.first + np.arange(len(self.bars))
        for place, frame in enumerate(compared.values()):
            closes = shared.timeline.closes[place]
            standing = frame[added].to_numpy().clip(-OBSERVATION_LIMIT, OBSERVATION_LIMIT)
            latest = closes.searchsorted(every, side="right") - 1
            own = np.hstack([features._rows(frame), standing])[latest] * (latest >= 0)[:, None]
            self.features[:, place] = np.c_[own, np.isin(every, closes)]

        self.length = len(self.bars)
        if episode_length is not None:
            self.length = integer("episode_length", episode_length, 1, sys.maxsize)
        self.first = locate(self.timeline, start)
        high = [OBSERVATION_LIMIT] * len(self.feature_names) + [leverage]
        bound = np.tile(np.array(high, np.float32), len(assets))
        branches = spaces.MultiDiscrete([len(menu)] * len(assets))
        super().__init__(rows, spaces.Box(-bound, bound), branches)
        self.cursors = np.zeros((rows, 2), np.int64)  # current row, last row
        self.books = np.zeros((rows, 1 + len(assets), holding.FIELDS))

    def begin(self, row: int, rng: np.random.Generator, options: dict[str, Any]) -> None:
        first = self.first + int(rng.integers(max(len(self.bars) - self.first - self.length, 1)))
        if "start" in options:
            first = locate(self.timeline, options["start"])
        self.cursors[row] = first, min(first + self.length, len(self.bars) - 1)
        book, seen = self.books[row], self.observations[row].reshape(len(self.names), -1)
        book[:] = self.rewards[row] = seen[:, -1] = 0
        self.terminated[row] = self.truncated[row] = False
        book[:, holding.EQUITY] = book[0, holding.CASH] = self.capital
        book[1:, holding.PRICE] = self.bars[first, :, holding.CLOSE]
        seen[:, :-1] = self.features[first]

    def advance(self, actions: np.ndarray, idle: np.ndarray) -> None:
        seen = self.observations.reshape(self.rows, len(self.names), -1)
        market, state = (self.terms, self.bars, self.features), (self.cursors, self.books, seen)
        outputs = self.rewards, self.terminated, self.truncated
        multi_asset.advance(actions, idle, self.weights, *market, *state, *outputs)
        if callable(self.reward):
            for row in np.flatnonzero(~idle).tolist():
                self.rewards[row] = checked_reward(self.reward, self.info(row))

    def info(self, row: int) -> dict[str, Any]:
        info = self._figures(self.books[row])
        scalars = {key: float(info[key]) for key in _OF_ACCOUNT}
        return info | scalars | {"time": self.timeline[self.cursors[row, 0]]}

    def infos(self) -> dict[str, Any]:
        return self._figures(self.books) | {"time": self._times[self.cursors[:, 0]]}

    def identity(self) -> str:
        terms = as_saved(self.terms)[:MAINTENANCE]
        settings = np.r_[self.weights, terms, self.capital, self.length, self.first]
        return (
            f"{self.rows} x portfolio, {len(self.bars)} bars of {len(self.names)} assets, "
            f"{self.observations.shape[1]} observed values, "
            f"prices {self._checksum:08x}, settings {zlib.crc32(settings.data):08x}"
        )

    def restore(self, state: dict[str, Any]) -> None:
        check_cursors(state, self.cursors.shape, len(self.bars))
        super().restore(state | {"books": with_all_fields(state["books"])})

    @staticmethod
    def _figures(books: np.ndarray) -> dict[str, Any]:
        own = {key: books[..., 0, holding.KEYS[key]].copy() for key in _OF_ACCOUNT}
        return own | {key: books[..., 1:, holding.KEYS[key]].copy() for key in _OF_ASSETS}


class PortfolioEnv(SingleEnv[Portfolio]):
    """In branch j, action i asks that asset j be `positions[i]` times its equal share of equity.

    `bars` is what `load_assets` takes. The settings are those of `TradingEnv`, with `max_gross` and
    `max_net` in place of `max_leverage`, and no `contract`.

    Attributes:
        assets: Their names, in the order of the branches.
        feature_names: What an observation holds for each asset, before its position.
    """

    def __init__(self, bars: Any = None, **settings: Any) -> None:
        check_names(settings, Portfolio.__init__)
        super().__init__(portfolio := Portfolio(1, bars, **settings), None)
        self.assets, self.feature_names = portfolio.names, portfolio.feature_names


class PortfolioVectorEnv(BatchedEnv[Portfolio]):
    """`num_envs` copies of `PortfolioEnv` that share one copy of the bars."""

    def __init__(
        self,
        num_envs: int = 1,
        bars: Any = None,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **settings: Any,
    ) -> None:
        check_names(settings, Portfolio.__init__)
        portfolio = Portfolio(integer("num_envs", num_envs, 1, MAX_ENVS), bars, **settings)
        super().__init__(portfolio, None, autoreset_mode)
        self.assets, self.feature_names = portfolio.names, portfolio.feature_names
