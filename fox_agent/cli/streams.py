"""Keep stdout for the result: print warnings to stderr, and handle a closed pipe."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fox_agent.errors import printable
from fox_agent.experiment.messages import message_of

_GYMNASIUMS_COLOURS = re.compile(r"\x1b\[\d+m(?:WARN: )?(.*)\x1b\[0m", re.DOTALL)


class OutputClosed(Exception):
    """The reader of stdout, such as `head`, has closed the pipe."""


@contextmanager
def printing() -> Iterator[None]:
    """Turn a broken pipe in this block into `OutputClosed`. Elsewhere it may be an env's."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise OutputClosed from None


def plain_warnings(debug: bool = False) -> None:
    """Show each of Python's warnings once, and without the source line that raised it."""
    shown: set[str] = set()

    def show(warning: Any, *details: Any, **more: Any) -> None:
        coloured = _GYMNASIUMS_COLOURS.fullmatch(str(warning))
        text = printable(coloured[1]) if coloured else message_of(warning).command
        if text not in shown:
            shown.add(text)
            with printing():
                print(f"warning: {text}", file=sys.stderr, flush=True)

    warnings.showwarning = show  # type: ignore[assignment]
    # Warnings about a run are part of the command's output, whatever PYTHONWARNINGS says.
    warnings.filterwarnings("always", category=UserWarning, module=r"fox_agent\.cli")
    if not debug:  # Gymnasium's traceback of an async env, whose error is then raised.
        warnings.filterwarnings("ignore", message=r"\x1b\[\d+mERROR: ")
