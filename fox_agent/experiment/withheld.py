"""What stands in a stored feature for a value that it did not use. Stored files name this class."""

from typing import Any, NoReturn

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor"
_SPECIAL = (
    "getattr call bool hash str repr format bytes fspath int float index neg len iter contains "
    "getitem setitem enter eq ne lt le gt ge"
)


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

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WithheldError(self._name)


for _method in [*_SPECIAL.split(), *(side + op for op in _BINARY.split() for side in ("", "r"))]:
    setattr(Withheld, f"__{_method}__", Withheld._refuse)
