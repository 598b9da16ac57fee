"""The array layouts of a holding and a bar, and the kernels that both ledgers share.

A holding is the state of one asset's position. Holdings and bars are float64 rows, indexed by the
constants below.
"""

import math

import numpy as np

from fox_envs._compile import in_place
from fox_envs._ledger.terms import BORROW_RATE, CASH_RATE, COST_RATE, IMPACT, MULTIPLIER

# A holding's fields. Those before CASH are reported in `info`. Saved states depend on this order.
EQUITY, POSITION, UNITS, PRICE, LOG_RETURN, FILL_PRICE, FILLED, EXIT_PRICE = range(8)
TURNOVER, COST, TRADE_RETURN, TRADES_CLOSED, CLOSED_RETURN = range(8, 13)
CASH, ENTRY_PRICE, ENTRY_EQUITY = range(13, 16)
# RELEASED is the equity just after closing the old position at the open. In a portfolio it is the
# asset's cumulative PROFIT at that point, and TARGET is its target weight before limits.
CARRY, FILL_COST, EXIT_COST, FILL_REASON, EXIT_REASON, RELEASED, PROFIT, TARGET = range(16, 24)
# In a portfolio, PENDING is 1 while an order awaits its price, and ORDER_VALUE is its target value.
PENDING, ORDER_VALUE, FIELDS = range(24, 27)
REPORTED = (
    *("equity", "position", "units", "price", "log_return", "fill_price", "filled", "exit_price"),
    *("turnover", "cost", "trade_return", "trades_closed", "closed_return"),
)
_DETAILS = ("carry", "fill_cost", "exit_cost", "fill_reason", "exit_reason", "released", "profit")
KEYS = dict(zip(REPORTED, range(CASH), strict=True)) | dict(
    zip(_DETAILS, range(CARRY, TARGET), strict=True), pending=PENDING
)
REASONS = (
    *("signal", "gap through level", "stop or target", "liquidation", "session close", "limit"),
    "delisting",
)
SIGNAL, GAP, LEVEL, LIQUIDATION, SESSION, LIMITED, DELISTING = range(len(REASONS))

# A bar's fields. TRADABLE is 0 if no order can fill, HAS_RANGE is 0 if the high and low are
# synthetic, and FLATTEN is 1 if positions are closed at its close. SPACING is the time in years
# since the previous bar's start.
OPEN, HIGH, LOW, CLOSE, SPACING, TRADABLE, HAS_RANGE, VOLUME, FUNDING, FLATTEN = range(10)
# In years: from the previous bar's close to this one's start, and from its start to its close.
BREAK, DURATION, BAR_FIELDS = range(10, 13)
# A portfolio's bars have four more. OPENING is 1 in the row where a tradable bar starts. DEFERRED
# is 1 there, and where it closes, if orders are sized before its open is known. STALE is 1 while a
# bar is still open at the row's end, and DELISTED in the row after an asset's last close.
OPENING, DEFERRED, STALE, DELISTED, ALIGNED_BAR_FIELDS = range(BAR_FIELDS, BAR_FIELDS + 5)

# An env's cursor: the episode's current and last rows of the bars, and the number of its series.
ROW, LAST_ROW, SERIES = range(3)

# An account is ruined if one bar leaves at most this share of its equity. The log of it is the
# reward for ruin, and so the lowest reward.
RUIN_SHARE = 1e-4
SMALLEST_EQUITY = 1e-250  # below this, floats would soon be too coarse to show a loss


@in_place
def begin_bar(row: np.ndarray, bar: np.ndarray) -> None:
    """Reset the per-bar fields, and compute the funding, which is due before any fill."""
    row[FILLED] = row[EXIT_PRICE] = row[TURNOVER] = row[COST] = row[FILL_COST] = 0.0
    row[EXIT_COST] = row[FILL_REASON] = row[EXIT_REASON] = 0.0
    row[TRADES_CLOSED] = row[CLOSED_RETURN] = row[TRADE_RETURN] = 0.0
    row[FILL_PRICE], row[PRICE] = bar[OPEN], bar[CLOSE]
    row[CARRY] = 0.0 - row[UNITS] * abs(bar[OPEN]) * bar[FUNDING]


@in_place
def cost_rate(units: float, volume: float, target: float, terms: np.ndarray) -> float:
    """An order's cost as a fraction of its value, with square-root market impact.

    Impact is capped so that the cost of reaching `target` stays below the equity.
    """
    if terms[IMPACT] == 0:
        return terms[COST_RATE]
    share = abs(units) / (terms[MULTIPLIER] or 1.0) / volume if volume > 0 else 1.0
    cap = (1 / max(abs(target), 1.0) - terms[COST_RATE]) / 2
    return terms[COST_RATE] + min(terms[IMPACT] * math.sqrt(share), cap)


@in_place
def financing(cash: float, shorts: float, years: float, terms: np.ndarray) -> tuple[float, float]:
    """The interest paid on shorts and debt, and that earned on cash other than short proceeds.

    Longs beyond the equity cost at least the cash rate, whether debt or short proceeds fund them.
    """
    paid = (shorts + max(-cash, 0.0)) * terms[BORROW_RATE]
    paid += max(shorts - cash, 0.0) * max(terms[CASH_RATE] - terms[BORROW_RATE], 0.0)
    return paid * years, max(cash - shorts, 0.0) * terms[CASH_RATE] * years


@in_place
def survives(before: float, equity: float) -> bool:
    return equity > max(RUIN_SHARE * before, SMALLEST_EQUITY)
