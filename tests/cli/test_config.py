import dataclasses
import re
import subprocess
import sys

import pytest

from fox_agent.agent.settings import C51Settings
from fox_agent.cli.parser import parse
from fox_agent.experiment.config.resolution import merge, read_config, resolve
from fox_agent.experiment.config.schema import SECTIONS, SETTINGS


def flags(line):
    return parse(["train", *line.split()]).settings


def test_help_imports_nothing_heavy():
    heavy = {"torch", "pandas", "numpy", "numba", "gymnasium", "pytorch_lightning", "matplotlib"}
    command = [sys.executable, "-X", "importtime", "-m", "fox_agent.cli", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "argparse" in imported
    assert not imported & heavy
    for field in dataclasses.fields(C51Settings):
        assert "--" + field.name.replace("_", "-") in done.stdout


def test_every_setting_has_help_and_a_name_of_its_own():
    assert len(SETTINGS) == sum(len(dataclasses.fields(owner)) for owner in SECTIONS.values())
    assert [name for name, setting in SETTINGS.items() if not setting.help.endswith(".")] == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--num-envs 4", {"num_envs": 4}),
        ("--num_envs=4", {"num_envs": 4}),
        ("--steps 1e5 --buffer-size 50_000", {"steps": 100_000, "buffer_size": 50_000}),
        ("--hidden-sizes 64 32", {"hidden_sizes": (64, 32)}),
        ("--hidden-sizes [64,32]", {"hidden_sizes": (64, 32)}),
        ("--positions -1,0,.5", {"positions": (-1, 0, 0.5)}),
        ("--positions -1 0 1", {"positions": (-1, 0, 1)}),
        ("--no-use-per --dueling", {"use_per": False, "dueling": True}),
        ("--use_per False --dueling=true", {"use_per": False, "dueling": True}),
        ("--cvar none", {"cvar": None}),
        ("--decimal ,", {"decimal": ","}),
        ("--columns close=Last time=0", {"columns": {"close": "Last", "time": 0}}),
        ('--env-kwargs {"a":1} b=1e-3', {"env_kwargs": {"a": 1, "b": 1e-3}}),
    ],
)
def test_flags_are_read_as_people_write_them(line, expected):
    assert flags(line) == expected


def test_files_may_come_before_and_after_flags():
    assert parse(["train", "a.csv", "--adjust", "b.csv", "--fee", "0", "c.csv"]).sources == [
        "a.csv",
        "b.csv",
        "c.csv",
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("flat.yaml", "demo: true\nlearning-rate: 3e-4\ntest_start: 2016-01-01\nfee: 0.001"),
        (
            "sections.toml",
            "demo = true\ntest_start = 2016-01-01\n[agent]\nlearning_rate = 3e-4\n"
            "[trading]\nfee = 0.001",
        ),
    ],
)
def test_flags_win_over_the_file_and_the_file_over_defaults(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    config = resolve(merge(read_config(tmp_path / name), flags("--fee 0.002")))
    assert (config.trading.fee, config.agent.learning_rate) == (0.002, 3e-4)
    assert config.evaluation.test_start == "2016-01-01"
    assert config.agent.hidden_sizes == (32, 32)


def test_a_flag_replaces_the_files_other_way_of_saying_the_same():
    file = {"demo": True, "steps": 100, "test_start": "2016-01-01"}
    config = resolve(merge(file, flags("--prices a.csv --epochs 3 --test-fraction 0.3")))
    assert (config.run.demo, config.epochs, config.evaluation.test_start) == (False, 3, None)


@pytest.mark.parametrize(
    "line",
    [
        "--env CartPole-v1 --env-kwargs sutton_barto_reward=true --epochs 3 --seed none",
        "--prices a.csv b.csv --bracket --sizes 1 --columns time=0 --extra on --symbol 0050",
        "--demo --folds 3 --learning-rate 1e-5 --test-start 2016-01-01 --no-dayfirst",
    ],
)
def test_the_resolved_config_gives_the_same_run_again(tmp_path, line):
    config = resolve(flags(line))
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    assert resolve(read_config(tmp_path / "config.yaml")) == config


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "name one thing to train on"),
        ("train CartPole-v1 --demo", "name one thing to train on"),
        ("train --demo --gama 0.9", "Did you mean --gamma?"),
        ("train --demo --gamma 1.5", "gamma must be"),
        ("train --demo --gamma nan", "gamma must be a number"),
        ("train --demo --steps 0", "steps must be a whole number that is at least 1"),
        ("train --demo --steps 2.5", "steps must be a whole number"),
        ("train --demo --steps 9 --epochs 2", "not both"),
        ("train --demo --head big", "'categorical' or 'scalar'"),
        ("train --demo --fee 5", "0.0005 is 5 basis points"),
        ("train --demo --positions 1", "two or more"),
        ("train --demo --stop-losses 0.1", "add --bracket"),
        ("train --demo --bracket --stop-losses 1 2 5", "0.02 is 2%"),
        ("train --demo --test-start 01/10/2017", "a date such as 2021-06-30"),
        ("train --demo --test-fraction 0.9", "training period would have 0"),
        ("train --demo --config missing.toml", "no config file"),
        ("train CartPole-v1 --fee 0.01", "applies to price files"),
        ("train missing.csv", "no price file"),
        ("train data/btc", "no price file"),
        ("train NoSuchEnv-v0", "NoSuchEnv"),
        ("train Pendulum-v1", "ontinuous"),
        ("train CartPole-v1 --env-kwargs colour=red", "colour"),
        ("train CartPole-v1 --resume", "no run of CartPole-v1"),
        ("walk-forward CartPole-v1", "needs prices"),
        ("evaluate nowhere", "not a run folder"),
        ("evaluate nowhere --gamma 0.5", "evaluate has no setting --gamma"),
        ("search --demo --space gamma", "--space needs values to try"),
        ("search --demo --space fee=0,0.001", "fee cannot be searched"),
        ("search --demo --space gama=0.5,0.9", "Did you mean gamma?"),
        ("search --demo --space gamma=0.5,1.5", "gamma must be"),
        ("search --demo --space gamma=0.9..0.5", "two rising numbers"),
        ("search --demo --space gamma=0.5,0.9 --gamma 0.7", "both set and searched"),
        ("train --demo --features rsi", "pairs such as"),
        ("train --demo --features rsi=nowhere.py:rsi", "no file"),
        ("train --demo --features rsi=math:rsi", "math has no function rsi"),
        ("predict run a.csv b.csv --position 1 -1", "with commas"),
        ("tarin", "invalid choice"),
    ],
)
def test_an_expected_error_is_one_message_and_leaves_nothing_behind(fox, tmp_path, line, message):
    assert message in fox(line).error
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "gama: 0.9", "Did you mean gamma?"),
        ("a.yaml", "agnet:\n  gamma: 0.9", "Did you mean agent?"),
        ("a.yaml", "gamma: 0.5\nagent:\n  gamma: 0.9", "set twice"),
        ("a.yaml", "- gamma", "expected settings"),
        ("a.yaml", "gamma: [", "line 1"),
        ("a.yaml", "steps: true", "whole number"),
        ("a.yaml", "fox_agent_format: 3", "upgrade fox-agent"),
        ("a.toml", "gamma: 0.9", "line 1"),
        ("a.ini", "gamma = 0.9", "must end in .toml"),
    ],
)
def test_a_bad_config_file_is_named_with_its_fault(fox, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    error = fox("train --demo --config", name).error
    assert name in error
    assert message in error
