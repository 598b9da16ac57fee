"""The validated options of `load_bars`."""

import contextlib
import datetime as dt
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fox_envs._arguments import integer
from fox_envs._errors import EnvTypeError, EnvValueError
from fox_envs._prices.resampling import BarLength, as_length
from fox_envs._prices.vocabulary import CORPORATE_ACTIONS

MAX_BYTES = 2**31


@dataclass(frozen=True)
class Options:
    """The arguments of `load_bars`, and the flags that its internal callers set."""

    columns: Any = None
    dayfirst: bool | None = None
    decimal: str | None = None
    symbol: str | None = None
    encoding: str | None = None
    timezone: dt.tzinfo | None = None
    resample: BarLength | None = None
    sheet: str | None = None
    adjust: bool | None = None
    splits: Mapping[str, float] | str | None = None
    # The DataFrame columns that an env observes as features. They never adjust the prices.
    feature_columns: Sequence[str] = ()
    extra: Sequence[str] = ()
    all_extra: bool = False
    funding: str | None = None
    max_bytes: int = MAX_BYTES
    check_quality: bool = True  # whether to warn of suspect prices and jumps
    negative_prices: bool = False
    is_portfolio_asset: bool = False  # so empty cells are expected

    def __post_init__(self) -> None:
        for name in ("dayfirst", "adjust"):
            if (value := getattr(self, name)) not in (None, True, False):
                raise EnvValueError(f"{name} must be True, False or None, got {value!r}")
        if self.decimal not in (None, ".", ","):
            raise EnvValueError(f'decimal must be ".", "," or None, got {self.decimal!r}')
        if isinstance(self.columns, str) or not isinstance(self.columns, Mapping | Sequence | None):
            raise EnvTypeError(
                f'columns must be a list, or a dict like {{"close": "Last"}}: {self.columns!r}'
            )

    @property
    def stated_splits(self) -> Mapping[str, float]:
        return self.splits if isinstance(self.splits, Mapping) else {}

    def states(self, role: str) -> bool:
        """Whether `columns=` mentions this role, even as None."""
        return isinstance(self.columns, Mapping) and role in (*self.columns, *self.columns.values())

    def rules_out(self, role: str) -> bool:
        """Whether `columns=` says that no column has this role."""
        return isinstance(self.columns, Mapping) and is_none(role, self.columns.get(role, ""))


def as_options(
    *,
    symbol: object = None,
    timezone: str | dt.tzinfo | None = None,
    resample: object = None,
    sheet: object = None,
    max_bytes: int = MAX_BYTES,
    extra: Sequence[str] = (),
    funding: object = None,
    splits: object = None,
    **others: Any,
) -> Options:
    """Validate and convert the user's values."""
    if not isinstance(funding, str | None):
        raise EnvTypeError(f"funding must be the name of a column, got {funding!r}")
    return Options(
        extra=list(dict.fromkeys([*extra, *filter(None, [funding])])),
        funding=funding or None,
        splits=_as_splits(splits),
        symbol=None if symbol is None else str(symbol).strip(),
        timezone=as_zone(timezone),
        resample=as_length(resample),
        sheet=None if sheet is None else str(sheet).strip(),
        max_bytes=integer("max_bytes", max_bytes, 1),
        **others,
    )


def _as_splits(splits: Any) -> Mapping[str, float] | str | None:
    if splits is None or (isinstance(splits, str) and splits == "auto"):
        return splits
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        ratios = {f"{pd.Timestamp(str(day)):%Y-%m-%d}": float(r) for day, r in splits.items()}
        if all(0 < ratio < math.inf for ratio in ratios.values()):
            return ratios
    raise EnvValueError(
        'splits must be "auto", or new shares per old share by date, such as {"2020-08-31": 4}, '
        f"with 1 for a real move, got {splits!r}"
    )


def is_none(role: object, column: object) -> bool:
    """Whether `columns=` disables an optional role. On a command line, None arrives as text."""
    return role in ("volume", "symbol", *CORPORATE_ACTIONS) and str(column) in ("None", "null")


def as_zone(timezone: str | dt.tzinfo | None) -> dt.tzinfo | None:
    if timezone is None or isinstance(timezone, dt.tzinfo):
        return timezone
    try:
        return pd.DatetimeTZDtype(tz=str(timezone).strip() or "?").tz
    except (LookupError, ValueError, TypeError, OSError):
        raise EnvValueError(
            'timezone must be a name such as "America/New_York", or an offset such as "+10:00", '
            f"got {timezone!r}"
        ) from None
