"""The options of `load_bars`, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MAX_BYTES = 2**31


@dataclass(frozen=True)
class Options:
    columns: Any = None
    dayfirst: bool | None = None
    decimal: str | None = None
    symbol: str | None = None
    encoding: str | None = None
    adjust: bool = False
    extra: Sequence[str] = ()
    all_extra: bool = False
    max_bytes: int = MAX_BYTES
    doubt: bool = True
