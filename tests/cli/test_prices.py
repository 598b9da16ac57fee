import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.evaluation.prices import make_bars


@pytest.fixture
def just_closed(monkeypatch):
    """The clock, a minute after the last bar of `planted_file` has closed."""
    now = make_bars(1500).index[-1].tz_localize("UTC") + pd.Timedelta(days=1, minutes=1)
    monkeypatch.setattr("fox_agent.experiment.data.new_bars.now", lambda: now)


def metrics_of(folder):
    return json.loads((Path(folder) / "metrics.json").read_text())


def positions_taken(folder, seed, index):
    """The position held during each bar, from the fills in trades.csv."""
    trades = pd.read_csv(Path(folder) / "trades.csv", parse_dates=["time"])
    held = trades[trades["seed"] == seed].groupby("time")["position_at_close"].last()
    return held.reindex(index).ffill().fillna(0.0)


def test_one_command_finds_a_planted_edge(planted_run):
    metrics = metrics_of(planted_run)
    assert metrics["verdict"]["edge"]
    assert metrics["verdict"]["statements"] == [
        "Better than buy-and-hold",
        "Better than staying flat",
    ]
    returns = [metrics[key]["agent"]["return"] for key in ("zero_costs", "double_costs")]
    assert returns[0] > metrics["agent"]["return"] > returns[1]


def test_the_checkpoint_is_the_last_and_the_seed_the_best_on_validation(planted_run):
    best = []
    for seed in (0, 1):
        training = json.loads((planted_run / f"seed-{seed}/training.json").read_text())
        best.append(training["curve"][-1]["validation_return"])
        assert training["best"]["validation_return"] == best[-1]
    assert metrics_of(planted_run)["best_seed"] == np.argmax(best)


def test_the_report_stands_alone_and_a_files_name_stays_text(planted_run):
    page = (planted_run / "report.html").read_text(encoding="utf-8")
    assert "<h1>The agent shows an edge after costs</h1>" in page
    assert page.count('role="img"') == 7
    assert not re.findall(r'(?:src|href)="(?!#|data:)|<script|<link', page)
    assert "<b>" not in page
    assert "=&lt;b&gt;$x$&amp;.csv" in page
    assert set(pd.read_csv(planted_run / "trades.csv")["series"]) == {"'=<b>$x$&.csv"}


def test_predict_takes_the_action_that_the_evaluation_took_on_that_bar(
    fox, planted_run, planted_file
):
    bars = pd.read_csv(planted_file, index_col="time", parse_dates=True)
    held = positions_taken(planted_run, metrics_of(planted_run)["best_seed"], bars.index)
    targets = []
    for row in range(1199, 1499, 23):
        bars.iloc[row - 256 : row + 1].to_csv("latest.csv")  # all that the features look back over
        answer = fox("predict", planted_run, f"latest.csv --json --position {held.iloc[row]}").json
        assert answer["time"] == bars.index[row].isoformat()
        assert answer["target_position"] == held.iloc[row + 1]
        best = max(answer["actions"], key=lambda action: action["expected_return"])
        assert best["chosen"]
        assert all(action["cvar"] < action["expected_return"] for action in answer["actions"])
        targets.append(answer["target_position"])
    assert {-1, 1} <= set(targets)


def test_predict_can_act_on_cvar_and_speaks_plainly(fox, planted_run, planted_file):
    answer = fox("predict", planted_run, planted_file, "--cvar 0.1 --seed 1 --json").json
    assert (answer["acts_on"], answer["cvar_level"], answer["seed"]) == ("cvar", 0.1, 1)
    assert answer["target_position"] == max(answer["actions"], key=lambda a: a["cvar"])["value"]
    text = fox("predict", planted_run, planted_file, "--position -1").out
    assert text.startswith("Target position for the next bar: ")
    assert "CVaR (worst 5%)" in text


