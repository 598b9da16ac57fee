"""``fox-agent train`` and ``fox-agent walk-forward``."""

import argparse
from pathlib import Path

from fox_agent.cli.output import show_results
from fox_agent.cli.parser import source_of
from fox_agent.experiment import train, walk_forward
from fox_agent.experiment.config import CONFIG_SUFFIXES


def run(arguments: argparse.Namespace) -> int:
    words, resume = list(arguments.sources), arguments.resume
    if resume and Path(resume).is_file():  # A source that followed the flag.
        words.append(resume)
        resume = True
    elif resume == "":
        resume = words.pop(0) if words and Path(words[0]).is_dir() else True
    configs = [word for word in words if word.lower().endswith(CONFIG_SUFFIXES)]
    trained = (walk_forward if arguments.command == "walk-forward" else train)(
        source_of([word for word in words if word not in configs]),
        config=configs + ([arguments.config] if arguments.config else []),
        resume=resume,
        overwrite=arguments.overwrite,
        progress=not arguments.quiet,
        **arguments.settings,
    )
    show_results(trained, arguments.json)
    return 0
