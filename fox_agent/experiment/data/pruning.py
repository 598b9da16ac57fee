"""Prune a feature function's unused state before it is pickled, since that may hold secrets.

Pickling ``lambda bars: bars.rolling(feed.window)`` captures all of ``feed``, its class, and
whatever those refer to. Here each value that could hold a secret is replaced by a `Withheld`
placeholder. Bisection then finds those without which the function fails or changes its output, and
they are restored.

Floats and small integers are always kept. So is an object or a function that the remaining code
names, since an untaken branch may need it. Text is kept only if it is used, or is a word or a date
in a lookup table. No value is ever changed: if an unused credential cannot be withheld, the feature
is refused.
"""

from __future__ import annotations

import datetime
import io
import numbers
import os
import pickle
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np

from fox_agent.errors import InvalidInputError

_SHORT_TEXT, _SMALL_INTEGER = 3, 100_000
# A longer sequence is a lookup table, whose unused entries later bars may need.
_MAX_RECORD_FIELDS = 6
_WORD = "(?:[A-Z]?[a-z]{1,13}|[A-Z]{1,8})"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_YEAR = r"(?:19|20)\d\d"
_WORD_OR_DATE = re.compile(
    rf"{_WORD}(?:[ _-]{_WORD})?"
    rf"|(?=.*(?:{_YEAR}|\d[:/]\d))(?:{_MONTH}|\d{{1,9}}(?!\d)|[ :/.,+TZQWFY-]){{1,20}}"
)
# The usual prefixes of API keys, a JSON Web Token, and a URL with a password.
_CREDENTIAL = re.compile(
    r"\b(?:[sr]k[-_](?:live|test|proj|ant)[-_]|gh[pos]_|xox[bp]-|AKIA)[\w-]{10}"
    r"|\beyJ[\w-]+\.eyJ|://[^\s/:]*:[^\s/@{%$<]+@"
)

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor"
_SPECIAL = (
    "getattr call bool hash str repr format bytes fspath int float index neg len iter contains "
    "getitem setitem enter eq ne lt le gt ge"
)
_USED: ContextVar[list[str] | None] = ContextVar("used", default=None)


class _Candidate(NamedTuple):
    """A value that may be withheld, identified by its attribute or key and its text or type."""

    name: str
    content: str | bytes | type

    @property
    def is_text(self) -> bool:
        return not isinstance(self.content, type)


def dumps(value: Any) -> bytes:
    """Pickle with cloudpickle, with `os.environ` by reference."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def copied(function: Any) -> Any:
    """A deep copy with nothing withheld, so that calling it changes none of the user's objects."""
    return pickle.loads(dumps(_Copier(function, (), lambda candidate, is_structure: False).load()))


def pruned(
    name: str, function: Any, is_same: Callable[[Any], bool], public: Collection[str]
) -> Any:
    """A copy of ``function``, the feature ``name``, with its unused state withheld.

    Args:
        is_same: Whether a copy gives the values that ``function`` does.
        public: Text that is no secret.
    """
    kept: set[_Candidate] = set()
    unused: set[_Candidate] = set()

    def works(copier: _Copier) -> bool:
        try:
            return is_same(pickle.loads(dumps(copier.load())))
        except (Exception, WithheldError):
            return False

    def needed(candidates: list[_Candidate]) -> list[_Candidate]:
        group = {*candidates}
        if works(_Copier(function, public, lambda candidate, is_structure: candidate in group)):
            return []
        half = len(candidates) // 2
        return needed(candidates[:half]) + needed(candidates[half:]) if half else candidates

    def smallest(altered: str | bytes | None = None) -> _Copier:
        def withholds(candidate: _Candidate, is_structure: bool) -> bool:
            return not is_structure and candidate not in kept

        return _Copier(function, public, withholds, altered)

    if smallest().withheld and not is_same(copied(function)):
        raise pickle.PicklingError("it does not give the same values twice")
    # Each round looks inside the values that the previous round restored.
    while True:
        copier = smallest()
        named = [p for p in copier.withheld if not p.is_text and p.name in copier.names]
        if not named and (not copier.withheld or works(copier)):
            break
        untried = [candidate for candidate in copier.withheld if candidate not in unused]
        if not (more := named or (needed(untried))):
            raise pickle.PicklingError("what it uses cannot be told from what it does not")
        kept.update(more)
        unused.update(() if named else untried)
    # A literal, a key or an Enum member cannot be a placeholder. Alter it to see if it is used.
    for text, place in copier.credentials.items():
        if works(smallest(altered=text)):
            raise InvalidInputError(
                f"the feature {name!r} would store what looks like a credential, {place}, which "
                "changes none of its values: take it out, or read it from os.environ where it is "
                "needed"
            )
    return copier.load()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        for name in ("environ", "environb"):
            if value is getattr(os, name, None):  # Read where the feature runs, and never copied.
                return getattr, (os, name)
        return super().reducer_override(value)


