"""Total-return prices: back-adjusting bars for dividends and splits."""

import math
from collections.abc import Collection

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError, Option
from fox_envs._prices import actions
from fox_envs._prices.notes import PRICES, Notes, columns_option, counted
from fox_envs._prices.options import Options
from fox_envs._prices.splits import doubt_jumps, log_gaps, matching_splits, stated_splits
from fox_envs._prices.table import Table
from fox_envs._prices.values import read_adjusted_close
from fox_envs._prices.vocabulary import words

ACTIONS = ("adj_close", "dividend", "split")
# Keys in `attrs` that keep a second load from adjusting again: the action columns that were kept
# as extras, and the times, in microseconds, of the jumps that were accepted.
SPENT, REAL_JUMPS = "spent_columns", "real_jumps"
# A change of the adjustment factor beyond this is a split. One below the other is rounding.
_SMALLEST_SPLIT, _ROUNDING = math.log(1.2), 1e-4
_VOLUME_BARS = 20


def action_roles(table: Table, roles: dict[str, int], options: Options) -> dict[str, int]:
    """Those of the action columns in `roles` that may adjust the prices."""
    if options.adjust and "adj_close" not in roles:
        raise BarsError(
            Option("adjust", "True"),
            f" needs an adjusted close. {table.inventory()} Name it with ",
            Option("columns", '{"adj_close": ...}'),
            ".",
        )
    if options.adjust is not None:
        return {"adj_close": roles["adj_close"]} if options.adjust else {}
    spent = {name.casefold() for name in table.attrs.get(SPENT, ())}
    return {
        role: column
        for role, column in roles.items()
        if not options.rules_out(role) and table.names[column].casefold() not in spent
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
    """`times` and `close` are of all `table`'s rows. An adjusted close covers every action."""
    real, closes = np.isin(bars.index.asi8, table.attrs.get(REAL_JUMPS, ())), None
    if "adj_close" in roles:
        values = read_adjusted_close(table, roles["adj_close"], ~np.isnan(close), decimal)
        closes = pd.DataFrame({"adjusted": values, "raw": close}, times)
        closes = closes[((closes > 0) & np.isfinite(closes)).all(axis=1)]
    if closes is not None and len(closes):
        bars, vouched = _by_adjusted_close(bars, closes, table.label(roles["adj_close"]), notes)
        real |= vouched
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
        notes.say(f"adjusted for {counted(len(splits), 'split')}: {dates}")
    if options.doubt:
        doubt_jumps(bars, real, options, notes)
    if real.any() or options.adjust is False:
        accepted = [row for row in matching_splits(bars) if real[row] or options.adjust is False]
        bars.attrs |= {REAL_JUMPS: bars.index.asi8[accepted].tolist()} if accepted else {}
    return bars


def spent_columns(table: Table, roles: dict[str, int], kept: Collection[str]) -> list[str]:
    names = {table.names[roles[role]].casefold() for role in ACTIONS if role in roles}
    return [name for name in kept if name.casefold() in names]


def _by_adjusted_close(
    bars: pd.DataFrame, closes: pd.DataFrame, label: str, notes: Notes
) -> tuple[pd.DataFrame, np.ndarray]:
    """The bars, and those whose jumps are real, since the vendor adjusted for others only."""
    closes = closes.assign(factor=closes["adjusted"] / closes["raw"])
    if (closes["factor"] == 1).all():
        return bars, np.zeros(len(bars), bool)
    if not closes.index.is_unique:
        each = closes["factor"].groupby(level=0)
        if (differ := each.max() / each.min() > 1 + _ROUNDING).any():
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
        # A dividend or a split within a hole goes to the bar whose gap fits it best.
        gaps, rows = log_gaps(bars), np.flatnonzero(~missing)
        holes = np.flatnonzero(np.diff(rows) > 1)
        for last, following in zip(rows[holes], rows[holes + 1], strict=True):
            step = math.log(filled[following] / filled[last])
            first = last + 1 + np.abs(gaps[last + 1 : following + 1] + step).argmin()
            filled[first:following] = filled[following]
    notes.say(f"scaled the prices to {label}")
    vouches = np.ptp(np.log(filled)) > _ROUNDING
    scaled = _scaled(bars, filled)
    for name in PRICES:  # Rounding must not push a high that equals the close below it.
        exact = bars[name].to_numpy() == closes["raw"].to_numpy()
        scaled[name] = np.where(exact, closes["adjusted"], scaled[name])
    return scaled, vouches & ~missing & ~np.r_[True, missing[:-1]]


def _by_actions(
    bars: pd.DataFrame,
    table: Table,
    times: pd.DatetimeIndex,
    roles: dict[str, int],
    decimal: str,
    options: Options,
    notes: Notes,
) -> pd.DataFrame:
    ratios = np.ones(len(bars))
    if "split" in roles:
        ratios = actions.read_splits(table, roles["split"], times, bars, decimal)
    if count := int(np.count_nonzero(ratios[1:] != 1)):
        bars = _scaled(bars, _factors(ratios))
        notes.say(f"adjusted for {counted(count, 'split')} in {table.label(roles['split'])}")
    if (column := roles.get("dividend")) is None:
        return bars

    amounts = actions.read_dividends(table, column, times, bars, decimal) * _factors(ratios)
    yields = np.r_[0.0, np.where(amounts[1:] > 0, amounts[1:] / bars["close"].to_numpy()[:-1], 0)]
    if not yields.any():
        return bars
    label, is_stated = table.label(column), options.states("dividend")
    if not is_stated and actions.is_yearly_rate(yields, bars.index):
        raise actions.not_dividends(table, column, "has a dividend on most bars")
    if (excess := (yields >= 1) | (yields < 0)).any():
        problem = f"has a dividend above the price at {bars.index[excess.argmax()]}"
        raise actions.not_dividends(table, column, problem)
    evidence = math.inf if is_stated else actions.evidence_of_drops(bars, yields)
    # With these two columns and no adjusted close, yfinance has adjusted the prices itself.
    is_yfinance = {"dividends", "stocksplits"} <= {"".join(words(n[:80])) for n in table.names}
    if evidence < (actions.DECISIVE if is_yfinance and not count else -actions.DECISIVE):
        notes.say(
            f"took the prices to be adjusted for {label} already; if they are not, set ",
            columns_option({"dividend": column}),
        )
        return bars
    done = f"adjusted for {counted(int((yields > 0).sum()), 'dividend')} in {label}"
    if count or evidence >= actions.DECISIVE:
        notes.say(done)
    else:
        notes.warn(
            f"{done}, though the prices do not show whether they already were: if so, set ",
            columns_option({"dividend": None}),
        )
    return _scaled(bars, _factors(1 / (1 - yields)))


def _factors(ratios: np.ndarray) -> np.ndarray:
    """What each bar's prices are multiplied by, where prices are divided by `ratios` at opens."""
    return 1 / np.r_[np.cumprod(ratios[:0:-1])[::-1], 1.0]


def _scaled(bars: pd.DataFrame, factors: np.ndarray) -> pd.DataFrame:
    """The volume is restated in the latest shares too, unless the vendor has done that."""
    scaled = bars.assign(**{name: bars[name] * factors for name in PRICES})
    steps, volume = np.diff(np.log(factors), prepend=np.log(factors[0])), bars["volume"].to_numpy()
    steps[np.abs(steps) < _SMALLEST_SPLIT] = 0
    as_raw = as_restated = 0.0
    for row in np.flatnonzero(steps):
        before = np.median(volume[max(row - _VOLUME_BARS, 0) : row])
        if before and (after := np.median(volume[row : row + _VOLUME_BARS])):
            as_raw += abs(math.log(after / before) - steps[row])
            as_restated += abs(math.log(after / before))
    return (
        scaled.assign(volume=volume / _factors(np.exp(steps))) if as_raw < as_restated else scaled
    )
