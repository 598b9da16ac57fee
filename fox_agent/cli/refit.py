"""``fox-agent refit``."""

import argparse

from fox_agent.cli.output import show_results
from fox_agent.experiment import Run


def run(arguments: argparse.Namespace) -> int:
    refitted = Run.open(arguments.folder).refit(
        arguments.sources or None,
        overwrite=arguments.overwrite,
        trust=arguments.trust,
        progress=not arguments.quiet,
        **arguments.settings,
    )
    show_results(refitted, arguments.json)
    return 0
