"""Stored code runs unasked only for the user who stored it."""

import json
import shutil
import stat
import sys
from pathlib import Path

import pytest
import torch

from fox_agent.errors import UntrustedCodeError
from fox_agent.experiment import Run, backtest, search, train
from fox_agent.io import checksums
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import OLD_BARS, TINY

pytestmark = OLD_BARS

BARS, NEWER = make_bars(300), make_bars(340)
QUICK = TINY | {"epochs": 1, "progress": False}
ON_ENV = QUICK | {"episodes": 1, "eval_episodes": 1}
# Each leaves a file when any of it runs.
FUNCTIONS = """
open("ran", "w").close()
def move(bars):
    open("ran", "w").close()
    return (bars["close"].diff() > 0) * 1.0
"""
ENV = """
import gymnasium
open("ran", "w").close()
if "Theirs-v0" not in gymnasium.registry:
    gymnasium.register("Theirs-v0", "gymnasium.envs.classic_control:CartPoleEnv")
"""


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Turn into the user of that name, who has run none of the code yet."""

    def user(name):
        for variable in ("HOME", "USERPROFILE"):
            monkeypatch.setenv(variable, str(tmp_path / name))
        Path("ran").unlink(missing_ok=True)
        for module in ("their_env", "theirs"):
            sys.modules.pop(module, None)

    Path("theirs.py").write_text(FUNCTIONS)
    Path("their_env.py").write_text(ENV)
    monkeypatch.syspath_prepend(tmp_path)
    user("sender")
    return user


def refused(*commands):
    errors = [run_command(words).error for words in commands]
    assert [error for error in errors if "add --trust" not in error] == []
    assert not Path("ran").exists()


def test_features_that_came_with_a_folder_run_only_when_trusted(become):
    expected = train(BARS, features={"move": "theirs:move"}, out="made", **QUICK).predict(BARS)
    NEWER.to_csv("newer.csv")
    sent = Run.open(shutil.move("made", "sent"))
    assert sent.predict(BARS) == expected
    become("receiver")
    assert len(sent.equity) == len(sent.positions)
    assert sent.metrics["verdict"]["headline"] in repr(sent)
    sent.agent()
    train(resume="sent", progress=False)  # It runs no feature, and must sign none.
    shutil.copy("sent/config.yaml", "copy.yaml")
    refused(
        *(f"{verb} sent newer.csv" for verb in ("predict", "refit", "evaluate")),
        *(f"{verb} --config sent/config.yaml" for verb in ("train", "walk-forward", "search")),
        "train newer.csv --config copy.yaml",
        "predict sent newer.csv --features move=sent/functions.pkl:move",
    )
    assert sent.predict(BARS, trust=True) == Run.open("sent", trust=True).predict(BARS) == expected
    assert run_command("refit sent newer.csv --out live --trust").status == 0
    Run.open("live").predict(NEWER)
    with pytest.raises(UntrustedCodeError, match=r"functions\.pkl .* add trust=True"):
        sent.predict(BARS)


def test_a_signature_does_not_cover_other_code(become):
    train(BARS, features={"move": "theirs.py:move"}, out="sent", **QUICK)
    become("receiver")
    own = train(BARS, features={"move": lambda bars: bars["close"]}, out="own", **QUICK)
    header = Path("own/functions.pkl").read_bytes().partition(b"\n")[0]
    code = Path("sent/functions.pkl").read_bytes().partition(b"\n")[2]
    with checksums.rewriting(own.path, ["functions.pkl"]):
        Path("own/functions.pkl").write_bytes(header + b"\n" + code)
    BARS.to_csv("a.csv")
    refused("predict own a.csv", "train --config own/config.yaml")


def test_a_config_is_a_runs_without_its_format_line_and_a_resume_without_its_bars(become):
    train(BARS, features={"move": "theirs.py:move"}, out="sent", **QUICK)
    become("receiver")
    Path("sent/data.json").unlink()
    refused("train --resume sent")
    config = Path("sent/config.yaml")
    config.write_text(config.read_text().replace("fox_agent_format: 1\n", ""))
    refused("train --config sent/config.yaml")


def test_ones_own_config_and_ones_own_keywords_need_no_trust(become):
    Path("config.yaml").write_text("features: {move: 'theirs.py:move'}")
    train(BARS, config="config.yaml", out="made", **QUICK)
    train(config=Path(shutil.copytree("made", "copy")) / "config.yaml", progress=False)
    become("receiver")
    train(config="made/config.yaml", features={"x": lambda bars: bars["close"]}, progress=False)
    assert not Path("ran").exists()


def test_an_env_that_came_with_a_folder_is_imported_only_when_trusted(become):
    train("their_env:Theirs-v0", out="sent", **ON_ENV).evaluate()
    become("receiver")
    refused("evaluate sent", "train --resume sent", "train --config sent/config.yaml")
    with pytest.raises(ValueError, match="pass one"):
        Run.open("sent").agent().evaluate(episodes=1)
    Run.open("sent").evaluate("CartPole-v1")
    assert not Path("ran").exists()
    assert len(Run.open("sent").agent(trust=True).evaluate(episodes=1)) == 1
    train(resume="sent", epochs=2, trust=True, progress=False)
    train("their_env:Theirs-v0", resume="sent", progress=False)  # The user has named it.
    become("receiver")
    refused("evaluate sent")


def test_a_checkpoint_a_search_and_a_config_smuggle_in_no_env(become):
    search("CartPole-v1", {"gamma": [0.9]}, out="sent", **ON_ENV)
    become("receiver")
    with checksums.rewriting(Path("sent/seed-0"), ["best.ckpt"]):
        checkpoint = torch.load("sent/seed-0/best.ckpt")
        for part in ("settings", "envs"):
            checkpoint["fox_agent"][part]["eval_env"] = "their_env:Theirs-v0"
        torch.save(checkpoint, "sent/seed-0/best.ckpt")
    Run.open("sent").evaluate()
    Run.open("sent").agent().evaluate(episodes=1)
    state = {"space": {"env": {"choices": ["their_env:Theirs-v0"]}}, "trials": [], "wanted": 1}
    checksums.write_with_checksum(Path("sent/search.json"), state | {"winner": None})
    assert "search.json is damaged" in run_command("search --resume sent").error
    config, text = Path("sent/config.yaml"), Path("sent/config.yaml").read_text()
    for setting in ("env_kwargs: {env_id: 'their_env:Theirs-v0'}", "cluster: no scheduler"):
        config.write_text(text.replace("env_kwargs: {}", setting, 1))
        refused("train --config sent/config.yaml")


def test_a_strategy_that_came_with_a_folder_runs_only_when_trusted(become):
    made = backtest(BARS, "theirs.py:move", out="sent", progress=False)
    backtest(config="sent/config.yaml", progress=False)
    become("receiver")
    refused("backtest --config sent/config.yaml")
    again = run_command("backtest --config sent/config.yaml --trust --json").json
    assert again["agent"] == made.metrics["agent"]


def test_a_home_that_cannot_be_written_loses_no_run(become):
    Path("sender").write_text("no folder")
    with pytest.warns(UserWarning, match="signing.key cannot be written .* add trust=True"):
        run = train(BARS, features={"move": "theirs.py:move"}, **QUICK)
    expected = run.predict(BARS)
    become("receiver")
    with pytest.raises(UntrustedCodeError):
        run.predict(BARS)
    assert run.predict(BARS, trust=True) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="has no such modes")
def test_only_its_owner_can_read_the_key(become):
    backtest(BARS, "theirs.py:move", progress=False)
    assert stat.S_IMODE(Path("sender/.fox-agent/signing.key").stat().st_mode) == 0o600


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its feature is bytecode of 3.11")
def test_a_run_of_the_last_release_needs_trust_and_then_predicts_as_it_did():
    shutil.copytree(Path(__file__).parents[2] / "cli/run_unsigned", "run")
    refused("predict run run/prices.csv")
    now = run_command("predict run run/prices.csv --position 1 --json --trust").json
    then = json.loads(Path("run/prediction.json").read_text())
    assert now["target_position"] == then["target_position"]
    for name in ("value", "expected_return", "cvar"):
        ours, theirs = ([action[name] for action in each["actions"]] for each in (now, then))
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-7)
    assert run_command("train --resume run --epochs 2").status == 0
    assert run_command("refit run --out live --trust").status == 0
    assert run_command("predict live run/prices.csv").status == 0
