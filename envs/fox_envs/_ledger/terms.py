"""An account's trading terms (costs, rates, limits, contract), validated into one array."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fox_envs._arguments import OBSERVATION_LIMIT, number
from fox_envs._errors import EnvTypeError, EnvValueError

# The share of each bar's return that the shaped reward pays at once. The rest is paid when the
# trade closes or the episode ends, and meanwhile earns interest at `1 - gamma`. The shaping is then
# potential-based (Ng et al. 1999), and leaves the optimal policy under that discount unchanged.
SHAPED_BAR_SHARE, DEFAULT_GAMMA = 0.1, 0.99
# The array's fields. BAR_SHARE is 1 or SHAPED_BAR_SHARE, and CLIP bounds the observations. From
# CASH_RATE on, 0 means unused: with no MULTIPLIER, a position is a multiple of equity. The
# exception is MAX_NET, where 0 is market-neutral and infinity is unused.
COST_RATE, BORROW_RATE, BAR_SHARE, CLIP, CASH_RATE, IMPACT, MAX_GROSS, MAX_NET = range(8)
MULTIPLIER, TICK, COMMISSION, MARGIN, MAINTENANCE = range(8, 13)
CONTRACT = ("multiplier", "tick", "commission", "margin", "maintenance")
DEFAULT_FEE = 5e-4
MAX_CONTRACTS = 1_000_000_000


def terms_of(
    cost_rate: float = 0.0,
    borrow_rate: float = 0.0,
    *,
    bar_share: float = 1.0,
    cash_rate: float = 0.0,
    impact: float = 0.0,
    max_leverage: float | None = None,
    max_gross: float | None = None,
    max_net: float | None = None,
    contract: Mapping[str, float] | None = None,
) -> np.ndarray:
    """Validate the terms, and return them as the float64 array that the kernels read."""
    gross = _limit("max_leverage", max_leverage) or _limit("max_gross", max_gross)
    net = math.inf if max_net is None else number("max_net", max_net, 0)
    rates = number("cost_rate", cost_rate, 0, 1), number("borrow_rate", borrow_rate, 0)
    carry = number("cash_rate", cash_rate, -1, 1), number("impact", impact, 0, 1)
    return np.array(
        [*rates, bar_share, OBSERVATION_LIMIT, *carry, gross, net, *_contract_terms(contract)]
    )


def as_saved(terms: np.ndarray) -> np.ndarray:
    """The terms for a saved state's checksum, which encodes every unused one as 0."""
    saved = terms.copy()
    saved[MAX_NET] = 0.0 if terms[MAX_NET] == math.inf else max(terms[MAX_NET], 1e-300)
    return saved


def cost_rate_of(
    fee: float | None, spread: float, slippage: float, contract: Any, leverage: float
) -> float:
    """Fee, spread and slippage summed. A contract's commission replaces the default fee."""
    if fee is None:
        fee = 0.0 if isinstance(contract, Mapping) and "commission" in contract else DEFAULT_FEE
    costs = {"fee": fee, "spread": spread, "slippage": slippage}
    cost_rate = sum(number(name, value, 0) for name, value in costs.items())
    if cost_rate * (1 if contract else leverage) >= 1:
        raise EnvValueError(
            f"fee + spread + slippage is {cost_rate:g}, so one trade would take all equity: "
            "costs are fractions of traded value (5 basis points are 5e-4)"
        )
    return cost_rate


def check_whole_contracts(targets: np.ndarray, terms: np.ndarray) -> None:
    if not terms[MULTIPLIER]:
        return
    if (invalid := (targets % 1 != 0) | (np.abs(targets) > MAX_CONTRACTS)).any():
        raise EnvValueError(
            f"with a contract, a position is a whole number of contracts, at most "
            f"{MAX_CONTRACTS:,}, and not {targets[invalid][0]:g}: round the positions or sizes"
        )


def check_volume(volume: np.ndarray, terms: np.ndarray) -> None:
    if terms[IMPACT] and not volume.any():
        raise EnvValueError("impact needs bars with a volume: give some, or use slippage")


def _limit(name: str, value: Any) -> float:
    if value is not None and number(name, value) <= 0:
        raise EnvValueError(f"{name} must be above 0, or None for no limit, got {value!r}")
    return float(value or 0)


def _contract_terms(contract: Any) -> list[float]:
    if not isinstance(contract, Mapping | None):
        raise EnvTypeError(f'contract must be a dict like {{"multiplier": 50}}: {contract!r}')
    if not contract:
        return [0.0] * len(CONTRACT)
    if unknown := [key for key in contract if key not in CONTRACT]:
        raise EnvValueError(f"contract has {unknown[0]!r}, but takes {', '.join(CONTRACT)}")
    given = {"multiplier": 1} | {key: value for key, value in contract.items() if value is not None}
    _limit("the contract's multiplier", given["multiplier"])
    sizes = {key: number(f"the contract's {key}", given.get(key, 0), 0) for key in CONTRACT}
    if "maintenance" in given and not 0 < sizes["maintenance"] <= sizes["margin"]:
        raise EnvValueError(
            f"the contract's maintenance margin must be above 0 and at most its initial margin, "
            f"{sizes['margin']:g}, got {sizes['maintenance']:g}: give both margin and maintenance"
        )
    return list(sizes.values())
