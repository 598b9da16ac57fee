"""Contracts, sessions, carry and portfolios through `backtest`, `train` and `predict`."""

import json

import numpy as np
import pandas as pd
import pytest

from fox_agent import cli
from fox_agent.experiment import Run, backtest, search, train, walk_forward
from fox_envs import BarsWarning
from tests.envs.samples import random_walk
from tests.envs.test_instruments import ES, assert_exactly, bars_of, level
from tests.envs.test_portfolio import ragged
from tests.experiment.conftest import CLOSES_ONLY, OLD_BARS, SHORT_HISTORY, STALE_BARS, expecting

pytestmark = OLD_BARS

QUICK = {"steps": 600, "steps_per_epoch": 300, "lookback": 16, "progress": False, "jobs": 1}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def backtested(bars, positions, **settings):
    if isinstance(positions, list):
        positions = pd.Series(positions, bars.index, float)
    return backtest(bars, positions, progress=False, **settings)


def test_contracts_below_zero_pay_their_commission_and_no_other_fee():
    bars = bars_of((1,) * 4, (1, 4, 0, 3), (2, 3, -1, 0), (-2, -1, -4, -3), (-3, -1, -3, -1))
    run = backtested(bars, [2, -1, -1, 0, 0], contract=ES)
    assert_exactly(run.equity["agent"], [10_000, 10_195.5, 10_188.75, 10_338.75, 10_336.5])
    assert_exactly(run.equity["buy_and_hold"].iloc[-1], 10_000 - 100 - 2.25)
    assert run.trades[["side", "units", "price", "cost"]].to_numpy().tolist() == [
        ["buy", 2, 1, 4.5],
        ["sell", 3, 2, 6.75],
        ["buy", 1, -3, 2.25],
    ]
    assert_exactly(run.round_trips["profit"], [100 - 9, 250 - 4.5])
    assert run.metrics["zero_costs"]["agent"]["return"] == pytest.approx(0.035)
    assert "no_costs" not in run.metrics["flags"]
    with pytest.raises(ValueError, match="whole number of contracts"):
        backtested(bars, [0.5] * 5, contract=ES)


def test_a_margin_call_and_a_cut_order_are_listed_and_flagged():
    bars = bars_of((100,) * 4, (100, 101, 95, 96), (96, 97, 70, 90), (90, 91, 89, 91))
    run = backtested(bars, [5] * 4, contract=ES | {"margin": 4_000})
    assert run.trades["reason"].tolist() == ["limit", "liquidation", "limit"]
    assert {"margin", "cut"} <= run.metrics["flags"].keys()
    assert_exactly(run.round_trips["profit"].sum(), run.equity["agent"].iloc[-1] - 10_000)


def test_interest_on_cash_is_no_gain_over_staying_flat():
    bars = random_walk(300)
    idle = backtested(bars, [0] * 300, cash_rate=0.5)
    assert idle.metrics["agent"]["return"] == idle.metrics["flat"]["return"] > 0.4
    assert idle.metrics["agent"]["sharpe"] == 0
    assert idle.metrics["verdict"]["against"]["flat"]["annual_log_return_difference"] == 0
    half = backtested(bars, [0.5] * 300, cash_rate=0.5)
    excess = np.expm1(np.log(half.equity["agent"] / half.equity["flat"]).diff().dropna())
    sharpe = excess.mean() / excess.std() * half.metrics["test"]["bars_per_year"] ** 0.5
    assert half.metrics["agent"]["sharpe"] == pytest.approx(sharpe)


def test_funding_is_reported_and_a_holder_pays_it_too():
    run = backtested(level(*[100] * 4, rate=0.01), [-1] * 4, fee=0, funding="rate")
    assert_exactly(run.metrics["agent"]["carry"], 200)
    assert_exactly(run.equity.iloc[-1][["agent", "buy_and_hold"]], [10_200, 9_800])


