"""Notes and warnings, which go to stderr so that stdout holds only the result."""

import re
import sys
import warnings
from typing import Any


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


def plain_warnings(debug: bool = False) -> None:
    """Show each of Python's warnings once, and without the source line that raised it."""
    shown: set[str] = set()

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        text = re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message))  # Gymnasium colours its own.
        if text not in shown:
            shown.add(text)
            warn(text)

    warnings.showwarning = show
    # Lightning's advice on its own arguments, which a user of the command cannot act on.
    warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
    if not debug:  # The traceback of an async env, whose error is then raised.
        warnings.filterwarnings("ignore", message=r".*ERROR: ", module="gymnasium")
    # Each env warns again of a leaking column, which was reported when the features were fitted.
    warnings.filterwarnings("ignore", message=r"column .* seems to know the future")
