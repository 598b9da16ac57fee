"""One owner replaces a run folder's run, whoever is reading it and whatever else it holds."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from fox_agent.experiment import Interrupted, Run, backtest, evaluating, predicting, train
from fox_agent.experiment.execution import holdout
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import OLD_BARS, OTHER_INSTRUMENT, TINY

pytestmark = OLD_BARS

BARS, OTHER = make_bars(300, momentum=-0.6), make_bars(300, seed=1)
QUICK = TINY | {"epochs": 1, "lookback": 16, "progress": False}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(BARS, out=tmp_path_factory.mktemp("original") / "run", **QUICK).path


@pytest.fixture
def old(original):
    return Run.open(shutil.copytree(original, "run"))


def replace(bars=OTHER, **settings):
    return train(bars, overwrite=True, **QUICK | {"out": "run"} | settings)


def stop(status):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("out", ["link", ".", "no hard links"])
def test_the_folder_itself_stays_with_the_users_files_and_every_try(old, out, monkeypatch):
    old.evaluate(cvar=0.5)
    home, mine = Path("run").absolute(), ["notes.txt", "best.ckpt", "seed-0/policy.onnx"]
    for name in mine:
        (home / name).write_text("mine")
    if out == "link":
        os.symlink(home, out)
    elif out == ".":
        monkeypatch.chdir(home)
    else:
        out = home
        monkeypatch.setattr(os, "link", lambda *paths: os.stat("no such thing"))
    inode, new = home.stat().st_ino, replace(BARS, out=out, seed=1)
    assert home.stat().st_ino == inode
    assert [(home / name).read_text() for name in mine] == ["mine"] * 3
    assert os.listdir(home / "seed-0") == ["policy.onnx"]
    assert [*home.glob(".fox-*"), *home.glob("evaluations")] == []
    assert new.evaluate().metrics["verdict"]["tries"] == 3
    assert ".fox-" not in new.report.read_text()
    assert "- bars-0.parquet" in (home / "config.yaml").read_text()


def test_an_interrupted_overwrite_leaves_the_old_run_serving_and_resumes(old):
    before = old.predict(BARS)
    with pytest.raises(Interrupted, match=r"train\(resume='run'\)") as stopped:
        replace(epochs=2, progress=stop)
    assert stopped.value.folder == Path("run")
    assert Run.open("run").predict(BARS) == before
    old.evaluate()
    with pytest.raises(ValueError, match=r"run that it would replace, delete run.\.fox-next"):
        train(resume="run", gamma=0.123)
    shutil.move("run", "moved")
    new = train(resume="moved", progress=False)
    assert new.metrics["seeds"] == train(OTHER, **QUICK | {"epochs": 2}).metrics["seeds"]
    assert new.settings["prices"] == (str(Path("moved/bars-0.parquet").absolute()),)


def test_a_run_that_is_given_more_steps_serves_meanwhile_and_keeps_its_evaluations(old):
    before, dearer, seen = old.predict(BARS), old.evaluate(fee=0.001), []
    train(resume="run", epochs=2, progress=lambda _: seen.append(Run.open("run").predict(BARS)))
    assert seen[-1] == before
    assert Run.open("run").settings["steps"] == 320
    assert dearer.metrics["costs"]["fee"] == 0.001


def test_a_run_is_replaced_from_its_own_config_and_bars(old):
    before = old.metrics["seeds"]
    assert run_command("train --config run/config.yaml --out run --overwrite").status == 0
    shutil.move("run", "moved")
    assert train(config="moved/config.yaml", progress=False).metrics["seeds"] == before


def test_a_damaged_run_can_be_replaced(old):
    Path("run/checksums.json").write_text("{")
    assert replace().metrics == Run.open("run").metrics


def test_a_refit_may_replace_itself_but_not_the_tested_run(old):
    with pytest.raises(FileExistsError, match="leaves the tested run as it is"):
        old.refit(out="run", overwrite=True)
    live, newer = old.refit(out="live", progress=False), make_bars(320, momentum=-0.6)
    live = live.refit(newer, out="live", overwrite=True, progress=False)
    assert live.metrics["refit"]["last_bar"] == newer.index[-1].isoformat()
    assert live.metrics["refit"]["of"] == str(Path("run").absolute())


def test_a_stopped_refit_that_is_run_again_says_how_to_go_on(old):
    with pytest.raises(Interrupted):
        old.refit(out="live", progress=stop)
    assert "fox-agent train --resume live" in run_command("refit run --out live").error


def once_after(monkeypatch, module, name, action):
    original = getattr(module, name)

    def hooked(*args, **kwargs):
        monkeypatch.setattr(module, name, original)
        result = original(*args, **kwargs)
        action()
        return result

    monkeypatch.setattr(module, name, hooked)


@OTHER_INSTRUMENT
def test_a_prediction_that_a_swap_cuts_into_is_the_new_runs_alone(old, monkeypatch):
    once_after(monkeypatch, predicting, "_observe", lambda: replace(gamma=0.5))
    assert old.predict(BARS) == Run.open("run").predict(BARS)


@pytest.mark.parametrize("settings", [{}, {"fee": 0.001}, {"out": "elsewhere"}])
def test_a_slow_evaluation_is_refused_once_its_run_has_been_replaced(old, monkeypatch, settings):
    new = []
    once_after(monkeypatch, holdout, "evaluate_on_prices", lambda: new.append(replace().metrics))
    with pytest.raises(ValueError, match="has been trained again"):
        old.evaluate(**settings)
    assert Run.open("run").metrics == new[0]
    assert [*Path().glob("run/evaluations/*"), *Path().glob("elsewhere")] == []


def test_a_verdict_is_not_written_into_a_run_that_came_after_the_test(old, monkeypatch):
    once_after(monkeypatch, evaluating.staging, "consistently", replace)
    with pytest.raises(ValueError, match="has been trained again"):
        old.evaluate()


def test_no_other_writer_gets_in_while_a_run_is_being_replaced(old):
    tried = []

    def intrude(status):
        for words in ("evaluate run", "train --resume run", "train --demo --out run --overwrite"):
            tried.append(run_command(words).error)
        with pytest.raises(ValueError, match="another fox-agent"):
            backtest(BARS, BARS["close"] * 0, out="run", overwrite=True, progress=False)

    replace(progress=lambda status: tried or intrude(status))
    assert ["another fox-agent" in error for error in tried] == [True] * 3


def test_a_link_in_a_run_is_replaced_and_not_written_through(old):
    kept = Path(shutil.move(old.path / "tested.json", "mine.json")).absolute()
    before = kept.read_bytes()
    (old.path / "tested.json").symlink_to(kept)
    train(OTHER, out=old.path, overwrite=True, **QUICK)
    assert kept.read_bytes() == before != (old.path / "tested.json").read_bytes()
