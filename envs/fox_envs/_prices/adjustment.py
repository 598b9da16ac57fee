"""Total-return prices: back-adjusting bars for dividends and splits."""

import math
from collections.abc import Collection

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError, Option
from fox_envs._prices import corporate_actions as actions
from fox_envs._prices.columns.numbers import read_numbers
from fox_envs._prices.columns.values import read_adjusted_close
from fox_envs._prices.corporate_actions import (
    ROUNDING,
    SMALLEST_SPLIT,
    log_gaps,
    matching_splits,
    stated_splits,
    warn_of_jumps,
)
from fox_envs._prices.notes import Notes, columns_option, counted
from fox_envs._prices.options import Options
from fox_envs._prices.table import APPLIED, Table
from fox_envs._prices.vocabulary import (
    CORPORATE_ACTIONS,
    PRICES,
    VAGUE_CLOSE,
    is_like_action,
    meaning,
    words,
)

# The `attrs` key that lists the times, in microseconds, of the jumps accepted as real moves.
REAL_JUMPS = "real_jumps"
_VOLUME_BARS = 20


def action_roles(table: Table, roles: dict[str, int], options: Options) -> dict[str, int]:
    """The corporate-action columns in `roles` that may adjust the prices."""
    if options.adjust and "adj_close" not in roles:
        raise BarsError(
            Option("adjust", "True"),
            f" needs an adjusted close. {table.describe_columns()} Name it with ",
            Option("columns", '{"adj_close": ...}'),
            ".",
        )
    if options.adjust is not None:
        return {"adj_close": roles["adj_close"]} if options.adjust else {}
    return {
        role: column
        for role, column in roles.items()
        if not options.rules_out(role) and not _is_applied(table, column)
    }


def adjusted(
    bars: pd.DataFrame,
    table: Table,
    times: pd.DatetimeIndex,
    close: np.ndarray,
    roles: dict[str, int],
    decimal: str,
    options: Options,
    notes: Notes,
) -> pd.DataFrame:
    """Back-adjust `bars` by the adjusted close, or else by the other action columns.

    Then apply `splits=`, and warn of the jumps that remain. `times` and `close` cover all of
    `table`'s rows, including those dropped from `bars`.
    """
    real, closes = np.isin(bars.index.asi8, table.attrs.get(REAL_JUMPS, ())), None
    if (column := roles.get("adj_close")) is not None:
        found = None if options.states("adj_close") else meaning(table.names[column])
        is_ambiguous = found is not None and found.rank == VAGUE_CLOSE
        values = read_adjusted_close(table, column, ~np.isnan(close) & (not is_ambiguous), decimal)
        closes = pd.DataFrame({"adjusted": values, "raw": close}, times)
        closes = closes[((closes > 0) & np.isfinite(closes)).all(axis=1)]
        if (
            is_ambiguous
            and not np.array_equal(values, close, equal_nan=True)
            and not actions.follows_close(closes)
        ):
            closes = None
            _warn_unused(table, column, "does not follow the close", "adj_close", notes)
    if closes is not None and len(closes):
        bars, confirmed = _by_adjusted_close(bars, closes, table.label(roles["adj_close"]), notes)
        real |= confirmed
    elif options.adjust:
        raise BarsError(
            Option("adjust", "True"),
            f" needs an adjusted close, and {table.label(roles['adj_close'])} has no price",
        )
    elif roles.keys() - {"adj_close"}:
        bars = _by_actions(bars, table, times, roles, decimal, options, notes)
    if options.negative_prices:  # Contracts do not split, and near zero a ratio means nothing.
        return bars

    splits, stated = stated_splits(bars, options.stated_splits, notes)
    real[stated] = True
    if options.splits == "auto":
        splits = {row: ratio for row, ratio in matching_splits(bars).items() if not real[row]}
    if splits:
        ratios = np.ones(len(bars))
        ratios[list(splits)] = list(splits.values())
        bars = _scaled(bars, _factors(ratios))
        dates = ", ".join(f"{ratio:g} on {bars.index[at]:%Y-%m-%d}" for at, ratio in splits.items())
        notes.info(f"adjusted for {counted(len(splits), 'split')}: {dates}")
    if options.check_quality:
        warn_of_jumps(bars, real, options, notes)
    if real.any() or options.adjust is False:
        accepted = [row for row in matching_splits(bars) if real[row] or options.adjust is False]
        bars.attrs |= {REAL_JUMPS: bars.index.asi8[accepted].tolist()} if accepted else {}
    return bars


def applied_columns(table: Table, roles: dict[str, int], kept: Collection[str]) -> list[str]:
    """The kept extra columns that record corporate actions, for a later load to skip."""
    names = {table.names[roles[role]].casefold() for role in CORPORATE_ACTIONS if role in roles}
    return [name for name in kept if name.casefold() in names or is_like_action(name)]


