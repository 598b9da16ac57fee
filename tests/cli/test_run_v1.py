"""A run folder of format 1, as users have on disk, still serves every command."""

import json
import shutil
from pathlib import Path

import pytest

from fox_agent import C51


@pytest.fixture(autouse=True)
def run(fox):
    shutil.copytree(Path(__file__).with_name("run_v1"), "run")


def saved(name):
    return json.loads(Path("run", name).read_text())


def test_it_predicts_what_it_did_when_it_was_made(fox):
    then, now = saved("prediction.json"), fox("predict run run/prices.csv --position 1 --json").json
    assert now["target_position"] == then["target_position"]
    for name in ("value", "expected_return", "cvar"):
        ours, theirs = ([action[name] for action in each["actions"]] for each in (now, then))
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-7)


def test_it_is_evaluated_as_it_was(fox):
    then, now = saved("metrics.json"), fox("evaluate run --json").json
    assert now["seeds"][0] == pytest.approx(then["seeds"][0])


def test_it_resumes_from_where_it_ended(fox):
    then = saved("seed-0/training.json")["curve"]
    outcome = fox("train --resume run --epochs 3")
    assert outcome.status == 0, outcome.err
    assert saved("seed-0/training.json")["curve"][:-1] == then
    assert C51.load_from_checkpoint("run/seed-0/last.ckpt").env_steps == 480


@pytest.mark.parametrize("name", ["data.json", "seed-0/training.json", "metrics.json"])
def test_a_file_of_a_newer_format_or_a_damaged_one_is_named(fox, name):
    Path("run", name).write_text(json.dumps(saved(name) | {"format": 2}))
    assert f"{name} has format 2" in fox("predict run run/prices.csv").error
    Path("run", name).write_text('{"format": 1, "ser')
    assert f"{name} is damaged" in fox("predict run run/prices.csv").error
