"""Tell env ids from price files."""

from __future__ import annotations

import re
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
    return {"prices": tuple(words)} if words[1:] or _is_file_name(words[0]) else {"env": words[0]}


def _is_file_name(word: str) -> bool:
    """An id can hold a slash too, as ALE/Pong-v5 does, but it then ends with its version."""
    is_path = len(Path(word).parts) > 1 and not re.search(r"-v\d+$", word)
    return is_path or Path(word).exists() or word.lower().endswith(_PRICE_SUFFIXES)
