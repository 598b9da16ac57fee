"""From text in any encoding to UTF-8."""

import re

from fox_envs._errors import BarsError, Option
from fox_envs._prices.notes import Notes
from fox_envs._prices.vocabulary import known_names

HEAD_BYTES = 4096
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_EASTERN = ("gb18030", "cp932", "cp949", "cp950")
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1254", *_EASTERN, "latin-1")


def to_utf8(data: bytes, encoding: str | None, notes: Notes) -> bytes:
    """The text in UTF-8, with no byte-order mark and with plain line feeds."""
    if encoding is not None or not data.isascii() or b"\0" in data[:1000]:
        if encoding is None:
            encoding = guess_encoding(data)
            if encoding != "utf-8":
                notes.say(f"read the text as {encoding}")
        try:
            data = data.decode(encoding).replace("\ufeff", "").encode()
        except (UnicodeError, LookupError) as error:
            raise BarsError(
                f"the text is not {encoding} ({error}): set ", Option("encoding")
            ) from error
    data = data.rstrip(b"\0\x1a")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def guess_encoding(data: bytes) -> str:
    head = data[:HEAD_BYTES]
    is_wide = b"\0" in head.rstrip(b"\0")  # Zeros at the end are only padding.
    if not is_wide and _decodes(data, "utf-8"):
        return "utf-8"

    import chardet

    # Rows of numbers would drown the few words. And chardet is offered only one single-byte page,
    # since it takes a lone pound sign or no-break space for a Cyrillic or Polish letter.
    words = dict.fromkeys(w for w in re.split(rb"[\0\d,;\t\r\n]+", head) if not w.isascii())
    guess = chardet.detect(
        head if is_wide else b" ".join(words),
        include_encodings=(*_WIDE, "utf-8", "cp1252", *_EASTERN),
        compat_names=False,
    )["encoding"]
    if guess in _WIDE:
        return guess
    if not re.search(rb"[\x80-\xff]{2}", head):  # Accents that stand alone are no Eastern script.
        guess = None
    elif guess == "big5hkscs":  # chardet's name for every kind of Big5
        guess = "cp950"

    # A header is too short for statistics, but only the right encoding makes known names of it.
    def merit(page: str) -> tuple[int, bool]:
        return known_names(re.split(r'[,;\t|"\r\n]+', head.decode(page, "replace"))), page == guess

    ranked = ("utf-8", *sorted(_CODE_PAGES, key=merit, reverse=True))
    return next(encoding for encoding in ranked if _decodes(data, encoding))


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeError:
        return False
    return True