@pytest.mark.usefixtures("just_closed")
def test_predict_warns_of_a_stale_file_and_of_another_instrument(fox, planted_run, planted_file):
    assert fox("predict", planted_run, planted_file, "--json").json["warnings"] == []
    (make_bars(1400, momentum=-0.6) * 3).to_csv("other.csv")
    warnings = fox("predict", planted_run, "other.csv").err
    assert "other.csv is stale" in warnings
    assert "another instrument" in warnings


@pytest.mark.usefixtures("just_closed")
def test_predict_warns_of_a_file_without_the_volume_that_the_agent_knows(fox, planted_run):
    make_bars(1500, momentum=-0.6).drop(columns="volume").to_csv("latest.csv")
    warnings = fox("predict", planted_run, "latest.csv --json").json["warnings"]
    assert warnings == ["latest.csv has no volume, and the agent was trained with it"]


def test_a_dropped_row_is_reported_once_and_a_columns_name_stays_text(fox, tiny):
    column = "</pre><script>&"
    bars = make_bars(500).assign(**{column: np.random.default_rng(1).normal(size=500)})
    bars.iloc[100, bars.columns.get_loc("close")] = np.nan
    bars.to_csv("a.csv")
    outcome = fox(f"train a.csv --extra {column} --epochs 1 --out run --json", tiny)
    (warning,) = outcome.json["data_warnings"]
    assert warning.startswith("a.csv: dropped 1 row")
    assert outcome.err.count("dropped 1 row") == 1
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert page.count("dropped 1 row") == 1
    assert "<script" not in page
    assert "&lt;/pre&gt;&lt;script&gt;&amp;" in page


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_whose_name_is_not_utf8_gets_its_report(fox, tiny):
    path = Path(os.fsdecode(b"b\xf6rse.csv"))
    path.write_text(make_bars(300).to_csv())
    assert list(fox("train", path, tiny, "--epochs 1 --json").json["series"]) == ["b?rse.csv"]


@pytest.mark.parametrize(
    ("bars", "options", "message"),
    [
        (make_bars(30), "", "latest 257 bars"),
        (
            make_bars(100, freq="h"),
            "",
            "a bar every hour, but the run was trained on one every day",
        ),
        (make_bars(100, freq="15min"), "", "a bar every 15 minutes"),
        (make_bars(100), "--position 0.3", "can hold: -1, 0, 1"),
        (make_bars(100), "--seed 7", "no seed 7"),
        (make_bars(100), "--position 1 --trade-return 0.1", "bracket orders"),
    ],
)
def test_predict_refuses_what_the_agent_cannot_answer(fox, planted_run, bars, options, message):
    bars.to_csv("latest.csv")
    assert message in fox("predict", planted_run, "latest.csv", options).error


def test_evaluate_with_other_terms_leaves_the_runs_own_results(fox, planted_run):
    before = metrics_of(planted_run)
    text = fox("evaluate", planted_run, "--fee 0.001 --out dearer").out
    assert "Buy-and-hold" in text
    assert metrics_of("dearer")["agent"]["return"] == pytest.approx(
        before["double_costs"]["agent"]["return"]
    )
    assert metrics_of(planted_run) == before
    assert "would replace" in fox("evaluate", planted_run, "--fee 0 --out", planted_run).error
    Path("trades.csv").write_text("my own trades")
    assert "add --overwrite" in fox("evaluate", planted_run, "--out .").error
    assert Path("trades.csv").read_text() == "my own trades"


def test_evaluate_on_a_newer_file_skips_the_bars_that_the_agent_knows(fox, planted_run):
    make_bars(1600, momentum=-0.6).to_csv("newer.csv")
    make_bars(1000).to_csv("older.csv")
    newer = fox("evaluate", planted_run, "newer.csv --out newer --json").json
    assert newer["test"]["bars"] == 400
    assert "no bars to test on" in fox("evaluate", planted_run, "older.csv").error
    assert "too few bars" in fox("evaluate", planted_run, "--test-start 2019-02-08").error
    known = fox("evaluate", planted_run, "--test-start 2015-01-01 --out known --json").json
    assert known["verdict"]["headline"].startswith("Not a fair test")
    assert not known["verdict"]["edge"]


