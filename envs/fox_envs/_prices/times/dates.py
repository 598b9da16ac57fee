# ruff: noqa: RUF001
"""Parsing one date or time of day in many locales, and inferring a column's date order."""

import datetime as dt
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fox_envs._errors import BarsError, Option
from fox_envs._prices.notes import Notes, quoted
from fox_envs._prices.table import Table
from fox_envs._prices.vocabulary import fold

# English, German, French, Spanish, Portuguese, Italian, Dutch, Polish, Turkish and Russian.
# A word names a month if it is a prefix of that month's names and of no other's.
_MONTHS = [
    fold(names).split()
    for names in (
        "january januar jänner janvier enero janeiro gennaio januari stycznia ocak января январь",
        "february februar février febrero fevereiro febbraio februari lutego şubat февраля февраль",
        "march märz maerz mrz mars marzo março maart mrt marca mart марта",
        "april avril abril aprile kwietnia nisan апреля апрель",
        "may mai mayo maio maggio mei maja mayis мая май",
        "june juni juin junio junho giugno czerwca haziran июня июнь",
        "july juli juillet julio julho luglio lipca temmuz июля июль",
        "august août agosto augustus sierpnia ağustos августа",
        "september septembre septiembre setembro settembre września eylül сентября сентябрь",
        "october oktober octobre octubre outubro ottobre października ekim октября октябрь",
        "november novembre noviembre novembro listopada kasim ноября ноябрь",
        "december dezember décembre diciembre dezembro dicembre grudnia aralik декабря декабрь",
    )
]
_IGNORED_WORDS = re.compile(
    r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(diens|donners|frei|sams|sonn)tag|mittwoch"
    r"|mo|di|mi|do|fr|sa|so|st|nd|rd|th|of|de|at|[年月日火水木金土]|" + fold("년|월|일|г")
)
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "EST": -5, "EDT": -4, "PST": -8, "PDT": -7, "CET": 1}
_ZONES |= {"CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "HKT": 8}
_CLOCK = re.compile(
    r"(\d\d?)(?::(\d\d)(?::(\d\d)(?:[.,:](\d+))?)?)?[\s-]*(?:([ap])\.?\s?m\.?(?![a-z]))?\s*"
    r"([a-z][a-z/_]*)?\s*(?:([+-])(\d\d?):?(\d\d)?)?\s*(?:utc|\(.*\)|\[.*\])?",
    re.IGNORECASE,
)
# Splits a cell into its date and its time of day. Also valid in Arrow's regex syntax.
DATE_AND_CLOCK = (
    r"^(?P<date>.*?)(?:(?:^|[\sT_,@-]+)(?P<clock>\d\d?(?::\d\d|[\s-]?[AaPp][Mm]\b).*))?$"
)
# A number that a spreadsheet has given thousands marks, such as 1,700,000,000.
GROUPED = r"\d{1,3}([.,\s]\d{3}){2,6}"
# Regex rewrites of other layouts to "<date> <hh:mm...>".
REORDERINGS = (
    (r"^(\D+\d\d?) (\d\d?:\d\d.*) (\d{4})$", r"\1 \3 \2"),  # Tue Jan 2 09:30:00 UTC 2024
    (r"^(\d\d?:[\d:]+(?: ?[AaPp][Mm])?)[ ,]+(\w+[-./ ]\w+,?[-./ ]\d+)$", r"\2 \1"),  # 09:30 2/1/24
    (r"^([^:\s]{9,11})[D:](\d\d:\d\d:)", r"\1 \2"),  # 2024-01-02D09:30:00, 02Jan2024:09:30:00
    (r"^(\d+[-./]\d+[-./]\d+) (\d\d?)\.(\d\d)\.(\d\d)$", r"\1 \2:\3:\4"),
    (r"^(\d+[-./]\d+[-./]\d+) (\d\d)[.h](\d\d)$", r"\1 \2:\3"),
    (r"(?:上午|午前|오전) ?(\d\d?:[\d:]+)", r"\1 AM"),
    (r"(?:下午|午後|오후) ?(\d\d?:[\d:]+)", r"\1 PM"),
    (r"[, ](?:星期|周)?[一二三四五六日]$", ""),  # the day of the week
)
# 20240102 0930, with or without marks, seconds and a fraction.
COMPACT = r"^((?:18|19|20)\d\d[-./]?[01]\d[-./]?[0-3]\d)[ T_-]*([0-2]\d)([0-5]\d)([0-5]\d)?\.?(\d*)"

_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


class Date(NamedTuple):
    numbers: tuple[int, int, int]
    # The field orders that are possible, such as "dmy" and "mdy".
    orders: tuple[str, ...]
    short_year: bool = False

    def read(self, order: str) -> dt.date | None:
        """The date under `order`, or under its own if it has only one. None if impossible."""
        if len(self.orders) == 1:
            order = self.orders[0]
        elif order not in self.orders:
            return None
        year, month, day = (self.numbers[order.index(part)] for part in "ymd")
        if self.short_year:
            year += 2000 if 2000 + year <= dt.date.today().year + 1 else 1900
        try:
            return dt.date(year, month, day) if 1700 <= year <= 2200 else None
        except ValueError:
            return None


class TimeOfDay(NamedTuple):
    microseconds: int
    offset: int | None  # minutes ahead of UTC
    zone: str  # a name whose offset is not known


def parse_date(text: str) -> Date | None:
    tokens = re.findall(r"\d+|[^\W\d_]+", fold(text))
    names = [token for token in tokens if not token.isdecimal()]
    months = [month for month in map(_month, names) if month]
    if len(months) > 1 or not all(_month(name) or _IGNORED_WORDS.fullmatch(name) for name in names):
        return None
    digits = [token for token in tokens if token.isdecimal()]
    if len(digits) == 1 and not months:
        digits = _split_digits(digits[0])
    if len(digits) == 3 and len(digits[0]) == 3 and digits[0][0] == "1":
        digits[0] = str(int(digits[0]) + 1911)  # Taiwan counts years from 1912
    if any(len(part) not in (1, 2, 4) for part in digits):
        return None
    long = [len(part) == 4 for part in digits]
    numbers = [int(part) for part in digits]

    orders: tuple[str, ...]
    if months:
        if long == [True]:
            return Date((numbers[0], months[0], 1), ("ymd",))
        if len(digits) != 2 or all(long):
            return None
        orders = ("ymd",) if long[0] else ("dmy",) if long[1] else ("dmy", "ymd")
        return Date((numbers[0], months[0], numbers[1]), orders, not any(long))
    if sorted(long) == [False, True] and not re.fullmatch(r"\d+[.,]\d+", text):
        return Date((max(numbers), min(numbers), 1), ("ymd",))
    if len(digits) != 3 or long[1] or sum(long) > 1:
        return None
    orders = ("ymd",) if long[0] else ("dmy", "mdy") if long[2] else ("dmy", "mdy", "ymd")
    return Date((numbers[0], numbers[1], numbers[2]), orders, not any(long))


def parse_clock(text: str) -> TimeOfDay | None:
    if not text:
        return TimeOfDay(0, None, "")
    if len(text) > 120 or not (match := _CLOCK.fullmatch(text)):
        return None
    hour, minute, second = (int(part or 0) for part in match.group(1, 2, 3))
    fraction, half, zone, sign, zone_hours, zone_minutes = match.groups("")[3:]
    if half:
        if hour > 12:
            return None
        hour = hour % 12 + 12 * (half in "pP")
    seconds = 3600 * hour + 60 * minute + second
    if minute > 59 or second > 59 or seconds > 86_400 or int(zone_hours or 0) > 14:
        return None
    microseconds = seconds * 10**6 + int(fraction[:6].ljust(6, "0"))
    if sign:
        return TimeOfDay(
            microseconds, int(f"{sign}1") * (60 * int(zone_hours) + int(zone_minutes or 0)), ""
        )
    if zone.upper() in _ZONES:
        return TimeOfDay(microseconds, 60 * _ZONES[zone.upper()], "")
    return TimeOfDay(microseconds, None, zone)


@lru_cache(maxsize=4096)
def looks_like_time(cell: str) -> bool:
    """Whether a cell can be a date. A number can if it fits serial days or an epoch."""
    if len(cell) > 80:
        return False
    if re.fullmatch(r"-?\d+([.,]\d*)?([eE]\+?\d+)?", cell):
        value = abs(float(cell.replace(",", ".")))
        return 1e4 <= value < 1e19
    if re.match(COMPACT, cell) or re.fullmatch(GROUPED, cell):
        return True
    for pattern, replacement in REORDERINGS:
        cell = re.sub(pattern, replacement, cell)
    parts = re.match(DATE_AND_CLOCK, cell)
    date = parse_date(parts["date"]) if parts else None
    return date is not None and any(map(date.read, date.orders))


@lru_cache(maxsize=1024)
def _month(word: str) -> int | None:
    found = [n for n, names in enumerate(_MONTHS, 1) if any(m.startswith(word) for m in names)]
    return found[0] if len(found) == 1 and len(word) >= 3 else None


def _split_digits(digits: str) -> list[str]:
    """Split a date that has no separators. A spreadsheet may have dropped its leading zero."""
    if len(digits) == 8 and digits[:2] in ("18", "19", "20") and int(digits[4:6]) <= 12:
        return [digits[:4], digits[4:6], digits[6:]]
    if len(digits) in (5, 6, 7, 8):
        digits = digits.zfill(len(digits) + len(digits) % 2)
        return [digits[:2], digits[2:4], digits[4:]]
    return [digits]


def choose_order(
    dates: list[Date | None],
    spellings: list[str],
    day_of_row: np.ndarray,
    table: Table,
    dayfirst: bool | None,
    notes: Notes,
) -> str:
    """The one order of day, month and year that fits the whole column."""
    ambiguous = {at: date for at, date in enumerate(dates) if date and len(date.orders) > 1}
    if not ambiguous:
        return "ymd"
    allowed = {None: ("dmy", "mdy", "ymd"), True: ("dmy",), False: ("mdy", "ymd")}[dayfirst]
    if not any("mdy" in date.orders for date in ambiguous.values()):
        allowed = ("dmy", "ymd")  # the month is a word, so dayfirst does not apply
    readings = {order: [date.read(order) for date in ambiguous.values()] for order in allowed}
    fewest = min(reading.count(None) for reading in readings.values())
    orders = [order for order in allowed if readings[order].count(None) == fewest]

    if "ymd" in orders and len(orders) > 1:
        # With two-digit years, the wrong reading leaps by years from row to row.
        def total_jump(order: str) -> int:
            days = [day.toordinal() for day in readings[order] if day]
            return int(np.abs(np.diff(days)).sum())

        other = min(total_jump(order) for order in orders[:-1])
        if total_jump("ymd") == other and dayfirst is None:
            notes.warn(f"assumed that the year comes last in {quoted(spellings[min(ambiguous)])}")
        orders = ["ymd"] if total_jump("ymd") < other else orders[:-1]
    if len(orders) > 1 and readings["dmy"] != readings["mdy"]:
        pairs = zip(ambiguous, readings["dmy"], readings["mdy"], strict=True)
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
        notes.info(f"dates are {_ORDER_NAMES[orders[0]]}")
    return orders[0]
