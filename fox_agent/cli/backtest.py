"""``fox-agent backtest``."""

import argparse

from fox_agent.cli.output import show_results
from fox_agent.experiment import backtest


def run(arguments: argparse.Namespace) -> int:
    tested = backtest(
        arguments.sources or None,
        config=arguments.config,
        overwrite=arguments.overwrite,
        trust=arguments.trust,
        progress=not arguments.quiet,
        **arguments.settings,
    )
    show_results(tested, arguments.json)
    return 0
