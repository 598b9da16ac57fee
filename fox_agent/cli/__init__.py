"""The ``fox-agent`` command."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence

from fox_agent.cli.parser import UsageError, parse
from fox_agent.cli.streams import OutputClosed, plain_warnings, printing
from fox_agent.experiment.interrupts import Interrupted
from fox_agent.experiment.messages import describe, message_of

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv``, by default the process's own, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        arguments = parse(words)
        if argv is None and arguments.command == "predict":
            # This short process would spend a third of its time in the garbage collector.
            gc.disable()
            atexit.register(gc.freeze)
        # Each command imports torch, pandas and the rest for itself, and only when it runs.
        with warnings.catch_warnings():
            plain_warnings(debug=arguments.debug)
            if arguments.command == "doctor":
                from fox_agent.cli import doctor

                with printing():
                    return doctor.run()
            from fox_agent.cli.commands import COMMANDS

            return COMMANDS[arguments.command](arguments)
    except Interrupted as stop:
        print(f"fox-agent: {message_of(stop).command}", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("fox-agent: interrupted", file=sys.stderr)
        return 130
    except OutputClosed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if "--debug" in words:
            raise
        print(f"fox-agent: error: {describe(error).command}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
