"""One account with a holding of each of several assets, whose targets are shares of its equity.

A book is (1 + assets, fields): the account's row, and then the assets'. Its bars are (assets,
fields), in which an asset that has no bar stands at its last close and cannot be traded.
"""

import math

import numpy as np

from fox_envs._compile import compiled
from fox_envs._holding import (
    ASKED,
    CARRY,
    CASH,
    CLOSE,
    CLOSING,
    COST,
    EQUITY,
    EXIT_COST,
    EXIT_PRICE,
    EXIT_REASON,
    FILL_COST,
    FILL_REASON,
    FILLED,
    HIGH,
    LIMITED,
    LIQUIDATION,
    LOG_RETURN,
    LOW,
    OPEN,
    POSITION,
    PRICE,
    PROFIT,
    RELEASED,
    RUIN_SHARE,
    SESSION,
    TRADED,
    TURNOVER,
    UNITS,
    VOLUME,
    YEARS,
    begin_bar,
    cost_rate,
    financing,
    survives,
)
from fox_envs._terms import BORROW_RATE, MAX_GROSS, MAX_NET

_SLACK = 1e-12


@compiled
def limit(weights: np.ndarray, free: np.ndarray, terms: np.ndarray) -> bool:
    """Scale the `free` weights: the larger side to the net limit, then all to the gross one.

    Tells whether a limit was exceeded.
    """
    longs = shorts = fixed_net = fixed_gross = 0.0
    for i in range(len(weights)):
        if free[i]:
            longs, shorts = longs + max(weights[i], 0.0), shorts + max(-weights[i], 0.0)
        else:
            fixed_net, fixed_gross = fixed_net + weights[i], fixed_gross + abs(weights[i])
    net, long_share, short_share = fixed_net + longs - shorts, 1.0, 1.0
    exceeded = terms[MAX_NET] > 0 and abs(net) > terms[MAX_NET] + _SLACK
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
    return exceeded


