"""The multi-asset ledger: one account whose targets are weights, as fractions of its equity.

A book is (1 + assets, fields): the account's row, then one leg per asset. Its bars are (assets,
fields), one row of `AlignedBars`. An order is sized in the row where its bar starts, and booked at
that bar's open price in the row where it closes. In between it is *pending*, and none of the bar's
prices is used.
"""

import math

import numpy as np

from fox_envs._compile import compiled, in_place
from fox_envs._ledger.holding import (
    BREAK,
    CARRY,
    CASH,
    CLOSE,
    COST,
    DEFERRED,
    DELISTED,
    DELISTING,
    DURATION,
    EQUITY,
    EXIT_COST,
    EXIT_PRICE,
    EXIT_REASON,
    FILL_COST,
    FILL_REASON,
    FILLED,
    FLATTEN,
    HIGH,
    LAST_ROW,
    LIMITED,
    LIQUIDATION,
    LOG_RETURN,
    LOW,
    OPEN,
    OPENING,
    ORDER_VALUE,
    PENDING,
    POSITION,
    PRICE,
    PROFIT,
    RELEASED,
    ROW,
    RUIN_SHARE,
    SESSION,
    SIGNAL,
    STALE,
    TARGET,
    TRADABLE,
    TURNOVER,
    UNITS,
    VOLUME,
    begin_bar,
    cost_rate,
    financing,
    survives,
)
from fox_envs._ledger.terms import BORROW_RATE, CASH_RATE, COST_RATE, MAX_GROSS, MAX_NET

_SLACK = 1e-12
# A leg with a stale price may be a hedge, so the ruin check credits it with this return.
_STALE_GAIN = 0.5


@compiled
def scale_to_limits(weights: np.ndarray, free: np.ndarray, terms: np.ndarray) -> bool:
    """Scale the `free` weights in place: the larger side to the net limit, then all to the gross.

    Returns whether a limit was exceeded.
    """
    longs = shorts = fixed_net = fixed_gross = 0.0
    for i in range(len(weights)):
        if free[i]:
            longs, shorts = longs + max(weights[i], 0.0), shorts + max(-weights[i], 0.0)
        else:
            fixed_net, fixed_gross = fixed_net + weights[i], fixed_gross + abs(weights[i])
    net, long_share, short_share = fixed_net + longs - shorts, 1.0, 1.0
    exceeded = abs(net) > terms[MAX_NET] + _SLACK
    if exceeded and net > 0 and longs:
        long_share = max(terms[MAX_NET] - fixed_net + shorts, 0.0) / longs
    elif exceeded and net < 0 and shorts:
        short_share = max(terms[MAX_NET] + fixed_net + longs, 0.0) / shorts
    gross, share = long_share * longs + short_share * shorts, 1.0
    if terms[MAX_GROSS] and fixed_gross + gross > terms[MAX_GROSS] + _SLACK:
        exceeded, share = True, max(terms[MAX_GROSS] - fixed_gross, 0.0) / max(gross, 1e-300)
    for i in range(len(weights)):
        if free[i]:
            weights[i] *= share * (long_share if weights[i] > 0 else short_share)
            if abs(weights[i]) < _SLACK:
                weights[i] = 0.0
    return exceeded


@in_place
def _value(leg: np.ndarray, price: float) -> float:
    return leg[ORDER_VALUE] if leg[PENDING] else leg[UNITS] * price


