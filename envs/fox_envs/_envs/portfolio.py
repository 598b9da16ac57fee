"""FoxPortfolio-v0: several assets in one account, with an action branch for each."""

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
    pad_holdings,
)
from fox_envs._envs.trading_simulation import start_bar
from fox_envs._errors import EnvTypeError, EnvValueError
from fox_envs._features import Features
from fox_envs._features.cross_section import cross_sectional_names, with_standing
from fox_envs._features.peers import PEER_NAMES, with_peers
from fox_envs._leaks import warn_of_leaks
from fox_envs._ledger import holding, multi_asset
from fox_envs._ledger.bars import AlignedBars
from fox_envs._ledger.terms import MAINTENANCE, as_saved, check_volume, cost_rate_of, terms_of
from fox_envs._prices.assets import as_assets
from fox_envs._prices.load import checked_loading
from fox_envs._prices.times.parsing import UNIT

_ACCOUNT_KEYS = ("equity", "log_return", "turnover", "cost", "carry")
_ASSET_KEYS = ("position", "units", "price", "filled", "profit")


class PortfolioSimulation(Simulation):
    """The multi-asset ledger as a `Simulation`, with one book per row."""

    state_arrays = ("cursors", "books")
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
        peers: bool = False,
    ) -> None:
        if not (callable(reward) or reward == "log_return"):
            raise EnvValueError(f"reward must be 'log_return' or a function, got {reward!r}")
        if render_mode is not None:  # SB3's make_vec_env retries without it on a TypeError.
            raise EnvTypeError(f"FoxPortfolio-v0 does not render, got render_mode={render_mode!r}")
        levels = np.array([number("positions", each) for each in choices("positions", positions)])
        leverage, features = max(float(np.abs(levels).max()), 1.0), checked_features(features)
        cost_rate = cost_rate_of(fee, spread, slippage, None, leverage)
        limits: dict[str, Any] = {"max_gross": max_gross, "max_net": max_net}
        self.terms = terms_of(cost_rate, borrow_rate, cash_rate=cash_rate, impact=impact, **limits)
        self.capital, self.reward = checked_capital(initial_capital), reward

        assets = as_assets(bars, features.columns, {**checked_loading(loading), "funding": funding})
        for frame in assets.values():
            warn_of_leaks(frame)
            check_volume(frame["volume"].to_numpy(), self.terms)
        self.names, self.weights = tuple(assets), levels / len(assets)
        shared = AlignedBars(assets, session, funding)
        self.timeline, self.bars = shared.times, shared.bars
        self._checksum = zlib.crc32(shared.as_saved().data)
        self._times = self.timeline.asi8.view(UNIT)
        added = [*cross_sectional_names(features.columns), *(PEER_NAMES if peers else ())]
        self.feature_names = (*features.names, *added, "has_bar")
        self.features = np.zeros((*self.bars.shape[:2], len(self.feature_names)), np.float32)
        extended = with_standing(assets, features.columns, features.lookback)
        extended = with_peers(extended) if peers else extended
        all_rows = shared.timeline.first + np.arange(len(self.bars))
        for asset, frame in enumerate(extended.values()):
            closes = shared.timeline.closes[asset]
            cross_sectional = frame[added].to_numpy().clip(-OBSERVATION_LIMIT, OBSERVATION_LIMIT)
            latest = closes.searchsorted(all_rows, side="right") - 1
            own = (
                np.hstack([features._rows(frame), cross_sectional])[latest] * (latest >= 0)[:, None]
            )
            self.features[:, asset] = np.c_[own, np.isin(all_rows, closes)]

        self.length = len(self.bars)
        if episode_length is not None:
            self.length = integer("episode_length", episode_length, 1, sys.maxsize)
        self.first = start_bar(self.timeline, start)
        high = [OBSERVATION_LIMIT] * len(self.feature_names) + [leverage]
        bound = np.tile(np.array(high, np.float32), len(assets))
        branches = spaces.MultiDiscrete([len(levels)] * len(assets))
        super().__init__(rows, spaces.Box(-bound, bound), branches)
        self.cursors = np.zeros((rows, 2), np.int64)  # holding.ROW and holding.LAST_ROW
        self.books = np.zeros((rows, 1 + len(assets), holding.FIELDS))

    def begin(self, row: int, rng: np.random.Generator, options: dict[str, Any]) -> None:
        first = self.first + int(rng.integers(max(len(self.bars) - self.first - self.length, 1)))
        if "start" in options:
            first = start_bar(self.timeline, options["start"])
        self.cursors[row] = first, min(first + self.length, len(self.bars) - 1)
        book, observation = self.books[row], self.observations[row].reshape(len(self.names), -1)
        book[:] = self.rewards[row] = observation[:, -1] = 0
        self.terminated[row] = self.truncated[row] = False
        book[:, holding.EQUITY] = book[0, holding.CASH] = self.capital
        book[1:, holding.PRICE] = self.bars[first, :, holding.CLOSE]
        observation[:, :-1] = self.features[first]

    def advance(self, actions: np.ndarray, idle: np.ndarray) -> None:
        observation = self.observations.reshape(self.rows, len(self.names), -1)
        market, state = (
            (self.terms, self.bars, self.features),
            (self.cursors, self.books, observation),
        )
        outputs = self.rewards, self.terminated, self.truncated
        multi_asset.advance(actions, idle, self.weights, *market, *state, *outputs)
        if callable(self.reward):
            for row in np.flatnonzero(~idle).tolist():
                self.rewards[row] = checked_reward(self.reward, self.info(row))

    def info(self, row: int) -> dict[str, Any]:
        info = self._info_arrays(self.books[row])
        scalars = {key: float(info[key]) for key in _ACCOUNT_KEYS}
        return info | scalars | {"time": self.timeline[self.cursors[row, holding.ROW]]}

    def infos(self) -> dict[str, Any]:
        return self._info_arrays(self.books) | {"time": self._times[self.cursors[:, holding.ROW]]}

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
        super().restore(state | {"books": pad_holdings(state["books"])})

    @staticmethod
    def _info_arrays(books: np.ndarray) -> dict[str, Any]:
        own = {key: books[..., 0, holding.KEYS[key]].copy() for key in _ACCOUNT_KEYS}
        return own | {key: books[..., 1:, holding.KEYS[key]].copy() for key in _ASSET_KEYS}


