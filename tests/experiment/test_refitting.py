import json
import signal
from pathlib import Path

import pandas as pd
import pytest

from fox_agent.experiment import Interrupted, Run, train
from fox_agent.experiment.store.folder import RunFolder
from fox_envs import BarsWarning
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import TINY, expecting

ALL = make_bars(600, momentum=-0.6)


@pytest.fixture(scope="module")
def tested(tmp_path_factory):
    out = tmp_path_factory.mktemp("tested") / "run"
    return train(ALL[:400], folds=2, out=out, progress=False, **TINY | {"epochs": 1})


def test_a_refit_uses_every_bar_and_says_whose_verdict_it_carries(tested):
    ALL[390:500].to_csv("newer.csv")
    outcome = run_command("refit", tested.path, "newer.csv --out live")
    assert "This verdict is the recipe's" in outcome.out, outcome.err
    live = Run.open("live")
    (fold,) = json.loads(Path("live/data.json").read_text())["folds"]
    assert list(fold) == ["train", "validation"]
    assert fold["train"]["first"] == ALL.index[0].isoformat()
    assert fold["validation"] == {
        "first": ALL.index[420].isoformat(),
        "last": ALL.index[499].isoformat(),
    }
    assert live.metrics["verdict"] == tested.metrics["verdict"]
    pd.testing.assert_frame_equal(live.equity, tested.equity)
    assert "The recipe's test" in run_command("predict live newer.csv").out
    assert "held no bars out" in run_command("evaluate live").error
    assert "started with steps" in run_command("train --resume live --epochs 5").error
    assert live.evaluate(ALL, progress=False).metrics["test"]["bars"] == 100


def test_a_stopped_refit_resumes_as_one(tested):
    with pytest.raises(Interrupted) as stop:
        tested.refit(progress=lambda status: signal.raise_signal(signal.SIGINT))
    metrics = train(resume=stop.value.folder, progress=False).metrics
    assert metrics["refit"]["last_bar"] == ALL.index[399].isoformat()


@pytest.mark.parametrize(
    ("bars", "message"),
    [
        (ALL[450:], "does not continue"),
        (make_bars(600, seed=1), "does not continue"),
        (ALL[:300], "before the run's own bars"),
        ([ALL, ALL], "the run has 1 series"),
    ],
)
def test_bars_that_do_not_continue_the_runs_are_refused(tested, bars, message):
    with pytest.raises(ValueError, match=message):
        tested.refit(bars)
    assert list(Path().iterdir()) == []


def test_the_default_budget_covers_the_bars_and_a_stored_run_keeps_its_own(monkeypatch):
    monkeypatch.setattr("fox_agent.experiment.training.train_and_test", lambda *arguments: None)
    series = [make_bars(40_000, seed, freq="h") for seed in (0, 1)]
    made = train(series, progress=False)
    config = RunFolder.open(made.path).config
    assert (config.total_steps, config.epochs) == (64_000, 20)
    assert train(series, learn_validation=False, progress=False).settings["steps"] == 48_000
    assert train(series, epochs=3, progress=False).settings["steps"] == 6_000
    assert train(ALL, progress=False).settings["steps"] == 40_000
    monkeypatch.setattr("fox_agent.experiment.config.settings.PRICE_STEPS", 10**6)
    assert train(resume=made.path, progress=False).settings["steps"] == 64_000


@expecting("bars has other values of 'x'")
def test_a_column_that_leaks_only_in_the_newer_bars_is_named():
    moves = ALL["close"].pct_change()
    run = train(ALL.assign(x=moves)[:400], extra=["x"], progress=False, **TINY | {"epochs": 1})
    newer = ALL.assign(x=moves.shift(-1))
    with pytest.warns(BarsWarning, match="'x' seems to know the future"):
        assert "Not a fair test" in run.evaluate(newer).metrics["verdict"]["headline"]
    with pytest.warns(BarsWarning, match="'x' seems to know the future"):
        run.refit(newer, progress=False)
