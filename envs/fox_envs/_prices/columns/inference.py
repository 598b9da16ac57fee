"""Column roles inferred from the values, where the names do not give them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError, Option
from fox_envs._prices.columns.numbers import choose_decimal, read_numbers
from fox_envs._prices.columns.values import is_a_price
from fox_envs._prices.notes import Notes, columns_option
from fox_envs._prices.options import Options
from fox_envs._prices.resampling import RESAMPLE, are_irregular
from fox_envs._prices.table import SAMPLE_ROWS, Table
from fox_envs._prices.vocabulary import CORPORATE_ACTIONS, PRICES, has_role, meaning, words

_COLUMNS = Option("columns")
# Names of a trade's size. They apply only to trades: beside bars, "amount" is often the turnover.
_SIZES = {"size", "amount", "sz", "q", "s", "lots", "units", "contracts"}


def infer_missing_roles(
    table: Table,
    roles: dict[str, int],
    time_columns: Sequence[int],
    times: pd.DatetimeIndex,
    options: Options,
    notes: Notes,
) -> dict[str, int]:
    """Infer the missing price roles from the values, or raise."""
    missing = [role for role in PRICES if role not in roles]
    if not missing:
        return roles
    rows = np.flatnonzero(~times.isna())[: 2 * SAMPLE_ROWS]
    sample = table.rows(rows[np.argsort(times.asi8[rows], kind="stable")])
    free = [
        column
        for column, name in enumerate(table.names)
        if column not in (*time_columns, *map(roles.get, CORPORATE_ACTIONS[1:]))
        and (meaning(name) is None or column in [roles.get(role) for role in PRICES])
    ]
    try:
        decimal = options.decimal or choose_decimal(sample, [free, []], Notes())
    except BarsError:
        decimal = "."  # Either mark keeps the prices' order. `read_values` raises later.
    numbers = {column: read_numbers(sample.columns[column], decimal)[0] for column in free}
    numbers = {c: values for c, values in numbers.items() if np.isfinite(values).mean() > 0.5}

    if (found := _infer_ohlcv(numbers, roles)) is not None:
        report = notes.warn if any(table.names[c] for c in found.values()) else notes.info
        report("told the columns apart by their values, not by name; if wrongly, set ", _COLUMNS)
        return found | roles

    if (lone := _single_price(table, roles, numbers, times, options, notes)) is not None:
        return lone
    for role in ("open", "close"):
        # With columns={"high": "Close"}, the column "Close" still serves as the close.
        lent = [c for r, c in roles.items() if r in PRICES and has_role(table.names[c], role)]
        roles = roles if role in roles or not lent else roles | {role: lent[0]}
    if not (missing := [role for role in PRICES if role not in roles]):
        return roles
    has_some_price = len(missing) < len(PRICES)
    raise BarsError(
        f"cannot tell which column is the {' or the '.join(missing)}. {table.describe_columns()} "
        "Say which by name or position, as in ",
        columns_option(
            dict.fromkeys(missing if has_some_price or len(numbers) > 3 else ["close"], "...")
        ),
        *((". One column can take several roles.",) if has_some_price else ()),
        *(() if has_some_price or options.resample else (". If these are trades, ", *RESAMPLE)),
    )


def _single_price(
    table: Table,
    roles: dict[str, int],
    numbers: dict[int, np.ndarray],
    times: pd.DatetimeIndex,
    options: Options,
    notes: Notes,
) -> dict[str, int] | None:
    """The roles for a table with one price per row: a series of closes, or trades."""
    is_resampled, irregular = options.resample is not None, are_irregular(times)
    if is_resampled and irregular:
        # Beside trades, a letter such as "l" or "c" stands for something else.
        letters = [r for r in PRICES if r in roles and len(table.names[roles[r]]) == 1]
        stated = options.columns if isinstance(options.columns, Mapping) else ()
        roles = {r: c for r, c in roles.items() if r not in letters or r in stated}
    if is_resampled and "volume" not in roles:
        size = _named_size(table, set(roles.values()))
        roles = roles if size is None else roles | {"volume": size}
    if not roles.keys() & set(PRICES):
        free = {c: values for c, values in numbers.items() if c not in roles.values()}
        if len(numbers) == 1:
            roles = roles | {"close": next(iter(numbers))}
        elif (is_resampled or irregular) and (found := _price_and_size(free)):
            if not is_resampled:
                raise BarsError("these seem to be trades, not bars: ", *RESAMPLE)
            roles = found | roles
            report = notes.info if len(numbers) == 2 else notes.warn
            report("told the trades' columns apart by their values; if wrongly, set ", _COLUMNS)
    if roles.keys() & set(PRICES) != {"close"}:
        return None
    close = numbers.get(roles["close"], np.zeros(1))
    if sum(np.isclose(values, close, rtol=0.1).mean() > 0.5 for values in numbers.values()) >= 4:
        return None  # Four columns near the close are an unrecognised OHLC, not a single price.
    if not (is_resampled or options.is_portfolio_asset):
        notes.warn(
            f"{table.label(roles['close'])} is the only price, so it also serves as open, "
            "high and low: orders fill at the next close",
            *((". If these are trades, ", *RESAMPLE) if irregular else ()),
        )
    return dict.fromkeys(PRICES, roles["close"]) | roles


def _infer_ohlcv(numbers: dict[int, np.ndarray], known: dict[str, int]) -> dict[str, int] | None:
    """Find OHLC as four adjacent columns, of which one is nearly always the maximum and one the
    minimum. The volume is looked for after them."""
    columns = list(numbers)
    for at in range(len(columns) - 3):
        four = columns[at : at + 4]
        values = np.column_stack([numbers[column] for column in four])
        usable = (values > 0).all(axis=1)
        if not usable.any() or (found := _ohlc_order(values[usable])) is None:
            continue
        roles = {role: four[position] for role, position in zip(PRICES, found, strict=True)}
        if any(known.get(role, column) != column for role, column in roles.items()):
            continue
        _, high, low, close = values[usable][:, found].T
        after = columns[at + 4 :][:2]
        if len(after) == 2 and _is_running_total(numbers[after[0]], numbers[after[1]]):
            after = after[1:]
        for column in after:
            if not is_a_price(numbers[column][usable], high, low, close):
                if not (numbers[column] < 0).any():
                    roles["volume"] = column
                break
        return roles
    return None


def _ohlc_order(values: np.ndarray) -> list[int] | None:
    """The positions of open, high, low and close among four columns of rows in time order."""
    top, bottom = values.max(axis=1, keepdims=True), values.min(axis=1, keepdims=True)
    highest, lowest = (values == top).mean(axis=0), (values == bottom).mean(axis=0)
    high = max((1, 0, 2, 3), key=lambda position: highest[position])
    low = max((p for p in (2, 0, 1, 3) if p != high), key=lambda position: lowest[position])
    if min(highest[high], lowest[low]) < 0.9 or np.median(top / bottom) > 2:
        return None
    # An open is nearer to the close before it than a close is to the open before it.
    first, second = (position for position in range(4) if position not in (high, low))
    forward = np.abs(values[1:, first] - values[:-1, second]).sum()
    backward = np.abs(values[1:, second] - values[:-1, first]).sum()
    enough = len(values) >= 5
    if enough and backward < 0.7 * forward:
        return [second, high, low, first]
    if (high, low) == (1, 2) or (enough and forward < 0.7 * backward):
        return [first, high, low, second]
    return None


def _is_running_total(total: np.ndarray, part: np.ndarray) -> bool:
    adds_up = (np.diff(total) == part[1:]) & (part[1:] > 0)
    return len(np.unique(part[1:][adds_up])) > 2 and bool(adds_up.mean() > 0.5)


def _named_size(table: Table, taken: set[int]) -> int | None:
    for column, name in enumerate(table.names):
        own = [word for word in words(name) if word not in ("trade", "last", "base")]
        if column not in taken and len(own) == 1 and own[0] in _SIZES:
            cells = table.columns[column][:20].to_pylist()
            if any(str(cell)[-1:].isdecimal() and not str(cell)[0].isalpha() for cell in cells):
                return column
    return None


def _price_and_size(numbers: dict[int, np.ndarray]) -> dict[str, int]:
    """Trades' columns: the first that moves like a price, and the nearest possible size."""
    known = {column: values[np.isfinite(values)] for column, values in numbers.items()}
    columns = [column for column, values in known.items() if not _are_ids(values)] or list(known)
    steady = [column for column in columns if _moves_like_price(known[column])]
    if not steady:
        return {}
    price = max(steady, key=lambda column: bool(np.ptp(known[column])))
    sizes = [c for c in columns if c != price and not _tracks_price(numbers[c], numbers[price])]
    size = min(sizes, key=lambda column: (abs(column - price), column < price), default=None)
    return {"close": price} | ({} if size is None else {"volume": size})


def _are_ids(values: np.ndarray) -> bool:
    whole = len(values) > 2 and not (values % 1).any()
    return bool(
        whole and len(np.unique(values)) == len(values) and (np.diff(values) > 0).mean() > 0.9
    )


def _moves_like_price(values: np.ndarray) -> bool:
    values = values[values != 0]
    if not len(values) or (values < 0).any():
        return False
    return len(values) == 1 or bool(np.abs(np.diff(np.log(values))).mean() < 0.05)


def _tracks_price(values: np.ndarray, price: np.ndarray) -> bool:
    """Whether `values` stay within 2% of `price`, as an ask does of a bid."""
    return bool(np.isclose(values, price, rtol=0.02).mean() > 0.9)
