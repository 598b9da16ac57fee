"""What the ledger does to one holding, be it an account's only one or one of a portfolio's.

A holding is a row of floats, and so is a bar.
"""

import math

import numpy as np

from fox_envs._compile import in_place
from fox_envs._ledger.terms import BORROW_RATE, CASH_RATE, COST_RATE, IMPACT, MULTIPLIER

# Those up to CASH are reported in `info`. An env's saved state has them in this order.
EQUITY, POSITION, UNITS, PRICE, LOG_RETURN, FILL_PRICE, FILLED, EXIT_PRICE = range(8)
TURNOVER, COST, TRADE_RETURN, TRADES_CLOSED, CLOSED_RETURN = range(8, 13)
CASH, ENTRY_PRICE, ENTRY_EQUITY = range(13, 16)
# RELEASED is what a trade that ended at the open left. In a portfolio that is the asset's PROFIT
# so far, and ASKED is its target before any limit.
CARRY, FILL_COST, EXIT_COST, FILL_REASON, EXIT_REASON, RELEASED, PROFIT, ASKED = range(16, 24)
# In a portfolio, PENDING is 1 while an order awaits its price, and ORDERED is the value it is for.
PENDING, ORDERED, FIELDS = range(24, 27)
REPORTED = (
    *("equity", "position", "units", "price", "log_return", "fill_price", "filled", "exit_price"),
    *("turnover", "cost", "trade_return", "trades_closed", "closed_return"),
)
_DETAILS = ("carry", "fill_cost", "exit_cost", "fill_reason", "exit_reason", "released", "profit")
KEYS = dict(zip(REPORTED, range(CASH), strict=True)) | dict(
    zip(_DETAILS, range(CARRY, ASKED), strict=True), pending=PENDING
)
REASONS = (
    *("signal", "gap through level", "stop or target", "liquidation", "session close", "limit"),
    "delisting",
)
SIGNAL, GAP, LEVEL, LIQUIDATION, SESSION, LIMITED, DELISTING = range(len(REASONS))

# A bar's fields. TRADED is 0 if nothing can be filled on the bar, RANGED is 0 if its high and low
# are not known, and CLOSING is 1 if its session ends flat.
OPEN, HIGH, LOW, CLOSE, SPACING, TRADED, RANGED, VOLUME, FUNDING, CLOSING = range(10)
# In years, as is SPACING, the time since the previous bar's start: the break since that bar's
# close, and the time from this one's start to its close.
BREAK, DURATION, BAR_FIELDS = range(10, 13)
# In a portfolio, OPENING is 1 in the row in which a bar that can be traded starts. DEFERRED is 1
# there, and in the row in which it closes, if its open is not known as orders are sized. STALE is
# 1 in the rows that a bar outlasts, and DELISTED in the row after an asset's last close.
OPENING, DEFERRED, STALE, DELISTED, SHARED_BAR_FIELDS = range(BAR_FIELDS, BAR_FIELDS + 5)

# Keeping this share of equity over one bar, or less, is ruin. Its log is ruin's reward, which is
# therefore the lowest that a bar can give.
RUIN_SHARE = 1e-4
SMALLEST_EQUITY = 1e-250  # below this, floats would soon be too coarse to show a loss


@in_place
def begin_bar(row: np.ndarray, bar: np.ndarray) -> None:
    """Clear the last bar's flows, and note the funding, which comes before any fill."""
    row[FILLED] = row[EXIT_PRICE] = row[TURNOVER] = row[COST] = row[FILL_COST] = 0.0
    row[EXIT_COST] = row[FILL_REASON] = row[EXIT_REASON] = 0.0
    row[TRADES_CLOSED] = row[CLOSED_RETURN] = row[TRADE_RETURN] = 0.0
    row[FILL_PRICE], row[PRICE] = bar[OPEN], bar[CLOSE]
    row[CARRY] = 0.0 - row[UNITS] * abs(bar[OPEN]) * bar[FUNDING]


@in_place
def cost_rate(units: float, volume: float, target: float, terms: np.ndarray) -> float:
    """Of an order's value. Impact stops short of costs that no equity could pay for `target`."""
    if terms[IMPACT] == 0:
        return terms[COST_RATE]
    share = abs(units) / (terms[MULTIPLIER] or 1.0) / volume if volume > 0 else 1.0
    room = (1 / max(abs(target), 1.0) - terms[COST_RATE]) / 2
    return terms[COST_RATE] + min(terms[IMPACT] * math.sqrt(share), room)


@in_place
def financing(cash: float, shorts: float, years: float, terms: np.ndarray) -> tuple[float, float]:
    """Interest paid on shorts and debt, and earned on the cash that is no short's proceeds.

    Whatever finances longs beyond the equity, be it debt or those proceeds, costs the cash rate
    if that is the higher.
    """
    paid = (shorts + max(-cash, 0.0)) * terms[BORROW_RATE]
    paid += max(shorts - cash, 0.0) * max(terms[CASH_RATE] - terms[BORROW_RATE], 0.0)
    return paid * years, max(cash - shorts, 0.0) * terms[CASH_RATE] * years


@in_place
def survives(before: float, equity: float) -> bool:
    return equity > max(RUIN_SHARE * before, SMALLEST_EQUITY)