class PortfolioEnv(SingleEnv[PortfolioSimulation]):
    """Action i in branch j targets `positions[i]` times asset j's equal share of equity.

    `bars` is what `load_assets` takes. The settings are those of `TradingEnv`, with `max_gross` and
    `max_net` in place of `max_leverage`, and no `contract`. `peers=True` adds the pair features of
    `with_peers`.

    Attributes:
        assets: Their names, in the order of the branches.
        feature_names: What an observation holds for each asset, before its position.
    """

    def __init__(self, bars: Any = None, **settings: Any) -> None:
        check_names(settings, PortfolioSimulation.__init__)
        super().__init__(portfolio := PortfolioSimulation(1, bars, **settings), None)
        self.assets, self.feature_names = portfolio.names, portfolio.feature_names


class PortfolioVectorEnv(BatchedEnv[PortfolioSimulation]):
    """`num_envs` copies of `PortfolioEnv` that share one copy of the bars."""

    def __init__(
        self,
        num_envs: int = 1,
        bars: Any = None,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **settings: Any,
    ) -> None:
        check_names(settings, PortfolioSimulation.__init__)
        portfolio = PortfolioSimulation(
            integer("num_envs", num_envs, 1, MAX_ENVS), bars, **settings
        )
        super().__init__(portfolio, None, autoreset_mode)
        self.assets, self.feature_names = portfolio.names, portfolio.feature_names
