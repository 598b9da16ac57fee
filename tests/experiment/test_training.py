import json
import logging
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from fox_agent import C51
from fox_agent.errors import Refusal
from fox_agent.experiment import Interrupted, Run, train, walk_forward
from fox_agent.experiment.config.resolution import resolve
from fox_agent.experiment.devices import claimed_device
from fox_envs import BarsError, BarsWarning
from tests.cli.checkpoints import same, weights
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import OLD_BARS, TINY, hourly_bars

FLAGS = " ".join(f"--{name} {value}" for name, value in TINY.items())


def test_python_and_the_command_give_the_same_metrics_and_weights():
    bars = make_bars(400, momentum=-0.6)
    bars.to_parquet("a.parquet")
    ours = train({"a.parquet": bars}, fee=1e-3, **TINY)
    assert run_command("train a.parquet --fee 0.001 --out theirs", FLAGS).status == 0
    assert ours.path.parent == Path("runs")
    assert ours.metrics["agent"]["trades"] > 0
    assert ours.metrics == json.loads(Path("theirs/metrics.json").read_text())
    assert same(weights(ours.path), weights("theirs"))


def global_state():
    return {
        "filters": list(warnings.filters),
        "showwarning": warnings.showwarning,
        "threads": torch.get_num_threads(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": [
            logging.getLogger(n).level for n in ("", "pytorch_lightning", "lightning_fabric")
        ],
        "torch's generator": torch.get_rng_state().tolist(),
    }


@OLD_BARS
def test_a_call_prints_nothing_and_changes_neither_the_bars_nor_the_process(run, capfd, caplog):
    bars = make_bars(400).rename(columns=str.title).iloc[::-1]
    bars.iloc[100, 3] = np.nan
    given, statuses = bars.copy(), []
    with pytest.warns(BarsWarning, match="bars: dropped 1 row") as caught:  # noqa: PT031
        before = global_state()
        made = train(given, threads=2, seed=3, progress=statuses.append, **TINY)
        made.predict(given)
        assert global_state() == before
    assert {each.filename for each in caught} == {__file__}
    pd.testing.assert_frame_equal(given, bars)
    assert given.attrs == {}
    assert capfd.readouterr() == ("", "")
    assert caplog.messages == []
    last = statuses[-1]
    assert (last.fold, last.seed, last.steps, last.total_steps) == (1, 3, 320, 320)
    training = json.loads((made.path / "seed-3/training.json").read_text())
    assert last.validation_return == training["curve"][-1]["validation_return"]
    assert (training["device"], training["update_path"]) == ("cpu", "counterfactual")


def test_ctrl_c_saves_and_says_how_to_go_on(run):
    bars = hourly_bars().rename(columns={"close": "c_mid"})
    with pytest.raises(KeyboardInterrupt) as stop:
        train(
            bars,
            columns={"close": "c_mid"},
            progress=lambda status: signal.raise_signal(signal.SIGINT),
            **TINY,
        )
    assert isinstance(stop.value, Interrupted)
    folder = stop.value.folder
    assert f"train(resume={str(folder)!r})" in str(stop.value)
    assert "train(resume=" in repr(Run.open(folder))
    with pytest.raises(ValueError, match="started on other bars"):
        train(bars * 2, resume=True)
    assert train(bars, resume=True).path == folder
    assert same(weights(folder), weights(run.path))


def test_a_walk_forward_on_named_series_has_a_table_of_positions_for_each():
    names = ["=cmd()", "NA"]
    series = dict(zip(names, [make_bars(400), make_bars(400, seed=1).iloc[::2]], strict=True))
    made = walk_forward(
        series, folds=2, lookback=16, positions=(-1, 1), progress=False, **TINY | {"epochs": 1}
    )
    assert len(made.metrics["folds"]) == 2
    assert list(made.positions.columns) == [(n, c) for n in names for c in ("agent", "seed_0")]
    assert made.positions.index.equals(made.equity.index)
    assert made.positions.notna().all(axis=None)
    assert set(made.trades["series"]) == set(names)
    for name in ("positions.csv", "trades.csv"):
        written = pd.read_csv(made.path / name, keep_default_na=False)
        assert set(written["series"]) == {"'=cmd()", "NA"}
    first, last = made.agent(fold=1).state_dict(), made.agent().state_dict()
    assert not same(*({k: v for k, v in s.items() if torch.is_tensor(v)} for s in (first, last)))


