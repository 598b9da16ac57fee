"""Tell env ids from price files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PRICE_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".dat", ".parquet", ".pq", ".xls", ".xlsx"),
    *(".gz", ".bz2", ".xz", ".zip", ".zst"),
)


def source_settings(words: Sequence[str]) -> dict[str, Any]:
    """The setting that the command line's positional arguments stand for."""
    for word in words:
        if Path(word).is_dir():
            raise IsADirectoryError(
                f"{word} is a folder: name the price files in it, or add --resume if it is a run"
            )
    if not words:
        return {}
    if len(words) > 1 or Path(words[0]).exists() or words[0].lower().endswith(_PRICE_SUFFIXES):
        return {"prices": tuple(words)}
    return {"env": words[0]}