def test_the_test_period_has_no_say_in_training(fox, tiny):
    bars = make_bars(500)
    bars.to_csv("a.csv")
    bars.iloc[400:] = bars.iloc[400:].to_numpy()[::-1]
    bars.to_csv("b.csv")
    first, second = (fox(f"train {n}.csv --epochs 3 --json --out {n}", tiny).json for n in "ab")
    assert first["buy_and_hold"]["return"] != second["buy_and_hold"]["return"]
    assert Path("a/features.json").read_text() == Path("b/features.json").read_text()
    kept = [torch.load(f"{name}/seed-0/best.ckpt")["state_dict"] for name in "ab"]
    torch.testing.assert_close(*kept, rtol=0, atol=0)


def test_walk_forward_with_bracket_orders_on_two_series(fox, tiny):
    make_bars(500).to_csv("a.csv")
    make_bars(450, seed=1, start="2015-02-01").tz_localize("UTC").to_csv("b.csv")
    words = "walk-forward a.csv b.csv --bracket --folds 2 --epochs 1 --out run --json"
    metrics = fox(words, tiny).json
    assert list(metrics["series"]) == ["a.csv", "b.csv"]
    assert [fold["test"]["first"][:10] for fold in metrics["folds"]] == ["2015-09-08", "2016-01-11"]
    assert (
        Path("run/fold-1/features.json").read_text() != Path("run/fold-2/features.json").read_text()
    )
    assert "--trade-return" in fox("predict run a.csv --position 0.5").error
    answer = fox("predict run a.csv --position 0.5 --trade-return 0.01 --json").json
    chosen = {action["branch"]: action["value"] for action in answer["actions"] if action["chosen"]}
    assert list(chosen) == ["direction", "size", "stop_loss", "take_profit"]
    assert answer["target_position"] == chosen["direction"] * chosen["size"]


def test_a_feature_that_knows_the_future_voids_the_verdict(fox, tiny):
    bars = make_bars(500)
    bars.assign(tomorrow=bars["close"].pct_change().shift(-1)).to_csv("a.csv")
    outcome = fox("train a.csv --extra tomorrow --head scalar --epochs 1 --out run --json", tiny)
    assert outcome.err.count("'tomorrow' seems to know the future") == 1
    assert outcome.json["verdict"]["headline"].startswith("Not a fair test")
    assert "no value of 'tomorrow' on its last bar" in fox("predict run a.csv").error
    bars.assign(tomorrow=0.0).to_csv("a.csv")
    assert fox("predict run a.csv --json").json["actions"][0]["cvar"] is None


def test_the_demo_prints_the_held_out_result_beside_buy_and_hold(fox, tiny):
    outcome = fox("train --demo --epochs 1", tiny)
    assert "Held-out period, after costs: 2015-01-02 to 2018-12-31" in outcome.out
    assert re.search(r"Return .* \+39\.3%", outcome.out)
    assert Path(outcome.out.split("Report: ")[1].strip()).is_file()


def test_a_test_may_start_on_a_day_that_has_no_midnight(fox, tiny):
    bars = make_bars(500, freq="B", start="2017-03-01")
    closes = (bars.index + pd.Timedelta(hours=17)).tz_localize("America/Sao_Paulo")
    bars.set_axis(closes).to_parquet("a.parquet")
    made = fox("train a.parquet --test-start 2018-11-04 --epochs 1 --out run --json", tiny).json
    assert made["test"]["first"] == "2018-11-05T17:00:00-02:00"
    earlier = fox("evaluate run --test-start 2017-10-15 --json").json
    assert earlier["test"]["first"] == "2017-10-16T17:00:00-02:00"