def test_an_env_run_has_returns_and_an_agent_but_no_equity():
    settings = TINY | {"episodes": 2, "eval_episodes": 1, "out": Path("run"), "progress": False}
    made = train("CartPole-v1", **settings)
    assert "CartPole-v1: mean return" in repr(made)
    assert made.agent().predict(np.zeros(4, np.float32)) in (0, 1)
    assert len(made.evaluate(episodes=3).metrics["seeds"][0]["returns"]) == 3
    with pytest.raises(ValueError, match="only a test on prices has 'equity'"):
        _ = made.equity
    with pytest.raises(FileExistsError, match=r"add resume=True .* or overwrite=True"):
        train("CartPole-v1", **settings)
    assert train("CartPole-v1", overwrite=True, seed=1, **settings).settings["seed"] == 1


@pytest.mark.parametrize(
    ("source", "settings", "kind", "message"),
    [
        (make_bars(400), {"fees": 0.001}, TypeError, r"Did you mean fee\?"),
        (make_bars(400), {"seeds": 2.5}, ValueError, "seeds must be a whole number"),
        (make_bars(400), {"sizes": [1]}, ValueError, "add bracket=True"),
        (make_bars(400), {"progress": "yes"}, TypeError, "progress must be"),
        (make_bars(400), {"prices": ["a.csv"]}, ValueError, "given twice"),
        (make_bars(400), {"demo": True}, ValueError, "name one thing"),
        (make_bars(400), {"resume": True, "overwrite": True}, ValueError, "choose one"),
        (make_bars(400), {"resume": True}, FileNotFoundError, "give resume=folder"),
        (make_bars(400).to_numpy(), {}, TypeError, "not ndarray"),
        ({1: make_bars(400), "1": make_bars(400)}, {}, ValueError, "two series are named 1"),
        ([], {}, ValueError, "source is empty"),
        (Path("CartPole-v1"), {}, FileNotFoundError, "no price file"),
        (Path(), {}, IsADirectoryError, "is a folder"),
    ],
)
def test_a_bad_call_is_refused_in_pythons_words_and_leaves_nothing(source, settings, kind, message):
    with pytest.raises(kind, match=message) as refusal:
        train(source, **settings)
    assert isinstance(refusal.value, Refusal)
    assert list(Path().iterdir()) == []


def test_the_loaders_advice_is_spelt_for_whoever_called():
    make_bars(400).to_csv("a.csv")
    with pytest.raises(BarsError, match=r"^a\.csv: adjust=True needs"):
        train("a.csv", adjust=True)
    assert run_command("train a.csv --adjust").error.startswith("a.csv: --adjust=True needs")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "cpu"),
        ({"fused": False}, "auto"),
        ({"precision": "bf16-mixed"}, "auto"),
        ({"accelerator": "cuda"}, "cuda"),
    ],
)
def test_auto_leaves_the_gpu_to_a_network_that_cannot_be_fused(settings, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = resolve({"env": "CartPole-v1", **settings})
    agent = C51("CartPole-v1", fused=config.agent.fused)
    with claimed_device(agent, config.run.accelerator, config.run.precision) as device:
        assert device["accelerator"] == expected


def test_the_default_network_trains_on_the_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr("pytorch_lightning.accelerators.cuda.num_cuda_devices", lambda: 1)
    made = train("CartPole-v1", episodes=1, eval_episodes=0, progress=False, **TINY)
    assert json.loads((made.path / "seed-0/training.json").read_text())["device"] == "cpu"


def test_a_notebook_gets_one_output_that_is_redrawn(monkeypatch):
    drawn, outputs = [], []

    def display(shown, display_id=None):
        if display_id:
            outputs.append(shown)
        return SimpleNamespace(update=drawn.append)

    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    train("CartPole-v1", episodes=1, eval_episodes=0, **TINY)
    assert len(outputs) == 1
    assert "320/320" in drawn[-1]._repr_mimebundle_(None, None)["text/html"]
