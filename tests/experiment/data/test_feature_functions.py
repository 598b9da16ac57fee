import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fox_agent.experiment import Run, train
from fox_agent.experiment.data import user_code
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import OLD_BARS, OTHER_INSTRUMENT, SHORT_HISTORY, TINY

pytestmark = OLD_BARS

ALL = make_bars(900, momentum=-0.3)
BARS, QUICK = ALL[:500], TINY | {"epochs": 1, "progress": False}
FUNCTIONS = {
    "slow": lambda bars: bars["close"] / bars["close"].ewm(span=40).mean() - 1,
    "high_water": lambda bars: bars["close"] / bars["close"].expanding().mean(),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return train(BARS, features=FUNCTIONS, out=tmp_path_factory.mktemp("own") / "run", **QUICK)


@SHORT_HISTORY
def test_functions_act_as_the_columns_that_they_give_even_on_a_short_file(made):
    ready = ALL.assign(**FUNCTIONS)
    plain = train(ready[:500], extra=list(FUNCTIONS), **QUICK)
    assert made.metrics["seeds"] == plain.metrics["seeds"]
    assert made.predict(ALL[450:520])["actions"] == plain.predict(ready[450:520])["actions"]
    ours, theirs = (
        run.evaluate(b[330:600], out=name)
        for run, b, name in [(made, ALL, "a"), (plain, ready, "b")]
    )
    assert ours.metrics["seeds"] == theirs.metrics["seeds"]
    refitted = made.refit(ALL[490:600], progress=False)
    kept = pd.read_parquet(refitted.path / "bars-0.parquet")
    np.testing.assert_allclose(kept, ready[:600])
    assert refitted.predict(ALL[540:610])["time"] == ALL.index[609].isoformat()


@OTHER_INSTRUMENT
def test_a_file_too_short_for_a_function_is_refused(made):
    with pytest.raises(ValueError, match=r"'slow' needs 1\d\d bars of history, and bars has 70"):
        made.predict(ALL[-70:])
    with pytest.raises(ValueError, match="'high_water' needs 500 bars"):
        made.predict(ALL[-300:])
    with pytest.warns(UserWarning, match="'high_water' depends on all earlier bars"):
        made.predict(make_bars(600, seed=1))


def test_reading_a_run_runs_none_of_its_code(made, monkeypatch):
    monkeypatch.setattr(user_code, "_MigratingUnpickler", None)
    run = Run.open(made.path)
    assert len(run.equity) == len(run.positions) == 101
    assert run.metrics["verdict"]["headline"] in repr(run)
    assert list(run.settings["features"]) == list(FUNCTIONS)
    with pytest.raises(ValueError, match="cannot be loaded"):
        run.predict(BARS)


def test_other_functions_stand_in_only_if_they_give_the_same_values(made):
    assert made.predict(BARS, features=FUNCTIONS) == made.predict(BARS)
    with pytest.raises(ValueError, match="'slow' no longer gives the values"):
        made.predict(BARS, features={"slow": lambda bars: bars["close"].pct_change()})


@SHORT_HISTORY
def test_a_fresh_process_answers_alike_with_the_files_edited_and_no_lightning():
    Path("my_spans.py").write_text("def mean(close):\n    return close.rolling(80).mean()\n")
    Path("mine.py").write_text(
        "import my_spans\ndef gap(bars):\n    return bars.close / my_spans.mean(bars.close)\n"
    )
    Path("a.toml").write_text('[trading.features]\ngap = "mine.py:gap"')
    ALL[700:].to_csv("latest.csv")
    before = train(BARS, config="a.toml", out="run", **QUICK).predict("latest.csv")
    del sys.modules["my_spans"]
    Path("my_spans.py").write_text("def mean(close):\n    return close\n")
    Path("mine.py").unlink()
    script = (
        "import sys; from fox_agent.experiment import Run\n"
        "print(Run.open('run').predict('latest.csv')['actions'])\n"
        "print([name for name in ('pytorch_lightning', 'lightning') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == [str(before["actions"]), "[]"], done.stderr
    ALL[-79:].to_csv("short.csv")
    assert "'gap' needs 80 bars" in run_command("predict run short.csv").error


def test_each_column_is_checked_for_leaks_once(monkeypatch):
    checks = []
    monkeypatch.setattr("fox_envs._leaks._findings", {})
    monkeypatch.setattr("fox_envs._leaks._reason", lambda values, *_: checks.append(len(values)))
    train(BARS.assign(**FUNCTIONS), extra=list(FUNCTIONS), folds=2, **QUICK)
    assert checks == [len(BARS)] * 2


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"f": lambda b: b["close"].shift(-1)}, "'f' looks ahead"),
        ({"f": lambda b: b["close"] / b["close"].mean()}, "'f' looks ahead"),
        ({"f": lambda b: BARS["close"].shift(-1)}, "fails when later bars are removed"),
        ({"f": lambda b: b["price"]}, "'f' finds no 'price'"),
        ({"f": lambda b: b["close"].iloc[10**6]}, "'f' failed: IndexError"),
        ({"f": lambda b: b[["open", "close"]]}, "one number for each"),
        ({"f": lambda b: LOCK and b["close"]}, "cannot be stored"),
        ({"Close": lambda b: b["close"]}, "rename that feature"),
        ({"f": 3}, "features must be"),
    ],
)
def test_a_function_that_cannot_serve_is_refused_before_training(features, message):
    with pytest.raises(ValueError, match=message):
        train(BARS, features=features, **QUICK)
    assert list(Path().iterdir()) == []
