"""The names of a run folder's files. Whatever else is in the folder is the user's.

config.yaml                 every setting: it is what marks a folder as a run
bars-0.parquet ...          the prices as they were loaded
functions.pkl               the pickled feature functions
[fold-1/]features.json      the features' normalisation, fitted on the training period
data.json                   series, periods and the loader's notes, written after those
[fold-1/]seed-0/            best.ckpt, last.ckpt, TensorBoard's events and training.json
metrics.json, equity.csv, positions.csv, trades.csv, report.html, evaluations/
search.json, trials/        a search's scores, and the trials that are training
recipe/                     for a refit, the results of the run whose recipe it follows
targets.parquet             for a backtest, the positions that it was given from Python
checksums.json
tested.json                 the trials made here, kept when the run is overwritten
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from fox_agent.io.checksums import MANIFEST

CONFIG, FUNCTIONS, TESTED = "config.yaml", "functions.pkl", "tested.json"
SEARCH, TRIALS, RECIPE, TARGETS = "search.json", "trials", "recipe", "targets.parquet"
EVALUATIONS, METRICS = "evaluations", "metrics.json"
RESULTS = (
    *("equity.csv", "positions.csv", "trades.csv", "round_trips.csv", "report.html"),
    METRICS,  # Written last, so it marks the others as complete.
)
JOB_FILES = ("best.ckpt", "last.ckpt", "training.json")


def _any_of(*names: str) -> str:
    return "|".join(map(re.escape, names))


_RESULT = _any_of(*RESULTS, MANIFEST)
_JOB_FILE = _any_of(*JOB_FILES, MANIFEST, "hparams.yaml") + r"|events\.out\.tfevents\..*"
_FOLDER = re.compile(rf"fold-\d+|(fold-\d+/)?seed-\d+|{RECIPE}|{EVALUATIONS}(/[^/]+)?")
_ENTRY = re.compile(
    rf"{_any_of(CONFIG, FUNCTIONS, SEARCH, TRIALS, TARGETS, 'data.json')}|bars-\d+\.parquet"
    rf"|(fold-\d+/)?({_any_of('features.json', MANIFEST)}|seed-\d+/({_JOB_FILE}))"
    rf"|({RECIPE}/)?({_RESULT})|{EVALUATIONS}/[^/]+/({_RESULT}|{_any_of(TESTED)})"
)
_PARTIAL = re.compile(r"\.([^/]+)\.\w+\.partial$")  # What a killed `atomic.replacing` leaves.


def bars_file(index: int | str) -> str:
    """The name of a run's copy of the series with this index."""
    return f"bars-{index}.parquet"


def run_entries(folder: Path, prefix: str = "") -> Iterator[str]:
    """The relative paths in ``folder`` that belong to a run, each folder before its contents."""
    for entry in sorted(folder.iterdir()):
        name = prefix + entry.name
        if _FOLDER.fullmatch(name) and entry.is_dir():
            yield name
            yield from run_entries(entry, f"{name}/")
        elif _ENTRY.fullmatch(_PARTIAL.sub(r"\1", name)):
            yield name
