import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from fox_agent.experiment import Interrupted, Run, search, train
from fox_agent.experiment.searching import propose, read_space
from fox_agent.io import checksums
from tests.cli.checkpoints import same, weights
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import TINY

BARS = make_bars(400, momentum=-0.6)
SPACE = {"learning_rate": (1e-4, 1e-1), "lookback": [16, 24]}
QUICK = TINY | {"epochs": 1, "progress": False}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    return search(BARS, SPACE, trials=3, out=tmp_path_factory.mktemp("search") / "run", **QUICK)


def test_the_winner_is_the_best_on_validation_and_an_ordinary_run(searched):
    trials = searched.trials
    assert trials["validation_return"].nunique() > 1
    best = trials.drop(columns="validation_return").loc[trials["validation_return"].idxmax()]
    assert {name: searched.settings[name] for name in SPACE} == best.to_dict()
    assert searched.settings["learn_validation"]
    plain = train(BARS, **best, **QUICK)
    assert same(weights(plain.path), weights(searched.path))
    assert plain.metrics["seeds"] == searched.metrics["seeds"]
    assert not (searched.path / "trials").exists()


def test_no_bar_of_any_test_period_reaches_a_trial():
    ends, tests = set(), set()

    def look(status):
        for path in Path("run/trials").glob("*/bars-0.parquet"):
            ends.add(pd.read_parquet(path).index[-1])
            tests.add(json.loads(path.with_name("data.json").read_text())["folds"][0].get("test"))

    made = search(BARS, {"gamma": [0.5]}, folds=2, out="run", **QUICK | {"progress": look})
    assert (ends, tests) == ({BARS.index[319]}, {None})
    assert made.metrics["test"]["first"] == BARS.index[320].isoformat()
    assert (len(made.trials), len(made.metrics["folds"])) == (1, 2)


def test_a_stopped_search_goes_on_elsewhere_to_the_same_end(searched):
    def stop(status):
        if status.label.startswith("trial 2"):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted, match=r"search\(resume="):
        search(BARS, SPACE, trials=2, out="run", **QUICK | {"progress": stop})
    assert "fox-agent search --resume run" in run_command("train --resume run").error
    assert "other values" in run_command("search --resume run --space gamma=0.1,0.2").error
    with ThreadPoolExecutor(2) as executor:
        search(resume="run", trials=3, executor=executor, progress=False)
    pd.testing.assert_frame_equal(Run.open("run").trials, searched.trials)
    assert same(weights("run"), weights(searched.path))


def test_the_default_space_leaves_out_what_is_set_and_moves_the_score():
    trials = search(BARS, trials=3, **QUICK | {"gamma": 0.9}).trials
    assert list(trials) == ["lookback", "learning_rate", "validation_return"]
    assert trials["validation_return"].nunique() > 1


def test_a_setting_that_changes_nothing_is_named():
    with pytest.warns(UserWarning, match="n_steps|no use for") as caught:
        search(BARS, {"n_steps": [1, 2]}, **QUICK)
    said = " ".join(str(each.message) for each in caught)
    assert "no use for n_steps, so searching there changes nothing" in said
    assert "every trial scored the same" in said


def test_a_value_that_calls_for_the_exploring_agent_gets_its_defaults():
    settings = search(BARS, {"head": ["scalar"]}, **QUICK).settings
    assert (settings["gamma"], settings["batch_size"]) == (0.7, TINY["batch_size"])


def test_the_command_searches_an_env_and_leaves_out_values_that_clash():
    flags = " ".join(
        f"--{n} {v}" for n, v in TINY.items() if n not in ("batch_size", "buffer_size")
    )
    space = "--space batch_size=16,400 buffer_size=300"
    outcome = run_command("search CartPole-v1 --episodes 1 --eval-episodes 1 --json", flags, space)
    assert "was left out: batch_size (400) must not exceed" in outcome.err
    assert "All 2 combinations have been tried" in outcome.err
    assert Run.open(outcome.json["folder"]).settings["batch_size"] == 16


def test_the_winning_settings_are_printed_and_stored_as_values():
    flags = " ".join(f"--{name} {value}" for name, value in TINY.items())
    words = "search CartPole-v1 --episodes 1 --eval-episodes 1 --quiet --out run"
    outcome = run_command(words, flags, "--space use_per=true,false")
    run, stored = Run.open("run"), json.loads(Path("run/search.json").read_text())
    assert run.winner == {"use_per": run.settings["use_per"]}
    assert f"The search chose use_per {run.settings['use_per']}." in outcome.out
    assert "The search chose use_per" in repr(run)
    assert {json.dumps(trial["settings"]) for trial in stored["trials"]} == {
        '{"use_per": true}',
        '{"use_per": false}',
    }
    assert all(trial.keys() == {"settings", "validation_return"} for trial in stored["trials"])


def test_a_search_that_also_stored_indices_goes_on_to_the_same_end(searched):
    search(BARS, SPACE, trials=2, out="run", **QUICK)
    state = checksums.read_with_checksum(path := Path("run/search.json"))
    for trial in state["trials"]:
        index = SPACE["lookback"].index(trial["settings"]["lookback"])
        trial["point"] = trial["settings"] | {"lookback": index}
    checksums.write_with_checksum(path, state)
    resumed = search(resume="run", trials=3, progress=False)
    pd.testing.assert_frame_equal(resumed.trials, searched.trials)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("gamma", [0.5, 0.9], {"choices": [0.5, 0.9]}),
        ("gamma", "0.5,0.9", {"choices": [0.5, 0.9]}),
        ("gamma", "[0.5,0.9]", {"choices": [0.5, 0.9]}),
        ("gamma", (0.5, 0.9), {"low": 0.5, "high": 0.9, "log": False}),
        ("learning_rate", "1e-4..1e-2", {"low": 1e-4, "high": 1e-2, "log": True}),
        ("n_steps", range(1, 4), {"choices": [1, 2, 3]}),
        ("hidden_sizes", "[8],[8,8]", {"choices": [[8], [8, 8]]}),
        ("cvar", "none,0.25", {"choices": [None, 0.25]}),
        ("dueling", (True, False), {"choices": [True, False]}),
    ],
)
def test_a_space_takes_lists_and_ranges(name, given, expected):
    assert read_space({name: given}) == {name: expected}


def test_later_trials_gather_where_earlier_ones_did_well():
    space, scored = read_space({"gamma": (0.0, 1.0)}), []
    for first in range(0, 32, 4):
        points = propose(space, scored, range(first, first + 4))
        scored += [{"settings": p, "validation_return": -abs(p["gamma"] - 0.8)} for p in points]
    misses = pd.Series([-trial["validation_return"] for trial in scored])
    assert misses[16:].median() < 0.12  # At random it would be 0.3.
