"""Nested dicts of arrays, stored as flat fields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fox_agent.errors import InvalidInputError, InvalidTypeError

Path = tuple[str | int, ...]


class Nesting:
    """Where each field lies in a nest of dicts. The one field of a bare array has an empty path."""

    def __init__(self, paths: Sequence[Sequence[str | int]]) -> None:
        self.paths = [tuple(path) for path in paths]
        self.names = [_name(path) for path in self.paths]
        self.is_flat = all(len(path) == 1 and type(path[0]) is str for path in self.paths)
        if len(set(self.names)) < len(self.names):
            raise InvalidInputError(f"Two of the fields {self.names} have one name. Rename one.")

    @classmethod
    def of(cls, value: Any) -> Nesting:
        return cls([path for path, _ in _leaves(value, ())])

    def flatten(self, value: Any) -> Mapping[str, Any]:
        """The arrays by name. The caller checks that these are the names it stores."""
        if self.is_flat and type(value) is dict:
            return value
        return {_name(path): leaf for path, leaf in _leaves(value, ())}

    def nest(self, leaves: Sequence[Any]) -> Any:
        if self.is_flat:
            return dict(zip(self.names, leaves))  # noqa: B905 - on every draw
        if not self.paths[0]:
            return leaves[0]
        root: dict[Any, Any] = {}
        for (*parents, key), leaf in zip(self.paths, leaves, strict=True):
            branch = root
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[key] = leaf
        return root

    def to_plain(self) -> list[list[str | int]]:
        return [list(path) for path in self.paths]

    @classmethod
    def for_fields(cls, saved: Any, names: Sequence[str]) -> Nesting:
        """From `to_plain`. A state from before fields could nest has None."""
        nesting = cls([[name] for name in names] if saved is None else saved)
        if nesting.names != [str(name) for name in names]:
            raise InvalidInputError("The saved replay is damaged: its nesting lacks its fields.")
        return nesting


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not isinstance(value, Mapping):
        yield path, value
        return
    where = f"Field {_name(path)!r}" if path else "The observation"
    if not value.keys():
        raise InvalidInputError(f"{where} is an empty dict. Give it an array, or leave it out.")
    for key, part in value.items():
        if type(key) not in (str, int):
            raise InvalidTypeError(f"{where} has the key {key!r}. Keys must be str or int.")
        yield from _leaves(part, (*path, key))


def _name(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:]) if path else "<array>"
