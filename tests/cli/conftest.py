import contextlib
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from fox_agent.cli import main
from tests.evaluation.prices import make_bars


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one message of a command that must have failed."""
        assert self.status != 0
        assert self.out == ""
        assert "Traceback" not in self.err
        assert self.err.count("fox-agent: error: ") == 1
        return self.err.split("fox-agent: error: ")[1]


def run_command(*words):
    """Run the command in this process. Text is split at spaces, and a path is one word."""
    argv = [part for word in words for part in (word.split() if isinstance(word, str) else [word])]
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in argv])
    return Outcome(status, out.getvalue(), err.getvalue())


@pytest.fixture
def fox(tmp_path, monkeypatch):
    """The command, run in an empty folder. It draws no charts: `planted_run` has real ones."""
    monkeypatch.chdir(tmp_path)
    for name in ("svg", "to_svg"):
        monkeypatch.setattr(f"fox_agent.evaluation.report.charts.{name}", lambda *_: "<svg></svg>")
    monkeypatch.setattr("fox_agent.evaluation.bootstrap._REPLICATES", 200)
    return run_command


@pytest.fixture(scope="session")
def tiny():
    """Flags under which training takes a moment."""
    return (
        "--steps-per-epoch 160 --learning-starts 64 --num-envs 8 --updates-per-step 0.5 "
        "--batch-size 16 --hidden-sizes 16 --num-atoms 11 --buffer-size 2000 --jobs 1"
    )


@pytest.fixture(scope="session")
def _trained_cartpole(tmp_path_factory, tiny):
    words = f"train CartPole-v1 {tiny} --epochs 2 --episodes 3 --eval-episodes 2 --out run"
    with contextlib.chdir(folder := tmp_path_factory.mktemp("cartpole")):
        assert run_command(words).status == 0
    return words, folder / "run"


@pytest.fixture
def cartpole(fox, _trained_cartpole):
    """The arguments of a run that has been made in the folder `run`."""
    words, run = _trained_cartpole
    shutil.copytree(run, "run")
    return words


@pytest.fixture(scope="session")
def planted_file(tmp_path_factory):
    """Prices that revert strongly, under a name that is markup and a formula at once."""
    path = tmp_path_factory.mktemp("prices") / "=<b>$x$&.csv"
    make_bars(1500, momentum=-0.6).to_csv(path)
    return path


@pytest.fixture(scope="session")
def planted_run(tmp_path_factory, planted_file) -> Path:
    """Two seeds trained on `planted_file`. Tests must leave its own files as they are."""
    folder = tmp_path_factory.mktemp("runs") / "planted"
    budget = "--steps 1500 --steps-per-epoch 500 --updates-per-step 4 --learning-rate 1e-3"
    outcome = run_command("train", planted_file, budget, "--seeds 2 --jobs 1 --out", folder)
    assert outcome.status == 0, outcome.err
    return folder
