"""The loader's options as flags, typed as its messages spell them."""

import dataclasses
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from fox_agent.experiment import Run
from fox_agent.experiment.config.settings import LoadingSettings
from fox_envs import load_bars
from tests.cli.conftest import run_command
from tests.envs.samples import random_walk

# The clocks of Sao Paulo skipped the midnight that came at 03:00 UTC.
BARS = random_walk(500, freq="min", start="2018-11-03 20:30").tz_localize("UTC")


def advised(message, flag):
    """Each use of `flag` in a message, as a shell would pass it on."""
    uses = re.findall(rf'{flag}(?:="[^"]*"| "{{.*?}}")', message)
    return [[Path(word) for word in shlex.split(use)] for use in uses]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("trades")
    rows = [
        f"{int(time.timestamp()) + second},{price},{volume / 4}"
        for time, *prices, volume in BARS.itertuples()
        for second, price in zip((2, 17, 17, 49), prices, strict=True)
    ]
    (folder / "trades.csv").write_text("\n".join(rows))
    words = ["train", folder / "trades.csv", tiny, "--epochs 1 --out", folder / "run"]
    words.append("--timezone America/Sao_Paulo --test-start 2018-11-04")
    (advice,) = advised(run_command(*words).error, "--resample")
    outcome = run_command(*words, *advice)
    assert outcome.status == 0, outcome.err
    return folder / "run"


def test_every_option_of_the_loader_is_a_setting():
    settings = {field.name for field in dataclasses.fields(LoadingSettings)}
    set_by_the_run = {"on_note", "negative_prices", "funding"}
    assert settings == load_bars.__kwdefaults__.keys() - set_by_the_run


def test_a_run_on_trades_joins_them_again_to_predict(run, fox):
    answer = fox("predict", run, run.parent / "trades.csv", "--json").json
    assert pd.Timestamp(answer["time"]) == BARS.index[-1]
    assert answer["close"] == BARS["close"].iloc[-1]


def test_a_test_may_start_on_a_midnight_that_did_not_exist(run):
    before, first = Run.open(run).equity.index[:2]  # Equity starts at the close before the test.
    assert before == pd.Timestamp("2018-11-03 23:59-03:00")
    assert first == pd.Timestamp("2018-11-04 01:00-02:00")


def test_both_answers_about_a_misspelt_volume_work(run, fox):
    BARS.rename(columns={"volume": "volumn"}).to_csv("a.csv")
    answers = advised(fox("predict", run, "a.csv --json").json["warnings"][0], "--columns")
    assert len(answers) == 2
    for words, lacks_volume in zip(answers, (False, True), strict=True):
        warnings = " ".join(fox("predict", run, "a.csv --json", *words).json["warnings"])
        assert "volumn" not in warnings
        assert ("volume" in warnings) == lacks_volume


def test_a_sheet_whose_name_is_a_number_can_be_chosen(run, fox):
    bars = BARS[-70:].tz_convert("America/Sao_Paulo").tz_localize(None)
    with pd.ExcelWriter("a.xlsx") as book:
        (2 * bars).to_excel(book, sheet_name="2017")
        bars.to_excel(book, sheet_name="2018")
    assert "choose one with --sheet" in fox("predict", run, "a.xlsx").error
    answer = fox("predict", run, "a.xlsx --sheet 2018 --json").json
    assert answer["close"] == BARS["close"].iloc[-1]
