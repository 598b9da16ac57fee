"""The single-asset ledger: fills, costs, stops, carry, margin, ruin and rewards.

`trade_bar` applies one bar's events in time order. `backtest` and `advance` call it for a list of
orders and for the envs. Units are shares, or contracts times their multiplier, and equity is always
cash plus units times price.
"""

import math

import numpy as np

from fox_envs._compile import compiled, in_place
from fox_envs._ledger.holding import (
    BREAK,
    CARRY,
    CASH,
    CLOSE,
    CLOSED_RETURN,
    COST,
    DURATION,
    ENTRY_EQUITY,
    ENTRY_PRICE,
    EQUITY,
    EXIT_COST,
    EXIT_PRICE,
    EXIT_REASON,
    FIELDS,
    FILL_COST,
    FILL_PRICE,
    FILL_REASON,
    FILLED,
    FLATTEN,
    FUNDING,
    GAP,
    HAS_RANGE,
    HIGH,
    LAST_ROW,
    LEVEL,
    LIMITED,
    LIQUIDATION,
    LOG_RETURN,
    LOW,
    OPEN,
    POSITION,
    PRICE,
    RELEASED,
    ROW,
    RUIN_SHARE,
    SESSION,
    SIGNAL,
    TRADABLE,
    TRADE_RETURN,
    TRADES_CLOSED,
    TURNOVER,
    UNITS,
    VOLUME,
    begin_bar,
    cost_rate,
    financing,
    survives,
)
from fox_envs._ledger.terms import (
    BAR_SHARE,
    BORROW_RATE,
    CASH_RATE,
    CLIP,
    COMMISSION,
    MAINTENANCE,
    MARGIN,
    MAX_GROSS,
    MULTIPLIER,
    TICK,
)

# Tolerances for rounding in stored prices, which must not move a fill: relative to the price
# (float32), and in ticks (1/64 written to four decimals).
_PRICE_NOISE, _TICK_NOISE = 2.0**-22, 0.01
_SLACK = 1 + 1e-12


@in_place
def _equity(account: np.ndarray, price: float) -> float:
    return account[CASH] + account[UNITS] * price


@in_place
def _quote(units: float, price: float, volume: float, terms: np.ndarray) -> tuple[float, float]:
    """A contract order's fill price, rounded to a tick against the trader, and cost per unit."""
    if terms[TICK] and units:
        side = 1.0 if units > 0 else -1.0
        ticks = side * price / terms[TICK]
        on_tick = abs(ticks - np.rint(ticks)) <= max(_TICK_NOISE, _PRICE_NOISE * abs(ticks))
        ticks = side * (np.rint(ticks) if on_tick else np.ceil(ticks))
        # Dividing by 100 gives the float nearest to a price in cents, and times 0.01 may not.
        price = ticks / (1 / terms[TICK]) if terms[TICK] < 1 else ticks * terms[TICK]
    unit_cost = cost_rate(units, volume, 0.0, terms) * abs(price)
    return price, unit_cost + terms[COMMISSION] / terms[MULTIPLIER]


@in_place
def _fill(
    account: np.ndarray, target: float, price: float, volume: float, terms: np.ndarray, exits: bool
) -> bool:
    """Trade to `target`: contracts, or a multiple of the equity after costs. False if insolvent."""
    units = account[UNITS]
    if terms[MULTIPLIER]:
        wanted = target * terms[MULTIPLIER]
        price, unit_cost = _quote(wanted - units, price, volume, terms)
        equity, cost = _equity(account, price), unit_cost * abs(wanted - units)
        after_closing, value = equity - unit_cost * abs(units), abs((wanted - units) * price)
        cash = equity - cost - wanted * price
    else:
        equity, held = _equity(account, price), units * price
        rate = cost_rate(target * equity / price - units, volume, target, terms)
        after_closing = equity - rate * abs(held)
        side = 1.0 if target * equity > held else -1.0
        target_value = target * (equity + side * rate * held) / (1 + side * rate * target)
        wanted, value = target_value / price, abs(target_value - held)
        cost = rate * value
        cash = (equity - cost) * (1 - target)
    if after_closing <= 0 or equity <= cost:
        return False

    if target * account[POSITION] <= 0:
        if account[POSITION] != 0:
            account[TRADES_CLOSED] += 1
            account[CLOSED_RETURN] += math.log(after_closing / account[ENTRY_EQUITY])
        account[ENTRY_PRICE] = price
        account[ENTRY_EQUITY] = after_closing
    if exits:
        account[EXIT_PRICE], account[EXIT_COST] = price, cost
    else:
        account[FILL_PRICE], account[FILL_COST] = price, cost
        account[FILLED], account[RELEASED] = wanted - units, after_closing
    account[POSITION], account[UNITS], account[CASH] = target, wanted, cash
    account[COST] += cost
    account[TURNOVER] += value / equity
    return True


