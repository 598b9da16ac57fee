"""A kill at any write leaves the old run or the new one. kills.py has the exhaustive sweep."""

import shutil
import sys
from pathlib import Path

import pytest

from fox_agent.experiment.store import staging
from fox_agent.experiment.store.layout import run_entries
from tests.experiment.conftest import OLD_BARS
from tests.experiment.store import kills

pytestmark = OLD_BARS


def files_of(folder):
    paths = {name: folder / name for name in (run_entries(folder) if folder.exists() else ())}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def states_during(command):
    """A copy of the work folder for each state that a kill could leave, but for partial files."""
    states = {}

    def snapshot():
        files = [path for path in Path("work").rglob("*") if path.is_file()]
        state = frozenset(
            (path, path.stat().st_ino)
            for path in files
            if path.suffix != ".partial" and ".fox-old" not in path.parts
        )
        if state not in states:
            states[state] = Path(shutil.copytree("work", f"state-{len(states)}"))

    with kills.before_each_write(snapshot):
        command()
    return list(states.values())


@pytest.mark.parametrize("name", ["search-overwrite", "refit-overwrite", "evaluate"])
def test_at_every_write_the_folder_holds_the_old_run_or_the_new_one(name):
    command = kills.prepare(name)
    old, old_files = kills.answers(), files_of(Path("work/run"))
    states = states_during(command)
    new, new_files = kills.answers(), files_of(Path("work/run"))
    assert old != new
    swapping = [state for state in states if (state / "run/.fox-new").exists()]
    halfway = shutil.copytree(swapping[len(swapping) // 2], "halfway")
    building = shutil.copytree(states[states.index(swapping[0]) * 3 // 4], "building")
    for state in states:
        home = state / "run"
        assert (served := files_of(staging.current(home))) in (old_files, new_files)
        assert any(files_of(home).items() <= run.items() for run in (old_files, new_files))
        with staging.locked(home):
            assert files_of(home) == served
    for state, found in ((building, "old"), (halfway, "new")):
        kills.restore(state)
        assert kills.go_on(name, old, new)[0] == found


@pytest.mark.parametrize("name", ["search", "refit"])
def test_a_kill_early_in_a_first_run_resumes_or_starts_again(name):
    states = states_during(kills.prepare(name))
    new = kills.answers()
    staged = next(n for n, state in enumerate(states) if any(state.glob("run/*/config.yaml")))
    ways = []
    for state in (states[staged - 1], states[staged], states[staged + 4]):
        kills.restore(state)
        ways.append(kills.go_on(name, None, new)[1])
    assert ways == ["started again", "resumed", "resumed"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_after_a_real_kill_yesterdays_model_serves_and_the_lock_is_free():
    command, writes = kills.prepare("train-overwrite"), []
    old = kills.answers()
    with kills.before_each_write(lambda: writes.append(Path("work/run/.fox-new").exists())):
        command()
    new, commit = kills.answers(), writes.index(True)
    for number, expected in ((commit // 2, ("old", "resumed")), (commit + 20, ("new", "whole"))):
        kills.restore("before")
        assert kills.killed_at(number, command)
        assert kills.go_on("train-overwrite", old, new) == expected
