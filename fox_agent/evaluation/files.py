"""The text files of a run: versioned JSON and CSV tables, each written atomically."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.atomic import replacing
from fox_agent.errors import InvalidInputError

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8"))


def to_json(document: dict[str, Any]) -> str:
    """Versioned, strict JSON: a figure that is not finite becomes null."""
    finite = json.loads(json.dumps(document), parse_constant=lambda name: None)
    return json.dumps({"format": FORMAT_VERSION, **finite}, indent=2)


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_text(path, to_json(document) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        version = int(document.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _damaged(path) from None
    if version > FORMAT_VERSION:
        raise InvalidInputError(
            f"{path} has format {version}, and this fox-agent reads format {FORMAT_VERSION}: "
            "upgrade fox-agent"
        )
    return document


def write_table(path: Path, table: pd.DataFrame, *, exact: bool) -> None:
    """Numbers are written in full if ``exact``, and else to ten digits."""
    if "series" in table:
        names = {name: _as_text(name) for name in table["series"].unique()}
        table = table.assign(series=table["series"].map(names))
    write_text(path, table.to_csv(index=False, float_format=None if exact else "%.10g"))


def read_table(path: Path, series: Iterable[str], time_dtype: Any) -> pd.DataFrame:
    """What `write_table` was given, which had these names of series and this type of time."""
    import pandas as pd

    text = dict.fromkeys(["series", "time", "side", "reason"], str)
    try:
        types = defaultdict(lambda: float, text, seed=int)
        table = pd.read_csv(path, dtype=types, keep_default_na=False)
        times = pd.to_datetime(table["time"], utc=True, format="ISO8601")
    except (ValueError, KeyError):
        raise _damaged(path) from None
    table["time"] = times.dt.tz_convert(getattr(time_dtype, "tz", None)).astype(time_dtype)
    if "series" in table:
        table["series"] = table["series"].replace({_as_text(name): name for name in series})
    return table


def _as_text(name: str) -> str:
    """A user names a series, and a spreadsheet must not run that name as a formula."""
    return f"'{name}" if name.startswith(("-", "=", "+", "@", "\t", "\r")) else name


def _damaged(path: Path) -> InvalidInputError:
    return InvalidInputError(f"{path} is damaged: restore it, or train again")
