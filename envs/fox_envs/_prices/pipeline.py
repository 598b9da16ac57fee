"""From a table to clean bars: the steps, in order."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError
from fox_envs._prices import adjustment, cleaning, funding
from fox_envs._prices.bar_ends import as_starts
from fox_envs._prices.cleaning import bad_time, timed_rows
from fox_envs._prices.columns import symbols
from fox_envs._prices.columns.inference import complete_roles
from fox_envs._prices.columns.roles import named_roles, stated_roles
from fox_envs._prices.columns.values import are_trades, read_values
from fox_envs._prices.notes import Notes, counted
from fox_envs._prices.options import Options
from fox_envs._prices.resampling import RESAMPLE, resampled
from fox_envs._prices.table import SPENT, Table
from fox_envs._prices.times.detection import with_whole_times
from fox_envs._prices.times.parsing import read_times, shared_dayfirst
from fox_envs._prices.vocabulary import ACTIONS, OHLCV, has_role, meaning


def interpret(table: Table, options: Options, notes: Notes) -> pd.DataFrame:
    if not len(table):
        raise BarsError("there are no rows")
    table, in_header = symbols.pick_columns(table, options.symbol)
    table, stated, time_columns = with_time_columns(table, options)
    table.names = [
        "" if column in time_columns and name == "Price" else name
        for column, name in enumerate(table.names)
    ]
    roles, in_names = named_roles(table, stated, options.symbol, notes)
    labels = symbols.symbol_columns(table, roles.pop("symbol", None))
    labels = [c for c in labels if c not in time_columns and not options.rules_out("symbol")]
    if options.symbol and not (in_header or in_names):
        others = [c for c in _spare(table, roles, time_columns) if c not in labels]
        whole, table = table, symbols.pick_rows(table, labels, others, options.symbol, notes)
        if options.dayfirst is None and len(table) < len(whole):
            options = replace(options, dayfirst=shared_dayfirst(whole, time_columns))

    times = read_times(table, time_columns, options, notes)
    if times.isna().all():
        # Trades with no header often begin with an id.
        may_be_trades = options.resample is None and not any(table.names)
        advice = (" If these are trades, ", *RESAMPLE) if may_be_trades else ()
        raise BarsError(*bad_time(table, time_columns, 0).parts, *advice)
    roles = complete_roles(table, roles, time_columns, times, options, notes)
    if options.rules_out("volume"):
        roles.pop("volume", None)
    listed = {role: roles[role] for role in ACTIONS if role in roles}
    actions = adjustment.action_roles(table, listed, options)
    roles = {role: column for role, column in roles.items() if role not in ACTIONS}
    if "adj_close" in actions:  # A line may end before its empty dividend and split cells.
        roles["adj_close"] = actions["adj_close"]
    table, times = timed_rows(table, times, time_columns, roles, options.funding, notes)
    if labels:
        may_join = bool(options.symbol) or not options.one_of_many
        symbols.check_one_symbol(table, labels[0], times, may_join, notes)

    roles |= actions
    values, decimal = read_values(table, roles, time_columns, options, notes)
    times = as_starts(times, ~np.isnan(values["close"]), table, time_columns, notes)
    spare = [] if options.rules_out("symbol") else _spare(table, roles, time_columns)
    spare = [column for column in spare if column not in labels[:1]]
    trades = are_trades(roles, options)
    refuse = partial(symbols.refuse_unnamed_symbols, table, spare, times, options.symbol)
    bars = cleaning.clean(table, times, values, roles, None if trades else refuse, options, notes)
    symbols.doubt_unnamed_symbols(table, spare, values["close"], bool(labels), notes)
    bars = adjustment.adjusted(
        bars, table, times, values["close"], actions, decimal, options, notes
    )
    adjustment.doubt_unused(table, roles | listed, actions, options, notes)
    if options.resample is not None:
        bars = resampled(bars, options.resample, trades, notes)
    _keep_payments(bars, table, times, values, options, notes)
    if spent := adjustment.spent_columns(table, listed, bars.columns[len(OHLCV) :]):
        bars.attrs[SPENT] = spent
    if options.doubt:
        cleaning.doubt(bars, options.negative_prices, notes)
    notes.say(f"read {counted(len(bars), 'bar')} from {bars.index[0]} to {bars.index[-1]}")
    return bars


def with_time_columns(table: Table, options: Options) -> tuple[Table, dict[str, int], list[int]]:
    """The table, the roles that `columns=` states, and the columns that hold the time."""
    table, stated, time_columns = stated_roles(table, options.columns)
    if not time_columns:
        are_joined = options.resample is not None
        table, time_columns = with_whole_times(table, set(stated.values()), are_joined)
    return table, stated, time_columns


def _keep_payments(
    bars: pd.DataFrame,
    table: Table,
    times: pd.DatetimeIndex,
    values: dict[str, np.ndarray],
    options: Options,
    notes: Notes,
) -> None:
    """Put each funding payment on a bar, and mark the other columns that cannot serve as one."""
    earlier = table.attrs.get(funding.INCOMPLETE, ())
    all_kept = len(bars) == len(times) and options.resample is None
    at_risk = set() if all_kept else values.keys() - {options.funding}
    if incomplete := [
        name
        for name in bars.columns[len(OHLCV) :]
        if name in earlier
        or (name in at_risk and funding.loses_payments(values[name], times, bars[name]))
    ]:
        bars.attrs[funding.INCOMPLETE] = incomplete
    if (name := options.funding) is not None:
        if not all_kept:
            bars[name] = funding.funding_on_bars(values[name], times, bars.index, name, notes)
        funding.funding_rates(bars, name)


def _spare(table: Table, roles: dict[str, int], time_columns: list[int]) -> list[int]:
    """The columns that could name instruments, whatever they are called."""
    taken = {*roles.values(), *time_columns}
    return [
        column
        for column, name in enumerate(table.names)
        if column not in taken and (meaning(name) is None or has_role(name, "symbol"))
    ]
