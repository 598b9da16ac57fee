import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from fox_agent.errors import Refusal
from fox_agent.experiment import Run, search
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import TINY

BARS = make_bars(300, momentum=-0.3)
# What reads each file.
QUESTIONS = {
    "predict": lambda run: (run.predict(BARS, 1), run.settings | {"prices": 0, **HARMLESS}),
    "results": lambda run: (
        run.metrics,
        run.report.read_bytes(),
        *(table.to_csv() for table in (run.equity, run.positions, run.trades, run.round_trips)),
    ),
    "trials": lambda run: run.trials.to_csv(),
}
HARMLESS = dict.fromkeys(["jobs", "threads", "checkpoint_seconds", "max_bytes", "features"])
READERS = {
    **dict.fromkeys(["config.yaml", "checksums.json", "data.json", "features.json"], "predict"),
    **dict.fromkeys(["bars-0.parquet", "functions.pkl", "seed-0/best.ckpt"], "predict"),
    **dict.fromkeys(["seed-0/training.json", "seed-0/checksums.json"], "predict"),
    **dict.fromkeys(["metrics.json", "equity.csv", "positions.csv", "trades.csv"], "results"),
    **dict.fromkeys(["round_trips.csv", "report.html"], "results"),
    "search.json": "trials",
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    features, out = {"move": lambda b: b["close"].diff()}, tmp_path_factory.mktemp("whole") / "run"
    settings = TINY | {"epochs": 1, "progress": False}
    return search(BARS, {"gamma": [0.5]}, features=features, out=out, **settings).path


@pytest.fixture
def copy(original):
    return Path(shutil.copytree(original, "run"))


def spoil(content, generator):
    spoilt = bytearray(content)
    for place in generator.integers(len(content), size=generator.integers(1, 4)):
        # A flipped low bit keeps a digit a digit, which no parser notices.
        spoilt[place] ^= generator.choice([1, 1, generator.integers(1, 256)])
    return bytes(spoilt)


@pytest.mark.parametrize("name", READERS)
def test_changed_bytes_give_a_refusal_that_names_the_file_or_the_same_answers(copy, name):
    def ask():
        with warnings.catch_warnings(action="ignore"):
            return QUESTIONS[READERS[name]](Run.open(copy))

    content, expected, refusals = (copy / name).read_bytes(), ask(), []
    generator = np.random.default_rng(list(name.encode()))
    for _ in range(30 if name == "config.yaml" else 5):
        (copy / name).write_bytes(spoil(content, generator))
        try:
            assert ask() == expected
        except Refusal as refusal:
            refusals.append(str(refusal))
    assert refusals
    assert [text for text in refusals if Path(name).name not in text] == []


def test_a_damaged_last_checkpoint_is_not_trained_on(copy):
    path = copy / "seed-0/last.ckpt"
    path.write_bytes(spoil(path.read_bytes(), np.random.default_rng(0)))
    assert "seed-0/last.ckpt" in run_command("train --resume run --epochs 2").error


def test_the_config_may_be_edited_where_that_changes_no_result(copy):
    path, text = copy / "config.yaml", (copy / "config.yaml").read_text()
    path.write_text("# Mine\n" + text.replace("jobs: 1", "jobs: 2"))
    assert Run.open(copy).settings["jobs"] == 2
    path.write_text(text.replace("  - -1.0\n", "  - -2.0\n"))
    with pytest.raises(ValueError, match=r"config\.yaml has positions \[-2.0, 0.0, 1.0\]"):
        Run.open(copy)


@pytest.fixture
def released():
    return Path(shutil.copytree(Path(__file__).parents[2] / "cli/run_v1", "old"))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [("  - -1.0\n", "", "this many positions: 2"), ("gamma: 0.7", "gamma: 0.9", "gamma 0.9")],
)
def test_a_released_runs_settings_are_checked_against_its_agents(released, before, after, message):
    config = released / "config.yaml"
    config.write_text(config.read_text().replace(before, after))
    for words in ("predict old old/prices.csv", "evaluate old"):
        assert f"config.yaml has {message}" in run_command(words).error


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("data.json", ["series", "folds", "notes", "cautions", "leaks"]),
        ("seed-0/training.json", ["epochs", "best", "curve"]),
        ("metrics.json", ["verdict"]),
    ],
)
def test_a_released_file_without_a_key_is_named(released, name, keys):
    saved = json.loads((released / name).read_text())
    for key in keys:
        (released / name).write_text(json.dumps({k: v for k, v in saved.items() if k != key}))
        assert f"{name} is damaged" in run_command("predict old old/prices.csv").error