@compiled
def _plan_trades(
    legs: np.ndarray,
    targets: np.ndarray,
    rebalance: np.ndarray,
    bars: np.ndarray,
    held: np.ndarray,
    terms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The new weights, and a mask of the assets to trade, given the current weights `held`.

    An asset trades if its target has changed or `rebalance` is set, and then so does any that a
    limit had cut. If a limit is exceeded, every tradable asset trades to its scaled target.
    """
    free, changed = bars[:, OPENING] > 0, False
    weights, moves = held.copy(), np.zeros(len(legs), np.bool_)
    for i in range(len(legs)):
        changed |= free[i] and (rebalance[i] or targets[i] != legs[i, TARGET])
        changed |= bars[i, DELISTED] > 0
    for i in range(len(legs)):
        drifted = rebalance[i] and abs(held[i] - targets[i]) > _SLACK
        moves[i] = changed and free[i] and (drifted or targets[i] != legs[i, POSITION])
        if moves[i]:
            weights[i] = targets[i]
    if terms[MAX_GROSS] or terms[MAX_NET] < math.inf:
        fitted = np.where(free, targets, held)
        is_cut = scale_to_limits(fitted, free, terms)
        if (changed and is_cut) or scale_to_limits(weights.copy(), moves, terms):
            return fitted, free
    return weights, moves


@compiled
def _size_orders(
    book: np.ndarray,
    targets: np.ndarray,
    rebalance: np.ndarray,
    bars: np.ndarray,
    prices: np.ndarray,
    rates: np.ndarray,
    terms: np.ndarray,
) -> bool:
    """Size orders so that each weight is of the equity after costs. False if insolvent.

    `prices` are the latest known. Each order's cost rate is written to `rates`.
    """
    legs, held, equity = book[1:], np.empty(len(prices)), book[0, CASH]
    for i in range(len(legs)):
        equity += legs[i, UNITS] * prices[i]
    if not equity > 0:
        return False
    for i in range(len(legs)):
        held[i] = _value(legs[i], prices[i]) / equity
    weights, moves = _plan_trades(legs, targets, rebalance, bars, held, terms)
    gross, net_equity = 0.0, equity
    for i in range(len(legs)):
        gross += abs(weights[i]) * moves[i]
    for i in range(len(legs)):
        if moves[i] and bars[i, DEFERRED]:
            rates[i] = terms[COST_RATE]
        elif moves[i]:
            order = weights[i] * equity / prices[i] - legs[i, UNITS]
            rates[i] = cost_rate(order, bars[i, VOLUME], gross, terms)
    # Fixed-point iteration for the equity after costs, which is linear given each order's side.
    for _ in range(50):
        numerator, denominator = equity, 1.0
        for i in range(len(legs)):
            value = legs[i, UNITS] * prices[i]
            side = rates[i] if weights[i] * net_equity > value else -rates[i]
            numerator, denominator = numerator + side * value, denominator + side * weights[i]
        if numerator / denominator == net_equity:
            break
        net_equity = numerator / denominator
    if not net_equity > 0:
        return False
    for i in range(len(legs)):
        leg = legs[i]
        if moves[i]:
            is_signal = rebalance[i] or targets[i] != leg[TARGET]
            leg[FILL_REASON] = SIGNAL if is_signal and weights[i] == targets[i] else LIMITED
            leg[POSITION], leg[ORDER_VALUE], leg[PENDING] = weights[i], weights[i] * net_equity, 1.0
        if bars[i, OPENING]:
            leg[TARGET] = targets[i]
    return True


@in_place
def _mark_open(account: np.ndarray, leg: np.ndarray, bar: np.ndarray, last_close: float) -> None:
    """Mark a holding at its bar's open, and pay its funding."""
    leg[PROFIT] += leg[UNITS] * (bar[OPEN] - last_close) + leg[CARRY]
    account[CARRY] += leg[CARRY]
    account[CASH] += leg[CARRY]


@in_place
def _fill(account: np.ndarray, leg: np.ndarray, price: float, rate: float, equity: float) -> None:
    units = leg[ORDER_VALUE] / price
    leg[FILLED] = units - leg[UNITS]
    leg[FILL_COST] = cost = rate * abs(leg[FILLED]) * price
    leg[RELEASED] = leg[PROFIT] - rate * abs(leg[UNITS]) * price
    leg[COST], leg[PROFIT] = leg[COST] + cost, leg[PROFIT] - cost
    leg[UNITS], leg[ORDER_VALUE], leg[PENDING] = units, 0.0, 0.0
    account[CASH] -= leg[FILLED] * price + cost
    account[COST] += cost
    account[TURNOVER] += abs(leg[FILLED]) * price / equity


@in_place
def _accrue(book: np.ndarray, prices: np.ndarray, years: float, terms: np.ndarray) -> None:
    """Accrue interest over `years` on unchanged holdings. A pending order counts as filled."""
    if not (terms[BORROW_RATE] or terms[CASH_RATE]):
        return
    account, shorts, cash = book[0], 0.0, book[0, CASH]
    for i in range(len(prices)):
        leg = book[1 + i]
        value = _value(leg, prices[i])
        cash, shorts = cash - (value - leg[UNITS] * prices[i]), shorts + max(-value, 0.0)
        paid = max(-value, 0.0) * terms[BORROW_RATE] * years
        leg[COST], leg[PROFIT] = leg[COST] + paid, leg[PROFIT] - paid
    paid, earned = financing(cash, shorts, years, terms)
    account[CASH] += earned - paid
    account[COST], account[CARRY] = account[COST] + paid, account[CARRY] + earned


@in_place
def _survives_extremes(book: np.ndarray, bars: np.ndarray, deferred: bool) -> bool:
    """Whether equity stays above zero at the highs and lows of the bars in one group.

    The group is the bars whose DEFERRED flag equals `deferred`. The times of the extremes are
    unknown, so there are two scenarios. Correlated assets hit their lows together, and their highs.
    Inversely correlated ones hit together the extremes farther from their opens. The account is
    ruined only if both scenarios ruin it.
    """
    lows = highs = far = near = 0.0
    rest = book[0, CASH]
    for i in range(len(bars)):
        leg, low, high = book[1 + i], bars[i, LOW], bars[i, HIGH]
        units = leg[UNITS]
        if bars[i, STALE] or bool(bars[i, DEFERRED]) != deferred:
            rest += units * bars[i, CLOSE] + _STALE_GAIN * abs(_value(leg, bars[i, CLOSE]))
            continue
        lows, highs = lows + units * low, highs + units * high
        falls = low * high < bars[i, OPEN] ** 2
        far, near = far + units * (low if falls else high), near + units * (high if falls else low)
    return rest + max(min(lows, highs), min(far, near)) > 0


@compiled
def _close_leg(book: np.ndarray, index: int, price: float, cost: float, reason: int) -> None:
    """Close a leg at `price`. Its profit must already be marked to that price."""
    account, leg = book[0], book[1 + index]
    account[CASH] += leg[UNITS] * price - cost
    account[COST] += cost
    account[TURNOVER] += abs(leg[UNITS]) * price / account[EQUITY]
    leg[EXIT_PRICE], leg[EXIT_COST], leg[EXIT_REASON] = price, cost, reason
    leg[COST], leg[PROFIT] = leg[COST] + cost, leg[PROFIT] - cost
    leg[UNITS] = leg[POSITION] = leg[TARGET] = 0.0


@compiled
def trade_bars(
    book: np.ndarray,
    targets: np.ndarray,
    rebalance: np.ndarray,
    bars: np.ndarray,
    terms: np.ndarray,
) -> bool:
    """Advance a book by one row of the timeline. Returns whether it was ruined."""
    account, legs, before = book[0], book[1:], book[0, EQUITY]
    prices, rates = legs[:, PRICE].copy(), np.zeros(len(legs))
    account[COST] = account[CARRY] = account[TURNOVER] = 0.0
    for i in range(len(legs)):
        reason = legs[i, FILL_REASON] * legs[i, PENDING]
        begin_bar(legs[i], bars[i])
        legs[i, FILL_REASON] = reason
        if bars[i, DELISTED] and legs[i, UNITS]:
            cost = cost_rate(legs[i, UNITS], 0.0, 0.0, terms) * abs(legs[i, UNITS]) * prices[i]
            _close_leg(book, i, prices[i], cost, DELISTING)
    _accrue(book, prices, bars[0, BREAK], terms)

    opening = 0.0
    for i in range(len(legs)):
        if not bars[i, DEFERRED]:
            _mark_open(account, legs[i], bars[i], prices[i])
            prices[i] = bars[i, OPEN]
        opening += legs[i, UNITS] * prices[i]
    opening += account[CASH]
    # A stale price may hide a hedge's gain, so ruin is deferred until that bar closes.
    stale_gain = unbooked = 0.0
    for i in range(len(legs)):
        gain = _STALE_GAIN * abs(_value(legs[i], prices[i]))
        stale_gain += gain * bars[i, STALE]
        unbooked += gain * max(bars[i, STALE], bars[i, DEFERRED])
    solvent = _size_orders(book, targets, rebalance, bars, prices, rates, terms)
    if not solvent and unbooked:
        solvent, opening = opening + unbooked > 0, before
    for i in range(len(legs)):
        leg, bar = legs[i], bars[i]
        if bar[DEFERRED]:
            _mark_open(account, leg, bar, prices[i])
            prices[i] = bar[OPEN]
        if solvent and leg[PENDING] and bar[TRADABLE]:
            if bar[DEFERRED]:
                order = leg[ORDER_VALUE] / bar[OPEN] - leg[UNITS]
                rates[i] = cost_rate(order, bar[VOLUME], leg[POSITION], terms)
            _fill(account, leg, bar[OPEN], rates[i], opening)
        leg[PROFIT] += leg[UNITS] * (bar[CLOSE] - bar[OPEN])
    if solvent:
        _accrue(book, prices, bars[0, DURATION], terms)

    held = 0.0
    for deferred in (False, True):
        solvent = solvent and _survives_extremes(book, bars, deferred)
    for i in range(len(legs)):
        units = legs[i, UNITS]
        if solvent and bars[i, FLATTEN] and bars[i, TRADABLE] and units:
            rate = cost_rate(units, bars[i, VOLUME], 0.0, terms)
            _close_leg(book, i, bars[i, CLOSE], rate * abs(units) * bars[i, CLOSE], SESSION)
        held += legs[i, UNITS] * bars[i, CLOSE]

    equity = account[CASH] + held
    if solvent and not survives(before, equity) and survives(before, equity + stale_gain):
        equity = before
    solvent = solvent and survives(before, equity)
    if not solvent:
        _liquidate(book, bars, equity)
    account[LOG_RETURN] = math.log(equity / before if solvent else RUIN_SHARE)
    for row in range(len(book)):
        book[row, EQUITY] = equity if solvent else 0.0
    return not solvent


@compiled
def _liquidate(book: np.ndarray, bars: np.ndarray, equity: float) -> None:
    """Close every leg, with all prices moved by the one fraction that makes equity zero."""
    legs, gross = book[1:], 0.0
    for i in range(len(legs)):
        gross += abs(legs[i, UNITS]) * bars[i, CLOSE]
        legs[i, POSITION] = legs[i, ORDER_VALUE] = legs[i, PENDING] = 0.0
    for i in range(len(legs)):
        if legs[i, UNITS]:
            move = -np.sign(legs[i, UNITS]) * bars[i, CLOSE] * equity / gross
            legs[i, PROFIT] += legs[i, UNITS] * move
            _close_leg(book, i, bars[i, CLOSE] + move, 0.0, LIQUIDATION)
    book[0, CASH] = 0.0


@compiled
def backtest(
    book: np.ndarray,
    targets: np.ndarray,
    rebalance: np.ndarray,
    bars: np.ndarray,
    terms: np.ndarray,
    fields: np.ndarray,
    record: np.ndarray,
) -> None:
    """Trade a bar for each row of targets until ruin. `record` is (1 + assets, fields, bars)."""
    due = np.zeros(targets.shape[1], np.bool_)  # A rebalance waits for a bar that can fill it.
    for t in range(len(targets)):
        if book[0, EQUITY] <= 0:
            for row in range(len(book)):
                for field in range(len(fields)):
                    record[row, field, t] = book[row, PROFIT] * (fields[field] == PROFIT)
            continue
        for i in range(len(due)):
            due[i] = rebalance[t, i] or (due[i] and not bars[t - 1, i, OPENING])
        trade_bars(book, targets[t], due, bars[t], terms)
        for row in range(len(book)):
            for field in range(len(fields)):
                record[row, field, t] = book[row, fields[field]]


@compiled
def advance(
    actions: np.ndarray,
    idle: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    bars: np.ndarray,
    features: np.ndarray,
    cursors: np.ndarray,
    books: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> None:
    """Step each book that is not idle. `observations` is (rows, assets, features + 1)."""
    targets, width = np.empty(actions.shape[1]), features.shape[2]
    rebalance = np.zeros(len(targets), np.bool_)
    for row in range(len(actions)):
        if idle[row]:
            continue
        book, t = books[row], cursors[row, ROW] + 1
        cursors[row, ROW] = t
        for i in range(len(targets)):
            targets[i] = weights[actions[row, i]]
        terminated[row] = trade_bars(book, targets, rebalance, bars[t], terms)
        truncated[row], rewards[row] = t == cursors[row, LAST_ROW], book[0, LOG_RETURN]
        for i in range(len(targets)):
            for column in range(width):
                observations[row, i, column] = features[t, i, column]
            observations[row, i, width] = book[1 + i, TARGET] * len(targets)
