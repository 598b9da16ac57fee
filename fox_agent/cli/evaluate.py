"""``fox-agent evaluate``."""

import argparse

from fox_agent.cli.output import show_results
from fox_agent.cli.parser import source_of
from fox_agent.experiment import Run


def run(arguments: argparse.Namespace) -> int:
    results = Run.open(arguments.folder).evaluate(
        source_of(arguments.sources),
        out=arguments.destination,
        overwrite=arguments.overwrite,
        trust=arguments.trust,
        seed=arguments.episode_seed,
        **arguments.settings,
    )
    show_results(results, arguments.json)
    return 0