@compiled
def _plan(
    legs: np.ndarray, targets: np.ndarray, bars: np.ndarray, equity: float, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which assets are traded at the open, and to what weights.

    Those whose target has changed are, and with them any that a limit had cut. If that would leave
    a limit exceeded, all that can be traded are set to their targets, scaled to fit.
    """
    weights, moves, changed = np.empty(len(legs)), np.zeros(len(legs), np.bool_), False
    for i in range(len(legs)):
        changed |= bars[i, TRADED] > 0 and targets[i] != legs[i, ASKED]
    for i in range(len(legs)):
        moves[i] = changed and bars[i, TRADED] > 0 and targets[i] != legs[i, POSITION]
        weights[i] = targets[i] if moves[i] else legs[i, UNITS] * bars[i, OPEN] / equity
    if (terms[MAX_GROSS] or terms[MAX_NET]) and limit(weights.copy(), moves, terms):
        for i in range(len(legs)):
            moves[i] = bars[i, TRADED] > 0
            weights[i] = targets[i] if moves[i] else weights[i]
        limit(weights, moves, terms)
    return weights, moves


@compiled
def _rebalance(
    book: np.ndarray, targets: np.ndarray, bars: np.ndarray, equity: float, terms: np.ndarray
) -> bool:
    """Trade so that each weight is a share of the equity left after all costs. False if broke."""
    account, legs = book[0], book[1:]
    weights, moves = _plan(legs, targets, bars, equity, terms)
    rates, gross, left = np.zeros(len(legs)), 0.0, equity
    for i in range(len(legs)):
        gross += abs(weights[i]) * moves[i]
    for i in range(len(legs)):
        if moves[i]:
            order = weights[i] * equity / bars[i, OPEN] - legs[i, UNITS]
            rates[i] = cost_rate(order, bars[i, VOLUME], gross, terms)
    # The costs are linear in what is left once each order's side is known, and few sides change.
    for _ in range(50):
        top, bottom = equity, 1.0
        for i in range(len(legs)):
            held = legs[i, UNITS] * bars[i, OPEN]
            side = rates[i] if weights[i] * left > held else -rates[i]
            top, bottom = top + side * held, bottom + side * weights[i]
        if top / bottom == left:
            break
        left = top / bottom
    if not left > 0:
        return False
    for i in range(len(legs)):
        leg, price = legs[i], bars[i, OPEN]
        if moves[i]:
            leg[FILLED] = weights[i] * left / price - leg[UNITS]
            leg[FILL_COST] = leg[COST] = rates[i] * abs(leg[FILLED]) * price
            leg[RELEASED] = leg[PROFIT] - rates[i] * abs(leg[UNITS]) * price
            if weights[i] != targets[i] or targets[i] == leg[ASKED]:
                leg[FILL_REASON] = LIMITED
            leg[PROFIT] -= leg[COST]
            leg[POSITION], leg[UNITS] = weights[i], weights[i] * left / price
            account[CASH] -= leg[FILLED] * price + leg[COST]
            account[COST] += leg[COST]
            account[TURNOVER] += abs(leg[FILLED]) * price / equity
        if bars[i, TRADED]:
            leg[ASKED] = targets[i]
    return True


@compiled
def _leave(book: np.ndarray, index: int, price: float, cost: float, reason: int) -> None:
    """Sell a holding, whose profit has been marked at `price`."""
    account, leg = book[0], book[1 + index]
    account[CASH] += leg[UNITS] * price - cost
    account[COST] += cost
    account[TURNOVER] += abs(leg[UNITS]) * price / account[EQUITY]
    leg[EXIT_PRICE], leg[EXIT_COST], leg[EXIT_REASON] = price, cost, reason
    leg[COST], leg[PROFIT] = leg[COST] + cost, leg[PROFIT] - cost
    leg[UNITS] = leg[POSITION] = leg[ASKED] = 0.0


@compiled
def trade_bars(book: np.ndarray, targets: np.ndarray, bars: np.ndarray, terms: np.ndarray) -> bool:
    """Take a book from one close to the next. Return whether it was ruined."""
    account, legs, before, held = book[0], book[1:], book[0, EQUITY], 0.0
    account[COST] = account[CARRY] = account[TURNOVER] = 0.0
    for i in range(len(legs)):
        leg = legs[i]
        leg[PROFIT] += leg[UNITS] * (bars[i, OPEN] - leg[PRICE])
        begin_bar(leg, bars[i])
        leg[PROFIT] += leg[CARRY]
        account[CARRY] += leg[CARRY]
        held += leg[UNITS] * bars[i, OPEN]
    account[CASH] += account[CARRY]
    opening = account[CASH] + held
    solvent = opening > 0 and _rebalance(book, targets, bars, opening, terms)

    shorts = worst = held = 0.0
    for i in range(len(legs)):
        leg = legs[i]
        short = max(-leg[UNITS] * bars[i, OPEN], 0.0) * solvent
        paid = short * terms[BORROW_RATE] * bars[i, YEARS]
        leg[COST], shorts = leg[COST] + paid, shorts + short
        leg[PROFIT] += leg[UNITS] * (bars[i, CLOSE] - bars[i, OPEN]) - paid
        worst += min(leg[UNITS] * bars[i, LOW], leg[UNITS] * bars[i, HIGH])
    if solvent:
        paid, earned = financing(account[CASH], shorts, bars[0, YEARS], terms)
        account[CASH] += earned - paid
        account[COST], account[CARRY] = account[COST] + paid, account[CARRY] + earned
    # The assets' extremes are taken to come together.
    solvent = solvent and account[CASH] + worst > 0
    for i in range(len(legs)):
        units = legs[i, UNITS]
        if solvent and bars[i, CLOSING] and units:
            rate = cost_rate(units, bars[i, VOLUME], 0.0, terms)
            _leave(book, i, bars[i, CLOSE], rate * abs(units) * bars[i, CLOSE], SESSION)
        held += legs[i, UNITS] * bars[i, CLOSE]

    equity = account[CASH] + held
    solvent = solvent and survives(before, equity)
    if not solvent:
        _liquidate(book, bars, equity)
    account[LOG_RETURN] = math.log(equity / before if solvent else RUIN_SHARE)
    for row in range(len(book)):
        book[row, EQUITY] = equity if solvent else 0.0
    return not solvent


@compiled
def _liquidate(book: np.ndarray, bars: np.ndarray, equity: float) -> None:
    """Every price is moved from its close by the one share that leaves nothing."""
    legs, gross = book[1:], 0.0
    for i in range(len(legs)):
        gross += abs(legs[i, UNITS]) * bars[i, CLOSE]
    for i in range(len(legs)):
        if legs[i, UNITS]:
            move = -np.sign(legs[i, UNITS]) * bars[i, CLOSE] * equity / gross
            legs[i, PROFIT] += legs[i, UNITS] * move
            _leave(book, i, bars[i, CLOSE] + move, 0.0, LIQUIDATION)
    book[0, CASH] = 0.0


@compiled
def settle(
    book: np.ndarray,
    targets: np.ndarray,
    bars: np.ndarray,
    terms: np.ndarray,
    fields: np.ndarray,
    record: np.ndarray,
) -> None:
    """Trade a bar for each row of targets until ruin. `record` is (1 + assets, fields, bars)."""
    for t in range(len(targets)):
        if book[0, EQUITY] <= 0:
            for row in range(len(book)):
                for field in range(len(fields)):
                    record[row, field, t] = book[row, PROFIT] * (fields[field] == PROFIT)
            continue
        trade_bars(book, targets[t], bars[t], terms)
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
    for row in range(len(actions)):
        if idle[row]:
            continue
        book, t = books[row], cursors[row, 0] + 1
        cursors[row, 0] = t
        for i in range(len(targets)):
            targets[i] = weights[actions[row, i]]
        terminated[row] = trade_bars(book, targets, bars[t], terms)
        truncated[row], rewards[row] = t == cursors[row, 1], book[0, LOG_RETURN]
        for i in range(len(targets)):
            for column in range(width):
                observations[row, i, column] = features[t, i, column]
            observations[row, i, width] = book[1 + i, ASKED] * len(targets)