@in_place
def _reaches(account: np.ndarray, price: float, distance: float) -> bool:
    """Whether `price` is at or past the stop-loss (`distance` < 0) or take-profit (> 0)."""
    if distance == 0:
        return False
    beyond = (price - _level(account, distance)) * np.sign(account[POSITION] * distance)
    return beyond >= -_PRICE_NOISE * abs(price)


@in_place
def _level(account: np.ndarray, distance: float) -> float:
    entry = account[ENTRY_PRICE]
    return entry * (1 + np.sign(entry) * np.sign(account[POSITION]) * distance)


@in_place
def _maintenance(terms: np.ndarray) -> float:
    return terms[MAINTENANCE] or terms[MARGIN]


@in_place
def _allowed(account: np.ndarray, target: float, bar: np.ndarray, terms: np.ndarray) -> float:
    """Cut `target` contracts to the margin. Adding any needs the initial margin on them all."""
    most = _affordable(account, target, terms[MARGIN], bar, terms)
    held = account[POSITION]
    if most != target and target * held > 0 and abs(most) < abs(held):
        kept = target if abs(target) < abs(held) else held
        return _affordable(account, kept, _maintenance(terms), bar, terms)
    return most


@in_place
def _affordable(
    account: np.ndarray, target: float, needed: float, bar: np.ndarray, terms: np.ndarray
) -> float:
    """Cut `target` to what a margin of `needed` each and the leverage cap allow, after costs."""
    if terms[MAX_GROSS]:
        value = abs(bar[OPEN]) * (1 - _PRICE_NOISE) * terms[MULTIPLIER]
        needed = max(needed, value / terms[MAX_GROSS])
    if needed == 0:
        return target
    count = min(abs(target), np.floor(_SLACK * _equity(account, bar[OPEN]) / needed))
    while count > 0:
        order = np.sign(target) * count * terms[MULTIPLIER] - account[UNITS]
        price, unit_cost = _quote(order, bar[OPEN], bar[VOLUME], terms)
        if count * needed <= _SLACK * (_equity(account, price) - unit_cost * abs(order)):
            break
        count -= max(1.0, np.floor(1e-4 * count))
    return np.sign(target) * count + 0.0


@in_place
def _at_open(
    account: np.ndarray, order: np.ndarray, rebalances: bool, bar: np.ndarray, terms: np.ndarray
) -> bool:
    """Apply gap exits, margin calls and limits, then fill at the open. False if insolvent."""
    target, stop, take = order[0], -order[1], order[2]
    opening, reason, cap = bar[OPEN], SIGNAL, terms[MAX_GROSS]
    equity = _equity(account, opening)
    # An open trade exits at the open if the price has gapped through its level.
    if target * account[POSITION] > 0:
        if _reaches(account, opening, stop) or _reaches(account, opening, take):
            target, reason, account[EXIT_PRICE] = 0.0, GAP, opening
        elif equity < _maintenance(terms) * abs(account[POSITION]):
            target, reason = 0.0, LIQUIDATION
    requested, drifted = target, False
    if terms[MULTIPLIER]:
        target = _allowed(account, target, bar, terms)
    elif cap:
        target = min(max(target, -cap), cap)
        drifted = abs(account[UNITS] * opening) > _SLACK * cap * equity
    if rebalances and not terms[MULTIPLIER]:
        rebalances = abs(account[UNITS] * opening / equity - target) > _SLACK - 1
    else:
        rebalances = False
    is_ordered = rebalances or target != account[POSITION]
    if not (is_ordered or drifted):
        return True
    account[FILL_REASON] = reason if is_ordered and target == requested else LIMITED
    return _fill(account, target, opening, bar[VOLUME], terms, False)


@in_place
def _within_bar(
    account: np.ndarray, stop: float, take: float, bar: np.ndarray, terms: np.ndarray
) -> bool:
    """Apply intrabar exits, assuming that the adverse extreme is first. False if insolvent."""
    worst, best = (bar[LOW], bar[HIGH]) if account[POSITION] > 0 else (bar[HIGH], bar[LOW])
    margin = _maintenance(terms) * abs(account[POSITION]) * bar[TRADABLE]
    stopped = _reaches(account, worst, stop)
    if margin and _equity(account, _level(account, stop) if stopped else worst) < margin:
        price, reason = (margin - account[CASH]) / account[UNITS], LIQUIDATION
        price = min(price, bar[OPEN]) if account[POSITION] > 0 else max(price, bar[OPEN])
    elif stopped:
        price, reason = _level(account, stop), LEVEL
    elif _equity(account, worst) <= 0:
        return False
    elif _reaches(account, best, take):
        price, reason = _level(account, take), LEVEL
    elif bar[FLATTEN] and bar[TRADABLE]:
        price, reason = bar[CLOSE], SESSION
    else:
        return True
    account[EXIT_REASON] = reason
    # Without a real range, the close is the only price past the level that is known to have traded.
    return _fill(account, 0.0, price if bar[HAS_RANGE] else bar[CLOSE], bar[VOLUME], terms, True)