def warn_of_unused_actions(
    table: Table, roles: dict[str, int], used: dict[str, int], options: Options, notes: Notes
) -> None:
    """Warn of each unassigned column that may record dividends or splits."""
    is_resolved = used.keys() & {"adj_close", "total_return"} or options.rules_out("dividend")
    if is_resolved or options.adjust is not None:
        return
    requested = {name.casefold() for name in options.extra}
    for column, name in enumerate(table.names):
        is_free = not (column in roles.values() or name.casefold() in requested)
        is_suspect = is_free and (name == "RET" or is_like_action(name))
        if (
            is_suspect
            and not _is_applied(table, column)
            and len(table.columns[column].unique()) > 1
        ):
            role = "total_return" if name == "RET" else _likely_role(name)
            _warn_unused(table, column, "may record dividends or splits", role, notes)


def _likely_role(name: str) -> str:
    hints = {"fac": "adj_factor", "adj": "adj_close", "ret": "adj_close", "split": "split"}
    return next((role for hint, role in hints.items() if hint in name.lower()), "dividend")


def _warn_unused(table: Table, column: int, why: str, role: str, notes: Notes) -> None:
    notes.warn(
        f"{table.label(column)} {why}, and the prices are not adjusted by it: give it a role, "
        "as in ",
        columns_option({role: column}),
        ", or take the prices as written with ",
        Option("adjust", "False"),
    )


def _is_applied(table: Table, column: int) -> bool:
    return table.names[column].casefold() in map(str.casefold, table.attrs.get(APPLIED, ()))


def _by_adjusted_close(
    bars: pd.DataFrame, closes: pd.DataFrame, label: str, notes: Notes
) -> tuple[pd.DataFrame, np.ndarray]:
    """Scale the bars to the adjusted close.

    Also returns a mask of the bars whose jumps are real: if the vendor adjusted for any event, a
    jump that remains is no split.
    """
    closes = closes.assign(factor=closes["adjusted"] / closes["raw"])
    if (closes["factor"] == 1).all():
        return bars, np.zeros(len(bars), bool)
    if not closes.index.is_unique:
        each = closes["factor"].groupby(level=0)
        if (differ := each.max() / each.min() > 1 + ROUNDING).any():
            raise BarsError(
                f"{label} has two values at {differ.idxmax()}, as when downloads of different "
                "days are joined: download the whole history at once, or set ",
                Option("adjust", "False"),
            )
        closes = closes[~closes.index.duplicated()]
    closes = closes.reindex(bars.index)
    missing = closes["factor"].isna().to_numpy()
    filled = closes["factor"].ffill().bfill().fillna(1.0).to_numpy(copy=True)
    if missing.any():
        notes.warn(
            f"{label} has no price on {counted(int(missing.sum()), 'bar')}, first at "
            f"{bars.index[missing.argmax()]}, so they are adjusted as their neighbours are"
        )
        # A change of factor within a run of missing values goes to the bar whose gap fits it best.
        gaps, rows = log_gaps(bars), np.flatnonzero(~missing)
        holes = np.flatnonzero(np.diff(rows) > 1)
        for last, following in zip(rows[holes], rows[holes + 1], strict=True):
            step = math.log(filled[following] / filled[last])
            first = last + 1 + np.abs(gaps[last + 1 : following + 1] + step).argmin()
            filled[first:following] = filled[following]
    notes.info(f"scaled the prices to {label}")
    has_adjustments = np.ptp(np.log(filled)) > ROUNDING
    scaled = _scaled(bars, filled)
    for name in PRICES:  # Rounding must not push a high that equals the close below it.
        exact = bars[name].to_numpy() == closes["raw"].to_numpy()
        scaled[name] = np.where(exact, closes["adjusted"], scaled[name])
    return scaled, has_adjustments & ~missing & ~np.r_[True, missing[:-1]]


