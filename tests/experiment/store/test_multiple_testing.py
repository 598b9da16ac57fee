import shutil
from pathlib import Path

import pytest

from fox_agent.experiment import Run, backtest, train
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import TINY

BARS = make_bars(400, freq="h")


def trials(bars, lag, rows=slice(300, None), **settings):
    targets = (bars["close"].diff(lag) > 0).astype(float)[rows]
    return backtest(bars, targets, progress=False, **settings).metrics["verdict"]["tries"]


def test_each_new_recipe_on_the_same_bars_counts_and_a_repeat_does_not():
    assert [trials(BARS, lag, out="one", overwrite=True) for lag in (1, 2, 1)] == [1, 2, 2]
    assert trials(BARS, 2, fee=0.001, out="two") == 2
    assert trials(BARS, 3, slice(320, None), out="three") == 3
    assert trials((BARS * 4).tz_localize("Asia/Tokyo"), 4, out="four") == 4
    assert trials(BARS, 5, slice(100, 250), out="earlier") == 1
    assert trials(make_bars(400, seed=1, freq="h"), 5, out="unrelated") == 1


def test_agents_and_rules_count_together_and_other_costs_are_no_new_trial():
    assert trials(BARS, 1) == 1
    made = train(BARS, progress=False, **TINY | {"epochs": 1})
    assert made.metrics["verdict"]["headline"].endswith("allowing for 2 trials")
    assert made.evaluate(fee=0.001).metrics["verdict"]["tries"] == 2
    assert made.evaluate(cvar=0.5).metrics["verdict"]["tries"] == 3


def test_a_stored_run_is_not_a_second_trial_against_itself():
    shutil.copytree(Path(__file__).parents[2] / "cli/run_unsigned", "run")
    assert Run.open("run").evaluate().metrics["verdict"]["tries"] == 1


def test_a_damaged_record_is_named_and_costs_no_other_run_its_result():
    trials(BARS, 1, out="one")
    Path("one/tested.json").write_text("{}")
    with pytest.warns(UserWarning, match=r"one/tested\.json is damaged"):
        assert trials(BARS, 2, out="two") == 1
