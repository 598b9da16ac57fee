"""Whether a column's dates have the day, the month or the year first."""

import re

import numpy as np

from fox_envs._errors import BarsError, Option
from fox_envs._prices.calendar import (
    Date,
)
from fox_envs._prices.notes import Notes, quoted
from fox_envs._prices.table import Table

_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


def choose_order(
    dates: list[Date | None],
    spellings: list[str],
    day_of_row: np.ndarray,
    table: Table,
    dayfirst: bool | None,
    notes: Notes,
) -> str:
    """The one order of day, month and year that fits the whole column."""
    open_ones = {at: date for at, date in enumerate(dates) if date and len(date.orders) > 1}
    if not open_ones:
        return "ymd"
    allowed = {None: ("dmy", "mdy", "ymd"), True: ("dmy",), False: ("mdy", "ymd")}[dayfirst]
    if not any("mdy" in date.orders for date in open_ones.values()):
        allowed = ("dmy", "ymd")  # the month is a word, so dayfirst has nothing to settle
    readings = {order: [date.read(order) for date in open_ones.values()] for order in allowed}
    fewest = min(reading.count(None) for reading in readings.values())
    orders = [order for order in allowed if readings[order].count(None) == fewest]

    if "ymd" in orders and len(orders) > 1:
        # With two-digit years, the wrong reading leaps by years from row to row.
        def travel(order: str) -> int:
            days = [day.toordinal() for day in readings[order] if day]
            return int(np.abs(np.diff(days)).sum())

        other = min(travel(order) for order in orders[:-1])
        if travel("ymd") == other and dayfirst is None:
            notes.warn(f"assumed that the year comes last in {quoted(spellings[min(open_ones)])}")
        orders = ["ymd"] if travel("ymd") < other else orders[:-1]
    if len(orders) > 1 and readings["dmy"] != readings["mdy"]:
        pairs = zip(open_ones, readings["dmy"], readings["mdy"], strict=True)
        at = next(at for at, one, other in pairs if one != other)
        example = f"{quoted(spellings[at])} on {table.place(int((day_of_row == at).argmax()))}"
        if fewest or not re.search(r"\d\.\s?\d+\.", spellings[at]):
            raise BarsError(
                f"the dates are ambiguous: {example} could be day first or month first. Set ",
                Option("dayfirst", "True"),
                " or ",
                Option("dayfirst", "False"),
                ".",
            )
        notes.warn(
            f"assumed day first, as is usual with dots, in {example}; else set ",
            Option("dayfirst", "False"),
        )
    else:
        notes.say(f"dates are {_ORDER_NAMES[orders[0]]}")
    return orders[0]