def test_a_short_that_drifts_far_is_flagged_and_the_cap_stops_it():
    bars = level(100, 100, 130, 160, 190, 190)
    assert "19 times equity" in backtested(bars, [-1] * 6, fee=0).metrics["flags"]["exposure"]
    assert "exposure" not in backtested(bars, [-1] * 6, fee=0, max_leverage=1.5).metrics["flags"]


def hourly(count=700, seed=0):
    bars = random_walk(count, seed=seed)
    return bars.set_axis(pd.date_range("2024-03-01", periods=count, freq="h", tz="UTC"))


def test_the_command_line_takes_a_session_as_typed(capsys):
    hourly(100).to_csv("bars.csv")
    pd.Series(1, hourly(100).index).to_csv("long.csv")
    session = "open=9:30 close=16:00 timezone=America/New_York flat=true"
    assert (
        cli.main(
            f"backtest bars.csv --strategy long.csv --session {session} --out run --json".split()
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["terms"]["session"]["close"] == "16:00"
    trips = Run.open("run").round_trips
    assert set(trips["reason"]) == {"session close"}
    assert set(trips["exit_time"].dt.tz_convert("America/New_York").dt.hour) == {15}


@pytest.mark.parametrize("counterfactual", [None, False])
@STALE_BARS
@expecting("the session of bars is closed")
def test_an_agent_trades_contracts_in_a_session_and_predicts(counterfactual):
    bars = hourly()
    bars[["open", "high", "low", "close"]] -= bars["close"].median()
    terms = {"contract": ES | {"margin": 3_000}, "positions": [-2, 2], "cash_rate": 0.04}
    terms["session"] = {"open": "03:00", "close": "20:00", "flat": True}
    terms["initial_capital"] = 500_000
    run = train(bars, **terms, **QUICK, counterfactual=counterfactual, learning_starts=100)
    held = run.positions["agent"]
    assert set(held[held.index.hour >= 19]) == {0} < set(held) <= {-2, -1, 0, 1, 2}
    time = held.index[held.index.hour == 9][1]
    answer = run.predict(bars[:time], position=held[time])
    assert answer["target_position"] == held[time + pd.Timedelta(hours=1)]
    assert any("is closed" in text for text in run.predict(bars[:-6])["warnings"])


def test_a_portfolios_contributions_add_up_to_its_return():
    assets = ragged()
    weights = pd.DataFrame(
        np.resize([[0.3, 0.2, -0.4, 0.1], [0, 0.5, 0.2, 0.1], [-0.2, 0, 0, 0.1]], (150, 4))
    )
    weights = weights.set_axis(assets["all"].index).set_axis(list(assets), axis=1)
    run = backtested(assets, weights, portfolio=True)
    metrics, trades = run.metrics, run.trades
    parts = sum(row["agent"]["contribution"] for row in metrics["series"].values())
    assert parts == pytest.approx(metrics["agent"]["return"], abs=1e-9)
    assert run.round_trips["profit"].sum() == pytest.approx(10_000 * parts)
    assert trades["cost"].sum() == pytest.approx(metrics["agent"]["costs"])
    for name, own in trades.groupby("series"):
        assert own["time"].isin(assets[name].index).all()
    assert "gone" in metrics["flags"]["delisted"]
    assert metrics["verdict"]["statements"][0].endswith("equal weight")
    assert "Contribution of each asset" in run.report.read_text()


@CLOSES_ONLY
@expecting("(bars, )?[AB]. the price jumps from")
def test_a_portfolios_baseline_is_equal_weight_and_its_table_is_kept():
    closes = pd.DataFrame({"A": level(10, 10, 20, 20)["close"], "B": level(5, 5, 5, 4)["close"]})
    run = backtested(closes, 0 * closes + [1, 0], portfolio=True, fee=0, out="first")
    assert_exactly(run.equity["buy_and_hold"], [10_000, 10_000, 15_000, 14_000])
    assert_exactly(run.equity["agent"], [10_000, 10_000, 20_000, 20_000])
    again = backtest(config="first/config.yaml", progress=False)
    pd.testing.assert_frame_equal(again.equity, run.equity)


def test_a_portfolios_function_sees_all_the_assets_and_may_not_look_ahead():
    def rule(bars, shift=0):
        moves = bars["close"].ffill().pct_change().shift(shift)
        return (moves.rank(axis=1, pct=True) - 0.5).fillna(0).iloc[:, ::-1]

    assets = ragged(400)
    run = backtested(assets, rule, portfolio=True, folds=2)
    table = pd.concat(assets, axis=1, sort=True).swaplevel(axis=1)
    ready = backtested(assets, rule(table)[run.equity.index[0] :], portfolio=True)
    pd.testing.assert_frame_equal(run.equity, ready.equity)
    with pytest.raises(ValueError, match="looks ahead"):
        backtested(assets, lambda bars: rule(bars, -1), portfolio=True)


@SHORT_HISTORY
def test_a_portfolio_is_trained_from_a_panel_with_assets_that_come_and_go(capsys):
    assets = ragged(500)
    assets |= {"newest": random_walk(500, seed=7)[440:], "oldest": random_walk(500, seed=8)[:200]}
    panel = pd.concat(assets, names=["symbol", "date"]).reset_index()
    terms = {"portfolio": True, "positions": [-1, 1], "max_gross": 0.5}
    run = walk_forward(panel, folds=2, **terms, **QUICK, out="run")
    assert list(run.metrics["series"]) == ["all", "late", "holes", "gone", "newest"]
    assert run.metrics["agent"]["exposure"] == pytest.approx(0.5, abs=0.02)
    assert run.trades.query("series == 'newest'")["time"].min() > assets["newest"].index[0]
    assert walk_forward(panel, resume="run", progress=False).metrics == run.metrics
    with pytest.warns(BarsWarning) as caught:
        answers = run.predict(panel, position=0)
    (old,) = (text for each in caught if "all is old" in (text := str(each.message)))
    assert old.endswith("(the same for late, holes, newest)")
    assert any(text.startswith("late is old") for text in answers["late"]["warnings"])
    assert sum(abs(each["target_position"]) for each in answers.values()) == pytest.approx(0.5)
    panel.to_csv("panel.csv", index=False)
    assert cli.main(["predict", "run", "panel.csv"]) == 0
    printed = {
        line.split()[0]: line.split()
        for line in capsys.readouterr().out.split("\n")
        if line.strip()
    }
    for name, answer in answers.items():
        order = next(n for n, word in enumerate(printed[name]) if word in ("keep", "trade"))
        assert float(printed[name][order - 1]) == pytest.approx(answer["target_position"], abs=1e-4)
    assert run.evaluate(max_gross=0.25, progress=False).metrics["agent"]["exposure"] < 0.27
    assert run.refit(panel, progress=False, jobs=1).predict(panel).keys() == assets.keys()


@pytest.mark.filterwarnings("ignore:every trial scored the same")
def test_a_portfolio_can_be_searched():
    quick = {name: value for name, value in QUICK.items() if name != "lookback"}
    run = search(ragged(400), space={"lookback": [16, 20]}, trials=2, portfolio=True, **quick)
    assert run.metrics["portfolio"]
    assert len(run.trials) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"portfolio": True, "contract": ES}, "a portfolio has no contract"),
        ({"portfolio": True}, "bars of one instrument"),
        ({"max_gross": 1}, "use max_leverage"),
        ({"contract": {"commission": "much"}}, "commission must be a number"),
    ],
)
def test_terms_that_do_not_fit_are_refused(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        backtested(random_walk(30), [1] * 30, **settings)


def test_prices_below_zero_get_advice_that_a_run_can_follow(capsys):
    bars = hourly(100)
    (bars - bars["close"].median()).assign(volume=1).to_csv("spread.csv")
    pd.Series(1, bars.index).to_csv("long.csv")
    command = ["backtest", "spread.csv", "--strategy", "long.csv"]
    assert cli.main(command) != 0
    assert "set --contract" in " ".join(capsys.readouterr().err.split())
    assert cli.main([*command, "--contract", "multiplier=1"]) == 0
