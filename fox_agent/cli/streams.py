"""The two streams: warnings go to stderr, so that stdout holds only the result."""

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
    """The reader of the output, such as `head`, has seen enough."""


@contextmanager
def printing() -> Iterator[None]:
    """Within this block a broken pipe is the output's. Elsewhere it may be an env's."""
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
    # Cautions about a run are part of the command's output, whatever PYTHONWARNINGS says.
    warnings.filterwarnings("always", category=UserWarning, module=r"fox_agent\.cli")
    if not debug:  # Gymnasium's traceback of an async env, whose error is then raised.
        warnings.filterwarnings("ignore", message=r"\x1b\[\d+mERROR: ")
