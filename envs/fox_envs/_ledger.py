"""The accounts of every trading env: fills, costs, stops, borrowing, ruin and rewards.

An account is one row of floats. It changes only in `trade_bar`, which reads as the bar unfolds.
"""

import math

import numpy as np

from fox_envs._compile import compiled

# An account's fields. Those up to CASH are reported in `info`, under the names in REPORTED.
(
    EQUITY,
    POSITION,
    UNITS,
    PRICE,
    LOG_RETURN,
    FILL_PRICE,
    FILLED,
    EXIT_PRICE,
    TURNOVER,
    COST,
    TRADE_RETURN,
    TRADES_CLOSED,
    CLOSED_RETURN,
    CASH,
    ENTRY_PRICE,
    ENTRY_EQUITY,
) = range(16)
FIELDS = 16
REPORTED = (
    "equity",
    "position",
    "units",
    "price",
    "log_return",
    "fill_price",
    "filled",
    "exit_price",
    "turnover",
    "cost",
    "trade_return",
    "trades_closed",
    "closed_return",
)

# A bar's fields. YEARS is the time since the previous bar. TRADED is 0 if nothing can be filled on
# the bar, and RANGED is 0 if its high and low are not known.
OPEN, HIGH, LOW, CLOSE, YEARS, TRADED, RANGED = range(7)

# Keeping this share of equity over one bar, or less, is ruin. Its log is ruin's reward, which is
# therefore the lowest that a bar can give.
RUIN_SHARE = 1e-4
SMALLEST_EQUITY = 1e-250  # below this, floats would soon be too coarse to show a loss


@compiled
def _worth(account: np.ndarray, price: float) -> float:
    return account[CASH] + account[UNITS] * price


@compiled
def _fill(account: np.ndarray, target: float, price: float, cost_rate: float) -> bool:
    """Trade so that the holding is `target` times the equity left after costs. False if broke."""
    equity, held = _worth(account, price), account[UNITS] * price
    after_closing = equity - cost_rate * abs(held)
    if after_closing <= 0:
        return False
    side = 1.0 if target * equity > held else -1.0
    wanted = target * (equity + side * cost_rate * held) / (1 + side * cost_rate * target)
    cost = cost_rate * abs(wanted - held)

    if target * account[POSITION] <= 0:
        if account[POSITION] != 0:
            account[TRADES_CLOSED] += 1
            account[CLOSED_RETURN] += math.log(after_closing / account[ENTRY_EQUITY])
        account[ENTRY_PRICE] = price
        account[ENTRY_EQUITY] = after_closing
    account[POSITION] = target
    account[UNITS] = wanted / price
    account[CASH] = (equity - cost) * (1 - target)
    account[COST] += cost
    account[TURNOVER] += abs(wanted - held) / equity
    return True


@compiled
def _reaches(account: np.ndarray, price: float, distance: float) -> bool:
    """Whether `price` is at or past a level: a stop if `distance` < 0, a target if > 0."""
    side = np.sign(account[POSITION])
    return (price - _level(account, distance)) * side * distance >= 0 and distance != 0


@compiled
def _level(account: np.ndarray, distance: float) -> float:
    return account[ENTRY_PRICE] * (1 + np.sign(account[POSITION]) * distance)


@compiled
def _run_bar(
    account: np.ndarray, order: np.ndarray, bar: np.ndarray, cost_rate: float, borrow_rate: float
) -> bool:
    """Apply an order (target, stop distance, take-profit distance) to a bar. False if broke."""
    target, stop, take = order[0], -order[1], order[2]
    opening, units_before = bar[OPEN], account[UNITS]
    if _worth(account, opening) <= 0:
        return False
    if not bar[TRADED]:
        target, stop, take = account[POSITION], 0.0, 0.0

    # A trade that goes on, but whose level the price has gapped through, ends at the open.
    if target * account[POSITION] > 0 and (
        _reaches(account, opening, stop) or _reaches(account, opening, take)
    ):
        target, account[EXIT_PRICE] = 0.0, opening
    if target != account[POSITION] and not _fill(account, target, opening, cost_rate):
        return False
    account[FILLED] = account[UNITS] - units_before
    if target == 0:
        return True

    borrowed = max(-account[UNITS] * opening, 0.0) + max(-account[CASH], 0.0)
    interest = borrowed * borrow_rate * bar[YEARS]
    account[CASH] -= interest
    account[COST] += interest

    # The order of a bar's high and low is unknown, so the adverse one is taken to come first.
    worst, best = (bar[LOW], bar[HIGH]) if target > 0 else (bar[HIGH], bar[LOW])
    if _reaches(account, worst, stop):
        account[EXIT_PRICE] = _level(account, stop)
    elif _worth(account, worst) <= 0:
        return False
    elif _reaches(account, best, take):
        account[EXIT_PRICE] = _level(account, take)
    else:
        return True
    # Without a real range, the close is the only price past the level that is known to have traded.
    if not bar[RANGED]:
        account[EXIT_PRICE] = bar[CLOSE]
    return _fill(account, 0.0, account[EXIT_PRICE], cost_rate)


