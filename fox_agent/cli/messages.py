"""Notes and warnings, which go to stderr so that stdout holds only the result."""

import sys
import warnings
from typing import Any


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


def plain_warnings() -> None:
    """Show each of Python's warnings once, and without the source line that raised it."""
    shown: set[str] = set()

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            warn(str(message))

    warnings.showwarning = show
    # Lightning's advice on its own arguments, which a user of the command cannot act on.
    warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
    # Each env warns again of a leaking column, which was reported when the features were fitted.
    warnings.filterwarnings("ignore", message=r"column .* seems to know the future")
