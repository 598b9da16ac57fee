"""The ``fox-agent`` command."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from fox_agent.cli.messages import plain_warnings
from fox_agent.cli.parser import UsageError, parse
from fox_agent.cli.stopping import Stopped

__all__ = ["main"]

# What bad input, a missing package or a full disk raises. Anything else keeps its traceback.
_EXPECTED = (ValueError, TypeError, OSError, MemoryError, ImportError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv``, by default the process's own, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        arguments = parse(words)
        # Each command imports torch, pandas and the rest for itself, and only when it runs.
        name = "train" if arguments.command == "walk-forward" else arguments.command
        command = importlib.import_module(f"fox_agent.cli.{name}")
        with warnings.catch_warnings():
            plain_warnings()
            status = command.run() if name == "doctor" else command.run(arguments)
        sys.stdout.flush()
        return status
    except Stopped as stop:
        print(f"fox-agent: {stop}", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("fox-agent: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _EXPECTED as error:
        if "--debug" in words:
            raise
        print(f"fox-agent: error: {_message(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _message(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error).strip() or type(error).__name__
