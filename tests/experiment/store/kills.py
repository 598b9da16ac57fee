"""Kill each command at each of its writes: python -m tests.experiment.store.kills [SCENARIO...]

After a kill the folder must answer as the old run or as the new one, and the command must go on to
the new one. test_kills.py does a part of this in the suite.
"""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

from fox_agent.errors import Refusal
from fox_agent.experiment import Results, Run, backtest, search, train
from fox_agent.experiment.store.layout import RESULTS
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import TINY

BARS = make_bars(340, momentum=-0.6)
QUICK = TINY | {"epochs": 1, "lookback": 16, "progress": False}
OUT = {"out": "work/run", "progress": False}
FEATURES = {"move": lambda bars: bars["close"].diff()}


def old_run():
    train(BARS[:300], features=FEATURES, seed=1, **QUICK | OUT).evaluate(fee=0.001)
    Path("work/run/notes.txt").write_text("mine")


def new_run(**more):
    train(BARS, features=FEATURES, **QUICK | OUT | more)


def searched(**more):
    search(BARS, {"gamma": (0.1, 0.9)}, **QUICK | OUT | {"trials": 1} | more)


def tested():
    train(BARS[:300], features=FEATURES, **QUICK | {"out": "tested"})


def refitted(source="tested", bars=BARS, **more):
    Run.open(source).refit(bars, **OUT | more)


def backtested(**more):
    backtest(BARS, (BARS["close"].diff() > 0).astype(float)[200:], **OUT | more)


def another_try():
    backtested(out="work/other")


def evaluated(**more):
    Run.open("work/run").evaluate(**more)


# By name: what is there before, and the command.
SCENARIOS = {
    "train": ([], new_run),
    "train-overwrite": ([old_run], lambda: new_run(overwrite=True)),
    "train-longer": ([new_run], lambda: train(resume="work/run", epochs=2, progress=False)),
    "search": ([], searched),
    "search-overwrite": ([old_run], lambda: searched(overwrite=True)),
    "search-longer": (
        [searched],
        lambda: search(resume="work/run", trials=2, progress=False),
    ),
    "refit": ([tested], refitted),
    "refit-overwrite": ([tested, old_run], lambda: refitted(overwrite=True)),
    "refit-itself": (
        [tested, lambda: refitted(bars=BARS[:320])],
        lambda: refitted("work/run", overwrite=True),
    ),
    "backtest": ([], backtested),
    "backtest-overwrite": ([old_run], lambda: backtested(overwrite=True)),
    "evaluate": ([old_run, another_try], evaluated),
    "evaluate-anew": ([old_run], lambda: evaluated(fee=0.002)),
    "evaluate-out": ([old_run], lambda: evaluated(fee=0.002, out="work/results")),
    "evaluate-overwrite": (
        [old_run, lambda: evaluated(fee=0.003, out="work/results")],
        lambda: evaluated(fee=0.002, out="work/results", overwrite=True),
    ),
}


def answers():
    """All that a reader can get, or None where there is no whole run."""
    try:
        run = Run.open("work/run")
        found = [run.settings, run.metrics, (equity := run.equity).to_csv(), run.trades.to_csv()]
    except FileNotFoundError:
        return None
    if "strategy" not in found[0]:
        found.append(run.predict(BARS))
    with contextlib.suppress(ValueError):  # Only a search has them.
        found.append(run.trials.to_csv())
    with contextlib.suppress(FileNotFoundError):
        other = Results(Path("work/results"), equity.index.dtype)
        found += [other.metrics, other.equity.to_csv(), other.trades.to_csv()]
    return found


@contextlib.contextmanager
def before_each_write(action):
    """Between two of these calls, no more changes on disk than the bytes of a partial file."""
    turn, is_acting = threading.RLock(), []

    def hooked(name, original):
        def write(path, *args, **kwargs):
            idle = {"mkdir": True, "unlink": False}.get(name) if not kwargs else None
            with turn:
                if not is_acting and (idle is None or os.path.lexists(path) != idle):
                    is_acting.append(True)
                    action()
                    is_acting.clear()
                # Only a power cut would tell a file that was synced from one that was not.
                return None if name == "fsync" else original(path, *args, **kwargs)

        return write

    names = ("mkdir", "rmdir", "rename", "replace", "link", "unlink", "fsync")
    with mock.patch.multiple(os, **{name: hooked(name, getattr(os, name)) for name in names}):
        yield


def killed_at(number, command):
    """Whether a fork of this process got as far as that write, and so was killed."""
    if not (child := os.fork()):
        count, status = itertools.count(), 1
        try:
            with before_each_write(
                lambda: next(count) == number and signal.raise_signal(signal.SIGKILL)
            ):
                command()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def restore(state):
    shutil.rmtree("work", ignore_errors=True)
    shutil.copytree(state, "work")


def prepare(name):
    """Leave the state before the command in `before`."""
    Path("work").mkdir()
    for step in SCENARIOS[name][0]:
        step()
    shutil.copytree("work", "before")
    return SCENARIOS[name][1]


def go_on(name, old, new):
    """Check what a kill left, and bring it to the new run. Says what was found and what it took."""
    found = now = answers()
    assert found in (old, new)
    for results in Path("work/run").glob("evaluations/*") if name == "evaluate-anew" else ():
        assert all((results / each).exists() for each in RESULTS)
    if name.startswith(("train", "search", "refit")):
        try:
            (search if name.startswith("search") else train)(resume="work/run", progress=False)
        except Refusal as refusal:
            assert found is None or "is not a search" in str(refusal)  # noqa: PT017
        else:
            now = answers()
            assert now in (old, new)
    how = "whole" if found == new else "resumed"
    if now != new or name == "evaluate-anew":
        SCENARIOS[name][1]()
        assert answers() == new
        how = "started again"
    if Path("before/run/notes.txt").exists():
        assert Path("work/run/notes.txt").read_text() == "mine"
    return "new" if found == new else "old" if found else "none yet", how


def sweep(name):
    command, outcomes = prepare(name), Counter()
    old = answers()
    command()
    new = answers()
    for number in itertools.count():
        restore("before")
        if not killed_at(number, command):
            return outcomes
        outcomes[go_on(name, old, new)] += 1


def main():
    warnings.simplefilter("ignore")
    with (
        mock.patch("fox_agent.evaluation.report.charts.svg", return_value="<svg></svg>"),
        mock.patch("fox_agent.evaluation.bootstrap._REPLICATES", 200),
    ):
        for name in sys.argv[1:] or SCENARIOS:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                os.environ["HOME"] = folder
                outcomes = sweep(name)
            print(f"{name}: {outcomes.total()} kills, {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    main()
