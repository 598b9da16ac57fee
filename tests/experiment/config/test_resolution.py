import datetime
import pickle
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pytest

from fox_agent.agent.settings import RELEASED_VALUES, C51Settings
from fox_agent.cli.parser import parse
from fox_agent.errors import InvalidInputError, SettingError
from fox_agent.experiment.config.resolution import read_config, resolve
from fox_agent.experiment.config.schema import SETTINGS, Setting, parse_settings
from fox_agent.experiment.messages import Message, describe, option


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("seeds", np.int64(5), 5),
        ("steps", 1e5, 100_000),
        ("fee", np.float64(1e-3), 1e-3),
        ("bracket", np.True_, True),
        ("positions", np.linspace(0, 1, 3), (0.0, 0.5, 1.0)),
        ("positions", range(-1, 2), (-1.0, 0.0, 1.0)),
        ("hidden_sizes", 32, (32,)),
        ("extra", "rsi 14", ("rsi 14",)),
        ("extra", pd.Index(["a", "b"]), ("a", "b")),
        ("out", Path("none"), "none"),
        ("cvar", None, None),
        ("test_start", datetime.date(2021, 6, 30), "2021-06-30"),
        ("test_start", pd.Timestamp("2021-06-30", tz="Asia/Tokyo"), "2021-06-30 00:00:00+09:00"),
        ("test_start", np.datetime64("2021-06-30", "ns"), "2021-06-30T00:00:00.000000000"),
        ("env_kwargs", {"size": np.int32(8), "map": Path("m")}, {"size": 8, "map": "m"}),
    ],
)
def test_pythons_own_values_become_plain_ones(name, given, expected):
    assert repr(parse_settings({name: given})[name]) == repr(expected)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("seeds", np.True_),
        ("seeds", None),
        ("fee", np.nan),
        ("fee", [1, 2]),
        ("positions", [[-1, 0], "long"]),
        ("env_kwargs", {"bars": pd.DataFrame({"close": [1.0]})}),
    ],
)
def test_a_value_of_another_kind_is_refused_by_name(name, given):
    with pytest.raises(SettingError) as refusal:
        parse_settings({name: given})
    assert refusal.value.setting == name


def test_a_setting_may_be_a_number_or_a_word(monkeypatch, capsys):
    setting = Setting("window_size", "agent", int | Literal["auto"], "auto", "Batches.")
    monkeypatch.setitem(SETTINGS, "window_size", setting)
    for text, expected in [("auto", "auto"), ("50", 50)]:
        Path("a.yaml").write_text(f"window_size: {text}")
        assert read_config(Path("a.yaml")) == {"window_size": expected}
        assert parse(["train", "--window-size", text]).settings == {"window_size": expected}
    for text in ("often", "none"):
        with pytest.raises(SettingError, match="must be a whole number or 'auto'"):
            parse(["train", "--window-size", text])
    with pytest.raises(SystemExit):
        parse(["train", "--help"])
    assert "--window-size N|auto" in capsys.readouterr().out


def test_a_saved_run_that_lacks_a_setting_gets_the_released_value(monkeypatch):
    for name, old in {"num_atoms": 7, "batch_size": 8, "eval_episodes": 3}.items():
        monkeypatch.setitem(RELEASED_VALUES, name, old)

    def agent_of(text):
        Path("a.yaml").write_text(text)
        return resolve(read_config(Path("a.yaml"))).agent

    saved = agent_of("fox_agent_format: 1\ndemo: true\nagent:\n  batch_size: 4")
    assert (saved.num_atoms, saved.batch_size) == (7, 4)
    assert agent_of("fox_agent_format: 1\nenv: CartPole-v1").eval_episodes == 3
    assert agent_of("demo: true").num_atoms == C51Settings().num_atoms


def test_a_refusal_keeps_both_wordings_on_its_way_from_a_worker():
    sent = InvalidInputError(Message("give ", option("trade_return", 0.01)))
    received = pickle.loads(pickle.dumps(sent))
    assert str(received) == "give trade_return=0.01"
    assert describe(received).command == "give --trade-return 0.01"


def test_an_error_that_is_no_refusal_says_where_it_arose():
    with pytest.raises(AttributeError) as fault:
        parse_settings(None)
    assert "(in parse_settings, " in describe(fault.value)
