import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fox_agent.experiment import Run, backtest
from tests.cli.conftest import run_command
from tests.experiment.conftest import hourly_bars

BARS = hourly_bars()
RULE = "def fade(bars):\n    return -(bars.close / bars.open - 1).apply(lambda x: (x > 0) - 0.5)\n"
TARGETS = -((BARS["close"] > BARS["open"]) - 0.5)


def test_the_command_takes_positions_or_a_function_and_its_folder_opens():
    BARS.to_csv("a.csv")
    Path("rules.py").write_text(RULE)
    TARGETS[199:].to_csv("offsets.csv")
    TARGETS[199:].tz_localize(None).to_csv("clock.csv")  # It has one hour twice.
    TARGETS[199:].rename("x").reset_index().to_parquet("table.parquet")
    expected = backtest({"a.csv": BARS}, TARGETS[199:], fee=1e-4, progress=False)
    for strategy in ("offsets.csv", "clock.csv", "table.parquet", "rules.py:fade"):
        outcome = run_command("backtest a.csv --fee 1e-4 --json --strategy", strategy).json
        assert outcome["agent"]["return"] == pytest.approx(expected.metrics["agent"]["return"])
        assert outcome["verdict"]["tries"] == 1
    opened = Run.open(outcome["folder"])
    assert len(opened.metrics["folds"]) == 4
    assert opened.equity.index.tolist() == BARS.index[199:].tolist()
    assert len(opened.round_trips) == np.count_nonzero(TARGETS[199:-1].diff())
    assert (opened.path / "round_trips.csv").is_file()
    for words in ("predict", "evaluate", "refit"):
        assert "is a backtest" in run_command(words, opened.path, "a.csv").error


def test_a_backtest_from_python_is_repeated_from_its_config_even_when_moved():
    made = backtest(
        {"a": BARS, "b": hourly_bars(1)[::2]}, lambda bars: bars.close * 0 + 0.5, out="run"
    )
    equity = made.equity
    shutil.move("run", "moved")
    again = run_command("backtest --config moved/config.yaml --json").json
    pd.testing.assert_frame_equal(Run.open(again["folder"]).equity, equity)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.csv", "needs a strategy: give --strategy"),
        ("--strategy p.csv", "needs bars"),
        ("a.csv --strategy none.csv", "no file of positions"),
        ("a.csv --strategy rules.py:other", "has no function other"),
        ("a.csv --strategy rules.py", "rules.py must be a CSV or Parquet file"),
        ("a.csv --strategy typo.csv", "'2021-13-01' is not an ISO 8601 time"),
        ("a.csv --strategy a.csv", "a column"),
        ("a.csv --strategy p.csv --folds 2", "--folds needs a function"),
        ("a.csv --strategy p.csv --gamma 0.5", "no setting --gamma"),
    ],
)
def test_what_cannot_be_tested_is_refused_and_leaves_no_folder(words, message):
    BARS.to_csv("a.csv")
    TARGETS.to_csv("p.csv")
    Path("typo.csv").write_text("time,target\n2021-11-01,1\n2021-13-01,0\n")
    Path("rules.py").write_text(RULE)
    assert message in run_command("backtest", words).error
    assert not Path("runs").exists()