@in_place
def _accrue(account: np.ndarray, price: float, years: float, terms: np.ndarray) -> None:
    """Accrue interest over `years` on an unchanged holding, valued at `price`."""
    if not (terms[BORROW_RATE] or terms[CASH_RATE]):
        return
    if terms[MULTIPLIER]:  # Contracts need no cash outlay, so all the equity earns interest.
        paid, earned = financing(max(_equity(account, price), 0.0), 0.0, years, terms)
    else:
        paid, earned = financing(account[CASH], max(-account[UNITS] * price, 0.0), years, terms)
    account[CASH] += earned - paid
    account[COST] += paid
    account[CARRY] += earned


@in_place
def _run_bar(
    account: np.ndarray, order: np.ndarray, rebalances: bool, bar: np.ndarray, terms: np.ndarray
) -> bool:
    """Apply an order (target, stop-loss, take-profit distance) to a bar. False if insolvent."""
    last_close = account[PRICE]
    begin_bar(account, bar)
    funding = account[CARRY]
    _accrue(account, last_close, bar[BREAK], terms)
    account[CASH] += funding
    if _equity(account, bar[OPEN]) <= 0:
        return False
    if bar[TRADABLE] and not _at_open(account, order, rebalances, bar, terms):
        return False
    _accrue(account, bar[OPEN], bar[DURATION], terms)
    stop, take = -order[1] * bar[TRADABLE], order[2] * bar[TRADABLE]
    return account[POSITION] == 0 or _within_bar(account, stop, take, bar, terms)


@in_place
def trade_bar(
    account: np.ndarray, order: np.ndarray, rebalances: bool, bar: np.ndarray, terms: np.ndarray
) -> bool:
    """Advance an account from one close to the next. Returns whether it was ruined.

    An unchanged target makes no trade, unless `rebalances` is set.
    """
    before, unrealised = account[EQUITY], account[TRADE_RETURN]
    solvent = _run_bar(account, order, rebalances, bar, terms)
    equity = _equity(account, bar[CLOSE])
    if solvent and survives(before, equity):
        account[EQUITY], account[LOG_RETURN] = equity, math.log(equity / before)
        if account[POSITION] != 0:
            account[TRADE_RETURN] = math.log(equity / account[ENTRY_EQUITY])
        elif terms[CASH_RATE] and account[TRADES_CLOSED] == 0:
            account[CLOSED_RETURN] = account[LOG_RETURN]  # interest on a flat account
        return False

    # Ruin: the holding is liquidated at the price where equity is zero.
    if account[UNITS] != 0:
        price = -account[CASH] / account[UNITS]
        account[EXIT_PRICE] = price if terms[MULTIPLIER] else max(price, 0.0)
        account[EXIT_REASON] = LIQUIDATION
    account[TRADES_CLOSED] += account[POSITION] != 0
    account[LOG_RETURN] = math.log(RUIN_SHARE)
    account[CLOSED_RETURN] = unrealised + account[LOG_RETURN]
    account[EQUITY] = account[CASH] = account[UNITS] = account[POSITION] = 0.0
    return True


@compiled
def backtest(
    account: np.ndarray,
    orders: np.ndarray,
    rebalance: np.ndarray,
    bars: np.ndarray,
    terms: np.ndarray,
    exits_at_close: bool,
    fields: np.ndarray,
    record: np.ndarray,
) -> None:
    """Trade one bar per order until ruin, and write the account's `fields` to `record`.

    Fast path: a bar with no trade, exit level, limit, carry or risk of ruin is only marked to
    market, in a tenth of `trade_bar`'s time. It skips the log returns, so the last bar never takes
    it.
    """
    order, bar = np.zeros(3), np.zeros(bars.shape[1])
    logs = (fields == LOG_RETURN) | (fields == TRADE_RETURN) | (fields == CLOSED_RETURN)
    has_carry_or_limits = (
        terms[BORROW_RATE] or terms[CASH_RATE] or terms[MAX_GROSS] or terms[MARGIN]
    )
    has_fast_path, is_clear = (
        orders.shape[1] == 1 and not has_carry_or_limits and not logs.any(),
        False,
    )
    is_due = False  # A rebalance waits for a bar on which it can be filled.
    for t in range(len(orders)):
        is_due |= rebalance[t]
        if account[EQUITY] <= 0:
            return
        cash, units = account[CASH], account[UNITS]
        safe = survives(account[EQUITY], cash + min(units * bars[t, LOW], units * bars[t, HIGH]))
        quiet = orders[t, 0] == account[POSITION] and not (bars[t, FUNDING] or bars[t, FLATTEN])
        if has_fast_path and safe and quiet and not is_due and t < len(orders) - 1:
            if not is_clear:
                begin_bar(account, bars[t])
            account[FILL_PRICE], account[PRICE] = bars[t, OPEN], bars[t, CLOSE]
            account[EQUITY], is_clear = cash + units * bars[t, CLOSE], True
        else:
            for column in range(orders.shape[1]):
                order[column] = orders[t, column]
            for column in range(len(bar)):
                bar[column] = bars[t, column]
            if exits_at_close:
                bar[HAS_RANGE] = 0.0
            trade_bar(account, order, is_due, bar, terms)
            is_clear, is_due = False, is_due and not bar[TRADABLE]
        for row in range(len(fields)):
            record[row, t] = account[fields[row]]