def _by_actions(
    bars: pd.DataFrame,
    table: Table,
    times: pd.DatetimeIndex,
    roles: dict[str, int],
    decimal: str,
    options: Options,
    notes: Notes,
) -> pd.DataFrame:
    """Adjust by a total return or factor, then by splits, then by dividends and capital gains."""
    steps = _implied_steps(bars, table, times, roles, decimal, options, notes)
    if steps.any():
        bars = _scaled(bars, _factors(np.exp(steps)))
    ratios = np.ones(len(bars))
    if "split" in roles:
        ratios = actions.read_splits(table, roles["split"], times, bars, decimal)
    if count := int(np.count_nonzero(ratios[1:] != 1)):
        bars = _scaled(bars, _factors(ratios))
        notes.info(f"adjusted for {counted(count, 'split')} in {table.label(roles['split'])}")
    if ((steps > ROUNDING) & (steps < SMALLEST_SPLIT)).any():  # The steps include dividends.
        return bars

    paid: dict[str, np.ndarray] = {}
    for role in (role for role in ("dividend", "capital_gain") if role in roles):
        amounts = actions.read_dividends(table, roles[role], times, bars, decimal)
        amounts = (amounts * _factors(ratios * np.exp(steps)))[1:]
        if amounts.any():
            paid[role] = np.r_[
                0.0, np.where(amounts > 0, amounts / bars["close"].to_numpy()[:-1], 0)
            ]
    if not paid:
        return bars
    columns = {role: roles[role] for role in paid}
    yields, larger = np.sum([*paid.values()], axis=0), np.max([*paid.values()], axis=0)
    column, is_stated = next(iter(columns.values())), any(map(options.states, paid))
    label = " and ".join(map(table.label, columns.values()))
    if not is_stated and actions.is_yearly_rate(yields, bars.index):
        raise actions.not_dividends(table, column, "has a dividend on most bars")
    if (excess := (yields >= 1) | (yields < 0)).any():
        problem = f"has a dividend above the price at {bars.index[excess.argmax()]}"
        raise actions.not_dividends(table, column, problem)
    if len(paid) > 1:  # Yahoo's dividends may include the capital gains.
        apart, included = (actions.raw_price_log_odds(bars, each) for each in (yields, larger))
        yields = larger if included > max(apart, 0) + actions.DECISIVE else yields
    evidence = math.inf if is_stated else actions.raw_price_log_odds(bars, yields)
    # With these two columns and no adjusted close, yfinance has adjusted the prices itself.
    is_yfinance = {"dividends", "stocksplits"} <= {"".join(words(n[:80])) for n in table.names}
    if evidence < (actions.DECISIVE if is_yfinance and not count else -actions.DECISIVE):
        notes.info(
            f"took the prices to be adjusted for {label} already; if they are not, set ",
            columns_option(columns),
        )
        return bars
    done = f"adjusted for {counted(int((yields > 0).sum()), 'dividend')} in {label}"
    if count or evidence >= actions.DECISIVE:
        notes.info(done)
    else:
        notes.warn(
            f"{done}, though the prices do not show whether they already were: if so, set ",
            columns_option(dict.fromkeys(columns)),
        )
    return _scaled(bars, _factors(1 / (1 - yields)))


def _implied_steps(
    bars: pd.DataFrame,
    table: Table,
    times: pd.DatetimeIndex,
    roles: dict[str, int],
    decimal: str,
    options: Options,
    notes: Notes,
) -> np.ndarray:
    """Each bar's log adjustment, from a total-return column or else an adjustment factor."""
    readers = {"total_return": actions.steps_of_returns, "adj_factor": actions.steps_of_factor}
    for role in (role for role in readers if role in roles):
        column, label = roles[role], table.label(roles[role])
        values = pd.Series(read_numbers(table.columns[column], decimal)[0], times)
        values = values[np.isfinite(values)].groupby(level=0).first().reindex(bars.index)
        steps = readers[role](values, bars)
        is_valid = values.notna().any() and actions.are_actions(steps, bars)
        if is_valid and not steps.any():
            continue
        if is_valid and role == "adj_factor" and not options.states(role):
            # Vendors also list a factor beside prices that are already adjusted.
            yields = np.where(steps > ROUNDING, -np.expm1(-steps), 0)
            is_valid = actions.raw_price_log_odds(bars, yields) > -actions.DECISIVE
        if is_valid:
            notes.info(f"adjusted the prices by {label}")
            return steps
        notes.warn(
            f"{label} does not fit the prices as dividends and splits would, so they are not "
            "adjusted by it: correct it, or leave it out with ",
            columns_option({role: None}),
        )
    return np.zeros(len(bars))


def _factors(ratios: np.ndarray) -> np.ndarray:
    """Cumulative back-adjustment factors, given the ratio by which each open divides the price."""
    return 1 / np.r_[np.cumprod(ratios[:0:-1])[::-1], 1.0]


def _scaled(bars: pd.DataFrame, factors: np.ndarray) -> pd.DataFrame:
    """Scale the prices, and restate the volume across splits unless the vendor already has."""
    scaled = bars.assign(**{name: bars[name] * factors for name in PRICES})
    steps, volume = np.diff(np.log(factors), prepend=np.log(factors[0])), bars["volume"].to_numpy()
    steps[np.abs(steps) < SMALLEST_SPLIT] = 0
    as_raw = as_restated = 0.0
    for row in np.flatnonzero(steps):
        before = np.median(volume[max(row - _VOLUME_BARS, 0) : row])
        if before and (after := np.median(volume[row : row + _VOLUME_BARS])):
            as_raw += abs(math.log(after / before) - steps[row])
            as_restated += abs(math.log(after / before))
    return (
        scaled.assign(volume=volume / _factors(np.exp(steps))) if as_raw < as_restated else scaled
    )
