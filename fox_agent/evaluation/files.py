"""The text files of a run: versioned JSON and the list of trades, each written atomically."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.atomic import replacing

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8"))


def to_json(document: dict[str, Any]) -> str:
    """Versioned, strict JSON: a figure that is not finite becomes null."""
    return json.dumps({"format": FORMAT_VERSION, **_finite(document)}, indent=2, allow_nan=False)


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_text(path, to_json(document) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        version = int(document.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is damaged: restore it, or train again") from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, and this fox-agent reads format {FORMAT_VERSION}: "
            "upgrade fox-agent"
        )
    return document


def write_trades(path: Path, trades: pd.DataFrame) -> None:
    """A series is named after its file, and a spreadsheet must not run that name as a formula."""
    names = trades["series"].astype(str).str.replace(r"^(?=[-=+@\t\r])", "'", regex=True)
    write_text(path, trades.assign(series=names).to_csv(index=False, float_format="%.10g"))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