@in_place
def advance(
    actions: np.ndarray,
    idle: np.ndarray,
    orders: np.ndarray,
    terms: np.ndarray,
    gamma: float,
    bars: np.ndarray,
    features: np.ndarray,
    cursors: np.ndarray,
    accounts: np.ndarray,
    observations: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> None:
    """Step each account that is not idle by one bar, and write its env's outputs."""
    bar_share, limit, width = terms[BAR_SHARE], terms[CLIP], features.shape[1]
    for row in range(len(actions)):
        if idle[row]:
            continue
        account, t = accounts[row], cursors[row, ROW] + 1
        cursors[row, ROW], before = t, account[TRADE_RETURN]
        terminated[row] = trade_bar(account, orders[actions[row]], False, bars[t], terms)
        truncated[row] = t == cursors[row, LAST_ROW]

        unrealised = 0.0 if truncated[row] and bar_share < 1 else account[TRADE_RETURN]
        rewards[row] = account[LOG_RETURN] + (1 - bar_share) * (before - gamma * unrealised)

        for column in range(width):
            observations[row, column] = features[t, column]
        observations[row, width] = account[POSITION]
        if observations.shape[1] > width + 1:
            observations[row, width + 1] = min(max(100 * unrealised, -limit), limit)


@in_place
def _open_trade(
    account: np.ndarray, state: np.ndarray, price: float, capital: float, terms: np.ndarray
) -> None:
    """Set an account of equity `capital` from an observed position and trade return, in percent."""
    position, entry_equity = state[0], capital * math.exp(-state[1] / 100)
    account[EQUITY], account[PRICE], account[POSITION] = capital, price, position
    account[UNITS] = account[TRADE_RETURN] = 0.0
    if position != 0:
        profit = capital - entry_equity
        units = position * terms[MULTIPLIER] or (position * entry_equity + profit) / price
        account[UNITS], account[TRADE_RETURN] = units, state[1] / 100
        account[ENTRY_PRICE], account[ENTRY_EQUITY] = price - profit / units, entry_equity
    account[CASH] = capital - account[UNITS] * price


@compiled
def bracket_outcomes(
    states: np.ndarray,
    decisions: np.ndarray,
    marks: np.ndarray,
    orders: np.ndarray,
    holds: np.ndarray,
    positions: np.ndarray,
    bars: np.ndarray,
    terms: np.ndarray,
    capital: float,
    gains: np.ndarray,
    missed: np.ndarray,
    following: np.ndarray,
) -> None:
    """Run every order on each account, over the bar after its decision, and mark it at `marks`.

    Order a targets `positions[holds[a]]`. Where its bracket ends the trade, `gains` is set to its
    log return over that position's without a bracket, and `missed` to the share of the bar spent
    flat: 1 after a gap, and otherwise a half. `following` is each position's next state.
    """
    account, plain, floor = np.zeros(FIELDS), np.zeros(3), RUIN_SHARE * capital
    for row, t in enumerate(decisions):
        bar = bars[t + 1]
        for column, position in enumerate(positions):
            plain[0] = position
            _open_trade(account, states[row], bars[t, CLOSE], capital, terms)
            trade_bar(account, plain, False, bar, terms)
            holding = max(_equity(account, marks[row]), floor)
            percent = min(max(100 * account[TRADE_RETURN], -terms[CLIP]), terms[CLIP])
            following[row, column, 0], following[row, column, 1] = account[POSITION], percent
            for action in range(len(orders)):
                if holds[action] != column or position == 0:
                    continue
                _open_trade(account, states[row], bars[t, CLOSE], capital, terms)
                trade_bar(account, orders[action], False, bar, terms)
                if account[FILL_REASON] == GAP or account[EXIT_REASON] == LEVEL:
                    gains[row, action] = math.log(max(account[EQUITY], floor) / holding)
                    missed[row, action] = 1.0 if account[FILL_REASON] == GAP else 0.5