@compiled
def trade_bar(
    account: np.ndarray, order: np.ndarray, bar: np.ndarray, cost_rate: float, borrow_rate: float
) -> bool:
    """Take an account from one close to the next. Return whether it was ruined."""
    before, owed = account[EQUITY], account[TRADE_RETURN]
    account[FILLED] = account[EXIT_PRICE] = account[TURNOVER] = account[COST] = 0.0
    account[TRADES_CLOSED] = account[CLOSED_RETURN] = account[TRADE_RETURN] = 0.0
    account[FILL_PRICE], account[PRICE] = bar[OPEN], bar[CLOSE]

    solvent = _run_bar(account, order, bar, cost_rate, borrow_rate)
    equity = _worth(account, bar[CLOSE])
    if solvent and equity > max(RUIN_SHARE * before, SMALLEST_EQUITY):
        account[EQUITY], account[LOG_RETURN] = equity, math.log(equity / before)
        if account[POSITION] != 0:
            account[TRADE_RETURN] = math.log(equity / account[ENTRY_EQUITY])
        return False

    # What is held is liquidated at the price that leaves nothing.
    if account[UNITS] != 0:
        account[EXIT_PRICE] = max(-account[CASH] / account[UNITS], 0.0)
    account[TRADES_CLOSED] += account[POSITION] != 0
    account[LOG_RETURN] = math.log(RUIN_SHARE)
    account[CLOSED_RETURN] = owed + account[LOG_RETURN]
    account[EQUITY] = account[CASH] = account[UNITS] = account[POSITION] = 0.0
    return True


@compiled
def settle(
    account: np.ndarray,
    orders: np.ndarray,
    bars: np.ndarray,
    cost_rate: float,
    borrow_rate: float,
    exits_at_close: bool,
    fields: np.ndarray,
    record: np.ndarray,
) -> None:
    """Trade a bar for each order until ruin, and write the account's `fields` to `record`.

    A bar on which a position is only held, far from ruin and with no levels or interest, is marked
    here in a tenth of `trade_bar`'s time. That leaves out the logs, so it must not be the last.
    """
    order, bar = np.zeros(3), np.zeros(bars.shape[1])
    logs = (fields == LOG_RETURN) | (fields == TRADE_RETURN) | (fields == CLOSED_RETURN)
    marks = orders.shape[1] == 1 and borrow_rate == 0 and not logs.any()
    for t in range(len(orders)):
        if account[EQUITY] <= 0:
            return
        cash, units = account[CASH], account[UNITS]
        worst = cash + min(units * bars[t, LOW], units * bars[t, HIGH])
        safe = worst > max(RUIN_SHARE * account[EQUITY], SMALLEST_EQUITY)
        if marks and safe and orders[t, 0] == account[POSITION] and t < len(orders) - 1:
            account[FILLED] = account[EXIT_PRICE] = account[TURNOVER] = account[COST] = 0.0
            account[FILL_PRICE], account[PRICE] = bars[t, OPEN], bars[t, CLOSE]
            account[EQUITY], account[TRADES_CLOSED] = cash + units * bars[t, CLOSE], 0.0
        else:
            for column in range(orders.shape[1]):
                order[column] = orders[t, column]
            for column in range(len(bar)):
                bar[column] = bars[t, column]
            if exits_at_close:
                bar[RANGED] = 0.0
            trade_bar(account, order, bar, cost_rate, borrow_rate)
        for row in range(len(fields)):
            record[row, t] = account[fields[row]]


@compiled
def advance(
    actions: np.ndarray,
    idle: np.ndarray,
    orders: np.ndarray,
    terms: np.ndarray,
    bars: np.ndarray,
    features: np.ndarray,
    cursors: np.ndarray,
    accounts: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> None:
    """Step each account that is not idle by one bar, and write its outputs.

    `cursors` is (rows, 3): the current bar, the episode's last bar and the series. `terms` is the
    cost rate, the borrow rate, the share of a return paid at once, and the observations' limit.
    """
    cost_rate, borrow_rate, bar_share, limit = terms[0], terms[1], terms[2], terms[3]
    width = features.shape[1]
    for row in range(len(actions)):
        if idle[row]:
            continue
        account, t = accounts[row], cursors[row, 0] + 1
        cursors[row, 0] = t
        terminated[row] = trade_bar(account, orders[actions[row]], bars[t], cost_rate, borrow_rate)
        truncated[row] = t == cursors[row, 1]

        settled, unsettled = account[CLOSED_RETURN], account[TRADE_RETURN]
        if truncated[row] and bar_share < 1:
            settled, unsettled = settled + unsettled, 0.0
        rewards[row] = bar_share * account[LOG_RETURN] + (1 - bar_share) * settled

        for column in range(width):
            observations[row, column] = features[t, column]
        observations[row, width] = account[POSITION]
        if observations.shape[1] > width + 1:
            observations[row, width + 1] = min(max(100 * unsettled, -limit), limit)