class _Copier(_Pickler):
    """Pickles ``function`` in memory, with a placeholder for each value that is withheld.

    Args:
        withholds: Decides from a candidate, and whether it seems to be a name, a key or a table's
            entry.
        altered: A credential to corrupt, in a copy that only shows whether it is used.

    Attributes:
        withheld: The candidates that were left out.
        credentials: The credentials that remain, each with a description of where it is.
        names: The globals, attributes and keys that the remaining code refers to.
    """

    def __init__(
        self,
        function: Any,
        public: Collection[str],
        withholds: Callable[[_Candidate, bool], bool],
        altered: str | bytes | None = None,
    ) -> None:
        self._file, self._withholds, self._altered = io.BytesIO(), withholds, altered
        super().__init__(self._file)
        self.withheld: dict[_Candidate, None] = {}
        self.credentials: dict[str | bytes, str] = {}
        self.names = {"__del__"}
        self._public, self._structure = {*public}, set[object]()
        self._shared: list[Any] = []  # Objects that the copy gets by reference.
        self._seen: dict[int, Any] = {}  # Referenced, so that no id is reused.
        self._entries: set[tuple[int, int]] = set()
        self._named_tuples: set[tuple[int, ...]] = set()
        self._previous: Any = None
        self.dump(function)

    def load(self) -> Any:
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return shared[place]

        return Unpickler(io.BytesIO(self._file.getvalue())).load()

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        # Drop cloudpickle's tracking id, or loading would prune the user's own class in place.
        if isinstance(reduced, tuple) and isinstance(value, type) and len(reduced) > 2:
            make, (*arguments, _, extra), *state = reduced
            return make, (*arguments, None, extra), *state
        return reduced

    def persistent_id(self, value: Any) -> int | None:
        """Pickle calls this for every object, and for a dict's value right after its key."""
        key, self._previous = self._previous, value
        candidate = self._candidate(key if (id(key), id(value)) in self._entries else "", value)
        if candidate is not None and self._withholds(
            candidate, not candidate.name and candidate.content in self._structure
        ):
            self.withheld[candidate] = None
            return self._share(Withheld(candidate.name or "a text"))
        if candidate is not None and self._is_altered(value, "in a key, a set or an attribute"):
            return self._share(value[1:])
        if type(value) is CodeType:
            return self._share(self._constant(value))
        if type(value) is Withheld or isinstance(value, datetime.date) or _is_compiled(value):
            return self._share(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            self._inspect(value)
        return None

    def _share(self, value: Any) -> int:
        self._shared.append(value)
        return len(self._shared) - 1

    def _candidate(self, name: str, value: Any) -> _Candidate | None:
        is_special = name.startswith("__") and name.endswith("__") and name != "__doc__"
        if type(value) is Withheld or (is_special and not callable(value)):
            return None
        if isinstance(value, str | bytes):
            is_public = len(value) <= _SHORT_TEXT or value in self._public
            return None if is_public else _Candidate(name, value)
        return _Candidate(name, type(value)) if name and not _is_numeric(value) else None

    def _inspect(self, value: Any) -> None:
        """Note the keys, table entries and names in ``value``, before pickle visits them."""
        if isinstance(value, dict):
            items = dict.values(value)
            large = sum(type(item) is int and not _is_numeric(item) for item in items)
            has_amounts = large > 1 and _is_numeric([*items])
            for key, item in dict.items(value):
                if type(key) is str:
                    self._structure.add(key)
                if type(key) is not str or has_amounts or re.search(rf"^\d|{_YEAR}", key):
                    self._structure.update(_table_text([key, item]))
                else:
                    self._entries.add((id(key), id(item)))
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            self._named_tuples.add(tuple(map(id, value)))  # Pickle goes on with a plain tuple.
        elif isinstance(value, list | tuple | set | frozenset):
            if _is_table(value) and tuple(map(id, value)) not in self._named_tuples:
                self._structure.update(_table_text(value))
        elif isinstance(value, type | FunctionType):
            self._public.update((value.__module__, value.__qualname__, value.__name__))
        elif isinstance(value, ModuleType):
            self._public.add(value.__name__)

    def _constant(self, value: Any, function: str = "") -> Any:
        """Scan a code object, or a constant of ``function``, for names and credentials."""
        if type(value) is CodeType:
            self.names.update(value.co_names)
            constants = (self._constant(each, value.co_name) for each in value.co_consts)
            return value.replace(co_consts=tuple(constants))
        if type(value) in (tuple, frozenset):
            return type(value)(self._constant(each, function) for each in value)
        if type(value) is str:
            self.names.add(value)
        # Data loses its first character and a literal its last, so a lookup by it then fails.
        return value[:-1] if self._is_altered(value, f"in the code of {function}") else value

    def _is_altered(self, value: Any, place: str) -> bool:
        if not isinstance(value, str | bytes) or value in self._public or not _is_credential(value):
            return False
        self.credentials[value] = place
        return value == self._altered


def _is_compiled(value: Any) -> bool:
    """Whether compiled code unpickles ``value``. A pruned state could crash that code."""
    if type(value) is np.ndarray and value.dtype == object:  # Its items may be anything.
        return False
    return any(
        name in vars(kind) and not isinstance(vars(kind)[name], FunctionType | Withheld)
        for kind in type(value).__mro__
        if kind.__module__.partition(".")[0] not in sys.stdlib_module_names
        for name in ("__reduce__", "__reduce_ex__", "__setstate__")
    )


def _is_numeric(value: Any, depth: int = 3) -> bool:
    if type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        keys = value if type(value) is dict else ()
        has_secret = any(type(key) is str and _is_credential(key) for key in keys)
        return depth > 0 and not has_secret and all(_is_numeric(x, depth - 1) for x in items)
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufcmM"
    if type(value) is int:  # A large one may be an account number.
        return abs(value) < _SMALL_INTEGER or depth < 3
    return value is None or isinstance(value, numbers.Number)


def _is_table(rows: Collection[Any]) -> bool:
    """Whether a sequence is a lookup table: long, of one type, and not a command line."""
    return (
        len(rows) > _MAX_RECORD_FIELDS
        and len({type(row) for row in rows} - {type(None), float}) == 1
        and not any(type(row) is str and row.startswith("-") for row in rows)
    )


def _table_text(rows: Collection[Any], depth: int = 2) -> Iterator[str]:
    for row in rows:
        if type(row) is str and _WORD_OR_DATE.fullmatch(row):
            yield row
        elif type(row) in (list, tuple) and depth:
            yield from _table_text(row, depth - 1)


def _is_credential(text: str | bytes) -> bool:
    """Whether it has a known form, or a long run of random letters and digits outside a path."""
    if isinstance(text, bytes):
        return text.isascii() and _is_credential(text.decode())
    return bool(_CREDENTIAL.search(text)) or any(
        re.search(r"\d", run)
        and not re.fullmatch(r"([A-Za-z]{3,}\d{1,3})+", run)  # Such as sma20ema50macd12.
        and 3 * len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) > len(run)
        for run in re.findall(r"[A-Za-z\d]{16,}", re.sub(r"(^|:/)/[^\s?]*", " ", text))
    )


class WithheldError(BaseException):
    """A feature used the `Withheld` value named ``args[0]``.

    It is no `Exception`, so that an ``except Exception`` in the feature cannot hide it.
    """


class Withheld:
    """A placeholder that raises on any use, so a feature never silently computes with it.

    Stored files name this class. If it moves, add its old module to `user_code._MOVED`.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return Withheld, (self._name,)

    def __deepcopy__(self, memo: Any) -> Withheld:
        """Copying, as pandas does to ``attrs``, does not count as use."""
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if (used := _USED.get()) is not None:
            used.append(self._name)
        raise WithheldError(self._name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this, which counts as use. Outside a feature, pickle needs it."""
        return Withheld if _USED.get() is None else self._refuse()


@contextmanager
def tracking_withheld() -> Iterator[None]:
    """Raise if the block used a `Withheld`, even if the error was swallowed, as `isin` does."""
    token = _USED.set(used := list[str]())
    try:
        yield
    finally:
        _USED.reset(token)
        if used:
            raise WithheldError(used[0])


for _method in [*_SPECIAL.split(), *(side + op for op in _BINARY.split() for side in ("", "r"))]:
    setattr(Withheld, f"__{_method}__", Withheld._refuse)
