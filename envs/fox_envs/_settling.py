"""The envs' ledger without an env: any orders, settled in one compiled call."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fox_envs import _holding, _ledger, _shared_ledger
from fox_envs._arguments import number
from fox_envs._bars import ledger_bars, shared_bars
from fox_envs._counterfactuals import holding_gains
from fox_envs._errors import InvalidInputError
from fox_envs._simulation import SHAPED_BAR_SHARE
from fox_envs._terms import MULTIPLIER, check_volume, check_whole, terms_of


class Ledger:
    """The bars on which orders can be settled: `rows` of what `load_bars` returned.

    `session` and `funding` are as the envs take them.

    Attributes:
        REASONS: What the keys "fill_reason" and "exit_reason" count.
        traded: For each bar, whether a fill is possible: it has volume, and is within the session.
        ranged: For each bar, whether its high and low can place a stop or take-profit.
    """

    REASONS = _holding.REASONS

    def __init__(
        self,
        bars: pd.DataFrame,
        rows: slice = slice(None),
        *,
        session: Mapping[str, Any] | None = None,
        funding: str | None = None,
    ) -> None:
        self._bars = ledger_bars(bars, rows, session, funding)
        self._lowest = self._bars[:, _holding.LOW].min()
        self.traded = self._bars[:, _holding.TRADED] > 0
        self.ranged = self._bars[:, _holding.RANGED] > 0

    @staticmethod
    def account(capital: float) -> np.ndarray:
        """A new account, which holds only cash."""
        account = np.zeros(_holding.FIELDS)
        account[_holding.EQUITY] = account[_holding.CASH] = number("capital", capital, 1e-250)
        return account

    @staticmethod
    def check(**terms: Any) -> None:
        """Refuse any of the terms of `settle` that it would refuse."""
        terms_of(**terms)

    @staticmethod
    def read(account: np.ndarray) -> dict[str, float]:
        """An account as it stands, by the keys of the envs' `info`."""
        return dict(zip(_holding.REPORTED, account.tolist(), strict=False))

    @staticmethod
    def rewards(record: Any, reward: str = "log_return") -> np.ndarray:
        """What an env with that `reward` pays, short of its episode's end, for a settled record."""
        share = SHAPED_BAR_SHARE if reward == "shaped" else 1.0
        return np.asarray(share * record["log_return"] + (1 - share) * record["closed_return"])

    def settle(
        self,
        account: np.ndarray,
        orders: np.ndarray,
        *,
        first: int = 1,
        cost_rate: float = 0.0,
        borrow_rate: float = 0.0,
        exits_at_close: bool = False,
        keys: Sequence[str] = _holding.REPORTED,
        cash_rate: float = 0.0,
        impact: float = 0.0,
        max_leverage: float | None = None,
        contract: Mapping[str, float] | None = None,
    ) -> dict[str, np.ndarray]:
        """Take `account` through a bar for each order. After ruin, every value is 0.

        Args:
            account: From `Ledger.account`. It is changed in place, so a later call can go on.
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
        """
        orders = np.ascontiguousarray(orders, float)
        if orders.ndim == 0 or orders.shape[1:] not in ((), (3,)) or not np.isfinite(orders).all():
            raise InvalidInputError("orders must be finite, with the shape (bars,) or (bars, 3)")
        if not 0 <= first <= len(self._bars) - len(orders):
            raise InvalidInputError(
                f"{len(orders)} orders from bar {first} do not fit in {len(self._bars)} bars"
            )
        if account.shape != (_holding.FIELDS,) or account.dtype != float:
            raise InvalidInputError("account must come from Ledger.account(capital)")
        limits: dict[str, Any] = {"max_leverage": max_leverage, "contract": contract}
        terms = terms_of(cost_rate, borrow_rate, cash_rate=cash_rate, impact=impact, **limits)
        orders = orders[:, None] if orders.ndim == 1 else orders
        check_whole(orders[:, 0], terms)
        check_volume(self._bars[:, _holding.VOLUME], terms)
        if self._lowest <= 0 and not terms[MULTIPLIER]:
            raise InvalidInputError("prices at or below zero can only be traded as a contract")
        record, bars = np.zeros((len(keys), len(orders))), self._bars[first:]
        _ledger.settle(account, orders, bars, terms, bool(exits_at_close), _fields(keys), record)
        return dict(zip(keys, record, strict=True))

    def gains(self, position: float, capital: float, **terms: Any) -> tuple[np.ndarray, np.ndarray]:
        """The bars with a fill, and what `position` gains from each to the next, before its cost.

        A gain is a share of equity, which is `capital`. The keywords are the terms of `settle`.
        """
        fills, gains = holding_gains(self._bars, np.array([position]), terms_of(**terms), capital)
        return fills, gains[:, 0]


class PortfolioLedger:
    """The bars of several assets, on which one account's targets can be settled.

    Args:
        assets: What `load_assets` returned.
        rows: Each asset's bars to use. By default, all.

    Attributes:
        timeline: Every time at which some asset has a bar, from the last before any can trade.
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
            raise InvalidInputError("a portfolio's prices must be above zero")
        self.timeline, self._bars = shared_bars(list(assets.values()), session, funding, rows)

    def settle(
        self,
        capital: float,
        targets: np.ndarray,
        *,
        keys: Sequence[str] = ("equity", "position", "units", "filled", "cost", "carry", "profit"),
        **terms: Any,
    ) -> dict[str, np.ndarray]:
        """Each key as (times, 1 + assets): the account's own figure, and then each asset's.

        Args:
            capital: The opening equity.
            targets: (times, assets) shares of equity, each filled at its own time's open.
            keys: As `Ledger.settle` takes them, and "profit", an asset's so far after its costs.
            terms: `cost_rate`, `borrow_rate`, `cash_rate`, `impact`, `max_gross` and `max_net`.
        """
        targets = np.ascontiguousarray(targets, float)
        if targets.shape != self._bars.shape[:2] or not np.isfinite(targets).all():
            raise InvalidInputError(
                f"targets must be finite, with the shape {self._bars.shape[:2]}"
            )
        checked = terms_of(**terms, contract=None)
        for volume in self._bars[:, :, _holding.VOLUME].T:
            check_volume(volume, checked)
        book = np.zeros((1 + targets.shape[1], _holding.FIELDS))
        book[0] = Ledger.account(capital)
        record = np.zeros((len(book), len(keys), len(targets)))
        _shared_ledger.settle(book, targets, self._bars, checked, _fields(keys), record)
        return {key: record[:, place].T for place, key in enumerate(keys)}

    @staticmethod
    def limited(weights: np.ndarray, **limits: float | None) -> np.ndarray:
        """Weights as `max_gross` and `max_net` would scale them."""
        terms: dict[str, Any] = dict(limits)
        scaled = np.array(weights, float)
        _shared_ledger.limit(scaled, np.ones(len(scaled), bool), terms_of(**terms))
        return scaled


def _fields(keys: Sequence[str]) -> np.ndarray:
    if unknown := set(keys) - _holding.KEYS.keys():
        raise InvalidInputError(f"keys can be {', '.join(_holding.KEYS)}, got {unknown}")
    return np.array([_holding.KEYS[key] for key in keys], np.int64)
