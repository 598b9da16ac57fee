"""What stands in a stored feature for a value that it did not use. Stored files name this class."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor"
_SPECIAL = (
    "getattr call bool hash str repr format bytes fspath int float index neg len iter contains "
    "getitem setitem enter eq ne lt le gt ge"
)
_USED: ContextVar[list[str] | None] = ContextVar("used", default=None)


class WithheldError(BaseException):
    """A feature used the `Withheld` value ``args[0]``.

    It is no `Exception`, which the feature or a library might swallow and give other values.
    """


class Withheld:
    """Raises on any use, so that a feature never computes with something else in silence."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return Withheld, (self._name,)

    def __deepcopy__(self, memo: Any) -> "Withheld":
        """A copy, such as pandas makes of ``attrs``, is no use."""
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if (used := _USED.get()) is not None:
            used.append(self._name)
        raise WithheldError(self._name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads it. Outside a feature it must answer, or pickling would fail."""
        return Withheld if _USED.get() is None else self._refuse()


@contextmanager
def watching() -> Iterator[None]:
    """For a feature's call. It raises even if the error was swallowed, as by pandas' `isin`."""
    token = _USED.set(used := list[str]())
    try:
        yield
    finally:
        _USED.reset(token)
        if used:
            raise WithheldError(used[0])


for _method in [*_SPECIAL.split(), *(side + op for op in _BINARY.split() for side in ("", "r"))]:
    setattr(Withheld, f"__{_method}__", Withheld._refuse)
