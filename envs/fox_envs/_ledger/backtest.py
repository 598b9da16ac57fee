"""`Ledger` and `PortfolioLedger`: backtests on the envs' ledger, in one compiled call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fox_envs._arguments import number
from fox_envs._errors import EnvValueError
from fox_envs._ledger import holding, multi_asset, single_asset
from fox_envs._ledger.bars import AlignedBars, ledger_bars, payments
from fox_envs._ledger.counterfactuals import holding_gains
from fox_envs._ledger.terms import (
    DEFAULT_GAMMA,
    MULTIPLIER,
    SHAPED_BAR_SHARE,
    check_volume,
    check_whole_contracts,
    terms_of,
)


class Ledger:
    """Backtests orders on one asset's bars: `rows` of what `load_bars` returned.

    `session` and `funding` are as the envs take them.

    Attributes:
        REASONS: The names of the codes in "fill_reason" and "exit_reason".
        traded: (bars,) whether an order can fill: the bar has volume, and is within the session.
        ranged: (bars,) whether the high and low are real, so that an exit can fill at its level.
        payments: (bars,) the funding that one unit carried into the bar pays.
    """

    REASONS = holding.REASONS

    def __init__(
        self,
        bars: pd.DataFrame,
        rows: slice = slice(None),
        *,
        session: Mapping[str, Any] | None = None,
        funding: str | None = None,
    ) -> None:
        self._bars = ledger_bars(bars, rows, session, funding)
        self._bars[0, holding.DURATION] = 0.0  # An account opens at the first bar's close.
        self._lowest = self._bars[:, holding.LOW].min()
        self.traded = self._bars[:, holding.TRADABLE] > 0
        self.ranged = self._bars[:, holding.HAS_RANGE] > 0
        self.payments = payments(self._bars)

    @staticmethod
    def account(capital: float) -> np.ndarray:
        """A new account, which holds only cash."""
        account = np.zeros(holding.FIELDS)
        account[holding.EQUITY] = account[holding.CASH] = number("capital", capital, 1e-250)
        return account

    @staticmethod
    def check(**terms: Any) -> None:
        """Validate the keyword arguments of `settle`, with no backtest."""
        terms_of(**terms)

    @staticmethod
    def read(account: np.ndarray) -> dict[str, float]:
        """An account's current values, under the keys of the envs' `info`."""
        return dict(zip(holding.REPORTED, account.tolist(), strict=False))

    @staticmethod
    def rewards(
        record: Any, reward: str = "log_return", gamma: float = DEFAULT_GAMMA
    ) -> np.ndarray:
        """An env's rewards for a record from `settle`, without any end-of-episode payout."""
        if reward != "shaped":
            return np.asarray(record["log_return"])
        returns, after = np.asarray(record["log_return"]), np.asarray(record["trade_return"])
        first = np.asarray(record["closed_return"])[:1] + after[:1] - returns[:1]
        return returns + (1 - SHAPED_BAR_SHARE) * (np.r_[first, after[:-1]] - gamma * after)

    def settle(
        self,
        account: np.ndarray,
        orders: np.ndarray,
        *,
        first: int = 1,
        cost_rate: float = 0.0,
        borrow_rate: float = 0.0,
        exits_at_close: bool = False,
        keys: Sequence[str] = holding.REPORTED,
        cash_rate: float = 0.0,
        impact: float = 0.0,
        max_leverage: float | None = None,
        contract: Mapping[str, float] | None = None,
        rebalance: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """Backtest one order per bar. Returns a (bars,) array per key, which is 0 after ruin.

        Args:
            account: From `Ledger.account`. It is updated in place, so a later call can continue.
            orders: (bars,) target positions, or (bars, 3) with the distances of a stop and a
                take-profit, where 0 is none.
            first: The bar at whose open the first order is filled.
            cost_rate: Fee, spread and slippage together.
            borrow_rate: Per year.
            exits_at_close: Fill stops and take-profits at the close of the bar that touches them.
            keys: Which of the envs' `info` to return, apart from the time and the series. There are
                also "carry", and of the fill at the open and any exit after it, "fill_cost",
                "exit_cost", "fill_reason" and "exit_reason".
            cash_rate: As the envs take it, and so are `impact`, `max_leverage` and `contract`.
            rebalance: (bars,) True where to rebalance to an unchanged target.
        """
        orders = np.ascontiguousarray(orders, float)
        if orders.ndim == 0 or orders.shape[1:] not in ((), (3,)) or not np.isfinite(orders).all():
            raise EnvValueError("orders must be finite, with the shape (bars,) or (bars, 3)")
        if not 0 <= first <= len(self._bars) - len(orders):
            raise EnvValueError(
                f"{len(orders)} orders from bar {first} do not fit in {len(self._bars)} bars"
            )
        if account.shape != (holding.FIELDS,) or account.dtype != float:
            raise EnvValueError("account must come from Ledger.account(capital)")
        limits: dict[str, Any] = {"max_leverage": max_leverage, "contract": contract}
        terms = terms_of(cost_rate, borrow_rate, cash_rate=cash_rate, impact=impact, **limits)
        orders = orders[:, None] if orders.ndim == 1 else orders
        check_whole_contracts(orders[:, 0], terms)
        check_volume(self._bars[:, holding.VOLUME], terms)
        if self._lowest <= 0 and not terms[MULTIPLIER]:
            raise EnvValueError("prices at or below zero can only be traded as a contract")
        record, bars = np.zeros((len(keys), len(orders))), self._bars[first:]
        due = _mask(rebalance, orders.shape[:1])
        single_asset.backtest(
            account, orders, due, bars, terms, bool(exits_at_close), _fields(keys), record
        )
        return dict(zip(keys, record, strict=True))

    def run_policy(
        self, capital: float, policy: Callable[[int, np.ndarray], np.ndarray], **terms: Any
    ) -> None:
        """Trade to the one target of `policy(row, [current position])` at each row, until ruin."""
        account, checked, order = self.account(capital), terms_of(**terms), np.zeros(3)
        for row, bar in enumerate(self._bars):
            order[:1] = policy(row, account[[holding.POSITION]])
            if single_asset.trade_bar(account, order, False, bar, checked):
                return

    def gains(self, position: float, capital: float, **terms: Any) -> tuple[np.ndarray, np.ndarray]:
        """The tradable bars, and the return on `position` from each fill to the next.

        Returns are fractions of `capital`, before trading costs. `terms` are as for `settle`.
        """
        held = np.array([position])
        fills, _, gains = holding_gains(self._bars, held, terms_of(**terms), capital)
        return fills, gains[:, 0]


class PortfolioLedger:
    """Backtests target weights on several assets in one account.

    Args:
        assets: What `load_assets` returned.
        rows: Each asset's bars to use. By default, all.

    Attributes:
        timeline: The union of the assets' bar starts, from the last before any asset can trade.
        payments: (times, assets), the funding that a unit pays.
        stamped_at_close: The assets whose timestamps may be bar closes. They fill at the close.
    """

    def __init__(
        self,
        assets: Mapping[str, pd.DataFrame],
        rows: Sequence[slice] | None = None,
        *,
        session: Mapping[str, Any] | None = None,
        funding: str | None = None,
    ) -> None:
        if any(bars["low"].min() <= 0 for bars in assets.values()):
            raise EnvValueError("a portfolio's prices must be above zero")
        shared = AlignedBars(assets, session, funding, rows)
        self.timeline, self._bars, self.payments = shared.times, shared.bars, payments(shared.bars)
        self.stamped_at_close = shared.stamped_at_close

    def settle(
        self,
        capital: float,
        targets: np.ndarray,
        *,
        keys: Sequence[str] = ("equity", "position", "units", "filled", "cost", "carry", "profit"),
        rebalance: np.ndarray | None = None,
        **terms: Any,
    ) -> dict[str, np.ndarray]:
        """Backtest `targets`. Returns (times, 1 + assets) per key: the account, then each asset.

        Args:
            capital: The opening equity.
            targets: (times, assets) shares of equity, each filled at the open of a bar that starts
                then. The fill is recorded at the time in which that bar closes.
            keys: As `Ledger.settle` takes them, and "profit", an asset's cumulative net profit.
            rebalance: (times, assets) True where to rebalance to an unchanged target.
            terms: `cost_rate`, `borrow_rate`, `cash_rate`, `impact`, `max_gross` and `max_net`.
        """
        targets = np.require(targets, float, ["C", "W"])
        if targets.shape != self._bars.shape[:2] or not np.isfinite(targets).all():
            raise EnvValueError(f"targets must be finite, with the shape {self._bars.shape[:2]}")
        (book, checked), due = self._new_book(capital, terms), _mask(rebalance, targets.shape)
        record = np.zeros((len(book), len(keys), len(targets)))
        multi_asset.backtest(book, targets, due, self._bars, checked, _fields(keys), record)
        return {key: record[:, field].T for field, key in enumerate(keys)}

    def run_policy(
        self, capital: float, policy: Callable[[int, np.ndarray], np.ndarray], **terms: Any
    ) -> None:
        """Trade to the weights `policy(row, current weights)` at each row, until ruin."""
        book, checked = self._new_book(capital, terms)
        targets, due = np.zeros(len(book) - 1), np.zeros(len(book) - 1, bool)
        for row, bars in enumerate(self._bars):
            targets[:] = policy(row, book[1:, holding.POSITION])
            if multi_asset.trade_bars(book, targets, due, bars, checked):
                return

    def _new_book(self, capital: float, terms: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """A book that holds only cash, and the checked terms."""
        checked = terms_of(**terms, contract=None)
        for volume in self._bars[:, :, holding.VOLUME].T:
            check_volume(volume, checked)
        book = np.zeros((1 + self._bars.shape[1], holding.FIELDS))
        book[0] = Ledger.account(capital)
        return book, checked

    @staticmethod
    def apply_limits(weights: np.ndarray, **limits: float | None) -> np.ndarray:
        """Scale `weights` to satisfy `max_gross` and `max_net`."""
        terms: dict[str, Any] = dict(limits)
        scaled = np.array(weights, float)
        multi_asset.scale_to_limits(scaled, np.ones(len(scaled), bool), terms_of(**terms))
        return scaled


def _mask(rebalance: Any, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, bool) if rebalance is None else np.require(rebalance, bool, ["C", "W"])
    if mask.shape != shape:
        raise EnvValueError(f"rebalance must have the shape {shape}, got {mask.shape}")
    return mask


def _fields(keys: Sequence[str]) -> np.ndarray:
    if unknown := set(keys) - holding.KEYS.keys():
        raise EnvValueError(f"keys can be {', '.join(holding.KEYS)}, got {unknown}")
    return np.array([holding.KEYS[key] for key in keys], np.int64)
