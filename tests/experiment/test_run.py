import shutil
from pathlib import Path

import numpy as np
import pytest

from fox_agent.errors import InvalidInputError
from fox_agent.experiment import Run, train
from tests.cli.conftest import run_command
from tests.experiment.conftest import OLD_BARS, hourly_bars

LATEST = hourly_bars().rename(columns={"close": "c_mid"})


def test_equity_ends_where_the_metrics_say_and_keeps_the_time_zone(run):
    equity, metrics = Run.open(str(run.path)).equity, run.metrics
    assert list(equity) == ["agent", "buy_and_hold", "seed_0", "seed_1"]
    assert list(equity.index) == list(LATEST.index[-81:])
    assert equity.index.tz == LATEST.index.tz
    assert len({time.utcoffset() for time in equity.index}) == 2
    assert (equity.iloc[0] == 10_000).all()
    returns = [metrics["agent"], metrics["buy_and_hold"], *metrics["seeds"]]
    assert list(equity.iloc[-1] / 10_000 - 1) == pytest.approx([r["return"] for r in returns])
    np.testing.assert_allclose(equity["agent"], np.sqrt(equity["seed_0"] * equity["seed_1"]))


def test_positions_change_where_the_trades_are(run):
    positions, trades = run.positions, run.trades
    assert positions.index.equals(run.equity.index)
    assert (positions["agent"] == (positions["seed_0"] + positions["seed_1"]) / 2).all()
    for seed, fills in trades.groupby("seed"):
        held = positions[f"seed_{seed}"]
        changed = held[held.diff().fillna(0) != 0]
        assert list(fills["time"]) == list(changed.index)
        assert list(fills["position_at_close"]) == list(changed)
    assert len(trades) > 2


def test_predict_on_a_dataframe_takes_the_position_that_the_test_took(run):
    held = run.positions["seed_1"]
    for time in [*held.index[held.diff(-1) != 0][:-1][:3], held.index[40]]:
        with pytest.warns(UserWarning, match="bars is (stale|old)") as caught:
            answer = run.predict(LATEST.loc[:time], position=held[time], seed=np.int64(1))
        assert "is stale" in str(caught[0].message)
        assert answer["target_position"] == held.shift(-1)[time]


def test_evaluate_gives_new_results_and_leaves_the_runs_own(run):
    before = run.metrics
    dearer = run.evaluate(fee=1e-3, out="dearer")
    assert dearer.metrics["agent"]["return"] == pytest.approx(
        before["double_costs"]["agent"]["return"]
    )
    assert dearer.equity.index.equals(run.equity.index)
    assert dearer.equity["agent"].iloc[-1] < run.equity["agent"].iloc[-1]
    assert dearer.report == Path("dearer/report.html")
    assert run.metrics == before
    with pytest.raises(ValueError, match="gamma is fixed once a run is trained"):
        run.evaluate(gamma=0.5)
    with pytest.raises(TypeError, match="Did you mean fee"):
        run.evaluate(fees=0)


def test_a_run_shows_its_verdict_and_figures(run):
    text = repr(run)
    assert run.metrics["verdict"]["headline"] in text
    assert f"{run.metrics['buy_and_hold']['return']:+.1%}" in text
    assert str(run.report) in text
    assert run.report.is_file()


@OLD_BARS
def test_a_run_made_from_a_dataframe_serves_the_command_even_when_moved(run):
    shutil.copytree(run.path, "moved")
    assert Run.open("moved").settings["prices"] == (str(Path("moved/bars-0.parquet").absolute()),)
    LATEST.to_csv("latest.csv")
    answer = run_command("predict moved latest.csv --json").json
    assert answer["actions"] == run.predict(LATEST)["actions"]
    assert run_command("evaluate moved --json").json["seeds"] == run.metrics["seeds"]
    again = train(config="moved/config.yaml", seeds=1, progress=False).metrics
    assert (list(again["series"]), again["seeds"][0]) == (["bars"], run.metrics["seeds"][0])
    assert len(run_command("train --resume moved --seeds 3 --json").json["seeds"]) == 3


def test_a_released_run_gives_the_tables_that_it_lacks_and_is_left_as_it_is():
    shutil.copytree(Path(__file__).parents[1] / "cli/run_v1", "old")
    files, old = set(Path("old").rglob("*")), Run.open("old")
    assert old.equity["agent"].iloc[-1] / 10_000 - 1 == pytest.approx(
        old.metrics["agent"]["return"]
    )
    fills = old.trades.set_index("time")
    assert len(fills) == 3
    assert list(old.positions.loc[fills.index, "agent"]) == list(fills["position_at_close"])
    assert list(old.equity.loc[fills.index, "seed_0"]) == pytest.approx(
        list(fills["equity_at_close"])
    )
    assert set(Path("old").rglob("*")) == files


def test_a_damaged_table_is_named(run):
    shutil.copytree(run.path, "copy")
    Path("copy/equity.csv").write_text("time,agent\nsoon,much\n")
    with pytest.raises(ValueError, match=r"equity\.csv is damaged"):
        _ = Run.open("copy").equity


def test_a_run_outlives_a_change_of_folder_but_not_its_replacement(run, tmp_path, monkeypatch):
    shutil.copytree(run.path, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    copy = Run.open("copy")
    monkeypatch.chdir(tmp_path.parent)
    assert copy.metrics == run.metrics
    config = copy.path / "config.yaml"
    config.write_text(config.read_text().replace("slippage: 0.0", "slippage: 0.01"))
    with pytest.raises(ValueError, match="trained again since this Run was made"):
        copy.evaluate()


def test_a_path_given_to_the_class_is_pointed_to_open():
    with pytest.raises(InvalidInputError, match=r"Run\.open\('runs/first'\)"):
        Run("runs/first")
