"""The envs' ledger without an env: any orders, settled in one compiled call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fox_envs import _ledger
from fox_envs._arguments import number
from fox_envs._bars import ledger_bars
from fox_envs._errors import InvalidInputError
from fox_envs._simulation import SHAPED_BAR_SHARE


class Ledger:
    """The bars on which orders can be settled: `rows` of what `load_bars` returned.

    Attributes:
        traded: For each bar, whether it has the volume that a fill needs.
        ranged: For each bar, whether its high and low can place a stop or take-profit.
    """

    def __init__(self, bars: pd.DataFrame, rows: slice = slice(None)) -> None:
        self._bars = ledger_bars(bars, rows)
        self.traded = self._bars[:, _ledger.TRADED] > 0
        self.ranged = self._bars[:, _ledger.RANGED] > 0

    @staticmethod
    def account(capital: float) -> np.ndarray:
        """A new account, which holds only cash."""
        account = np.zeros(_ledger.FIELDS)
        account[_ledger.EQUITY] = account[_ledger.CASH] = number("capital", capital, 1e-250)
        return account

    @staticmethod
    def read(account: np.ndarray) -> dict[str, float]:
        """An account as it stands, by the keys of the envs' `info`."""
        return dict(zip(_ledger.REPORTED, account.tolist(), strict=False))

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
        keys: Sequence[str] = _ledger.REPORTED,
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
            keys: Which of the envs' `info` to return, apart from the time and the series.
        """
        orders = np.ascontiguousarray(orders, float)
        if orders.ndim == 0 or orders.shape[1:] not in ((), (3,)) or not np.isfinite(orders).all():
            raise InvalidInputError("orders must be finite, with the shape (bars,) or (bars, 3)")
        if not 0 <= first <= len(self._bars) - len(orders):
            raise InvalidInputError(
                f"{len(orders)} orders from bar {first} do not fit in {len(self._bars)} bars"
            )
        if account.shape != (_ledger.FIELDS,) or account.dtype != float:
            raise InvalidInputError("account must come from Ledger.account(capital)")
        if unknown := set(keys) - set(_ledger.REPORTED):
            raise InvalidInputError(f"keys can be {', '.join(_ledger.REPORTED)}, got {unknown}")
        record = np.zeros((len(keys), len(orders)))
        _ledger.settle(
            account,
            orders[:, None] if orders.ndim == 1 else orders,
            self._bars[first:],
            number("cost_rate", cost_rate, 0, 1),
            number("borrow_rate", borrow_rate, 0),
            bool(exits_at_close),
            np.array([_ledger.REPORTED.index(key) for key in keys], np.int64),
            record,
        )
        return dict(zip(keys, record, strict=True))
