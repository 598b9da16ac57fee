"""The loader's steps in order, from a `Table` of raw cells to clean bars."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError
from fox_envs._prices import adjustment, cleaning, funding
from fox_envs._prices.bar_ends import to_bar_starts
from fox_envs._prices.cleaning import bad_time, drop_untimed_rows
from fox_envs._prices.columns import symbols
from fox_envs._prices.columns.inference import infer_missing_roles
from fox_envs._prices.columns.roles import named_roles, stated_roles
from fox_envs._prices.columns.values import are_trades, read_values
from fox_envs._prices.notes import Notes, counted
from fox_envs._prices.options import Options
from fox_envs._prices.resampling import RESAMPLE, resampled
from fox_envs._prices.table import APPLIED, Table
from fox_envs._prices.times.detection import assemble_time_columns
from fox_envs._prices.times.parsing import read_times, shared_dayfirst
from fox_envs._prices.vocabulary import CORPORATE_ACTIONS, OHLCV, has_role, meaning


def table_to_bars(table: Table, options: Options, notes: Notes) -> pd.DataFrame:
    """Select the symbol, parse times, assign roles, parse values, clean, adjust and resample."""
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
        others = [c for c in _unassigned(table, roles, time_columns) if c not in labels]
        whole, table = table, symbols.pick_rows(table, labels, others, options.symbol, notes)
        if options.dayfirst is None and len(table) < len(whole):
            options = replace(options, dayfirst=shared_dayfirst(whole, time_columns))

    times = read_times(table, time_columns, options, notes)
    if times.isna().all():
        # Trades with no header often begin with an id.
        may_be_trades = options.resample is None and not any(table.names)
        advice = (" If these are trades, ", *RESAMPLE) if may_be_trades else ()
        raise BarsError(*bad_time(table, time_columns, 0).parts, *advice)
    roles = infer_missing_roles(table, roles, time_columns, times, options, notes)
    if options.rules_out("volume"):
        roles.pop("volume", None)
    listed = {role: roles[role] for role in CORPORATE_ACTIONS if role in roles}
    actions = adjustment.action_roles(table, listed, options)
    roles = {role: column for role, column in roles.items() if role not in CORPORATE_ACTIONS}
    if "adj_close" in actions:  # A line may end before its empty dividend and split cells.
        roles["adj_close"] = actions["adj_close"]
    table, times = drop_untimed_rows(table, times, time_columns, roles, options.funding, notes)
    if labels:
        may_join = bool(options.symbol) or not options.is_portfolio_asset
        symbols.check_one_symbol(table, labels[0], times, may_join, notes)

    roles |= actions
    values, decimal = read_values(table, roles, time_columns, options, notes)
    times = to_bar_starts(times, ~np.isnan(values["close"]), table, time_columns, notes)
    unassigned = [] if options.rules_out("symbol") else _unassigned(table, roles, time_columns)
    unassigned = [column for column in unassigned if column not in labels[:1]]
    trades = are_trades(roles, options)
    refuse = partial(symbols.refuse_unnamed_symbols, table, unassigned, times, options.symbol)
    bars = cleaning.clean(table, times, values, roles, None if trades else refuse, options, notes)
    symbols.warn_of_unnamed_symbols(table, unassigned, values["close"], bool(labels), notes)
    bars = adjustment.adjusted(
        bars, table, times, values["close"], actions, decimal, options, notes
    )
    adjustment.warn_of_unused_actions(table, roles | listed, actions, options, notes)
    if options.resample is not None:
        bars = resampled(bars, options.resample, trades, notes)
    _assign_funding(bars, table, times, values, options, notes)
    if applied := adjustment.applied_columns(table, listed, bars.columns[len(OHLCV) :]):
        bars.attrs[APPLIED] = applied
    if options.check_quality:
        cleaning.warn_of_suspect_prices(bars, options.negative_prices, notes)
    notes.info(f"read {counted(len(bars), 'bar')} from {bars.index[0]} to {bars.index[-1]}")
    return bars


def with_time_columns(table: Table, options: Options) -> tuple[Table, dict[str, int], list[int]]:
    """Returns the table, the roles given in `columns=`, and the time columns."""
    table, stated, time_columns = stated_roles(table, options.columns)
    if not time_columns:
        is_resampled = options.resample is not None
        table, time_columns = assemble_time_columns(table, set(stated.values()), is_resampled)
    return table, stated, time_columns


def _assign_funding(
    bars: pd.DataFrame,
    table: Table,
    times: pd.DatetimeIndex,
    values: dict[str, np.ndarray],
    options: Options,
    notes: Notes,
) -> None:
    """Assign funding payments to bars, and mark the extra columns that lost any values."""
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


def _unassigned(table: Table, roles: dict[str, int], time_columns: list[int]) -> list[int]:
    """The columns without a role, any of which could hold symbols."""
    taken = {*roles.values(), *time_columns}
    return [
        column
        for column, name in enumerate(table.names)
        if column not in taken and (meaning(name) is None or has_role(name, "symbol"))
    ]
