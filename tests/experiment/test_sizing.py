"""`explain`, `risk_aversion` and `target_volatility` in whole runs."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.shared import pair_series
from fox_agent.errors import InvalidInputError
from fox_agent.experiment import Run, train, walk_forward
from fox_agent.io.files import read_json
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import OLD_BARS, STALE_BARS, TINY

QUICK = TINY | {"progress": False}
pytestmark = [OLD_BARS, STALE_BARS]


def with_fading_column(count=2_400):
    """A reversal that lasts, and a column that tells the next return until the test starts."""
    bars, column = make_bars(count, momentum=-0.3), np.random.default_rng(1).normal(size=count)
    moves = np.r_[0, 0.004 * column[:-1] * (np.arange(count - 1) < 0.7 * count)]
    bars.iloc[:, 1:4] *= np.exp(moves.cumsum())[:, None]
    bars["open"] *= np.exp(moves.cumsum() - moves)
    ends = bars[["open", "high", "low", "close"]]
    return bars.assign(high=ends.max(axis=1), low=ends.min(axis=1), **{"<tip>": column})


@pytest.fixture(scope="module")
def explained(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    split = {"folds": 2, "test_fraction": 0.3}
    return walk_forward(with_fading_column(), extra=["<tip>"], out=out, **split, **QUICK)


def test_effects_are_named_and_sized_and_one_that_faded_did_not_hold(explained):
    table = explained.explain()
    assert table["size_bp"].is_monotonic_decreasing
    effects = table.set_index("feature")
    assert set(effects.index[:2]) == {"<tip>", "return"}
    shown = ["direction", "members", "folds", "held"]
    assert effects.loc["return", shown].tolist() == ["negative", 1, 1, "yes"]
    assert effects.loc["<tip>", "size_bp"] == pytest.approx(40, rel=0.2)
    assert effects.loc["<tip>", ["direction", "held"]].tolist() == ["positive", "no"]
    pd.testing.assert_frame_equal(pd.DataFrame(explained.metrics["effects"]), table)


def test_the_report_shows_the_effects_as_text_and_the_sides_add_up(explained):
    assert "<th>&lt;tip&gt;</th><td>positive</td>" in explained.report.read_text()
    sides, gain = explained.metrics["sides"], explained.equity["agent"].iloc[-1] - 10_000
    assert sides["long"]["profit"] + sides["short"]["profit"] == pytest.approx(gain)
    shorts = explained.round_trips.query("side == 'short'")
    assert sides["short"]["profit"] == pytest.approx(shorts["profit"].sum())


def test_a_prediction_names_what_moves_it(explained):
    bars = with_fading_column()
    bars.loc[bars.index[-1], "<tip>"] = 3.0
    prediction = explained.predict(bars)
    assert prediction["contributions"][0]["feature"] == "<tip>"
    parts = [each["bp"] for each in prediction["contributions"]]
    assert sum(parts) == pytest.approx(prediction["forecast_bp"], rel=0.05)


def test_noise_has_no_effects_and_a_refit_has_no_test_of_its_own(explained):
    table = train(make_bars(1_500), **QUICK).explain()
    assert table.empty
    assert "feature" in table
    assert explained.refit(progress=False).explain()["held"].isna().all()


def test_an_agent_that_explores_has_nothing_to_explain():
    run = train(make_bars(400), counterfactual=False, target_volatility=0.1, **QUICK)
    assert run.metrics["effects"] is None
    with pytest.raises(InvalidInputError, match="This one explores"):
        run.explain()


@pytest.mark.parametrize(
    "settings", [{}, {"positions": np.linspace(-2, 2, 41), "risk_aversion": 2}]
)
def test_under_a_target_predict_gives_the_tests_position(settings):
    bars = make_bars(900, momentum=0.3)
    run = train(bars, target_volatility=0.1, **QUICK | settings)
    assert run.settings["risk_aversion"] == settings.get("risk_aversion", 0)
    assert run.metrics["agent"]["volatility"] == pytest.approx(0.1, rel=0.2)
    held = run.positions["agent"]
    for bar in range(-40, -1, 9):
        prediction = run.predict(bars[:bar].tail(257), held.iloc[bar - 1])
        assert prediction["target_position"] == pytest.approx(held.iloc[bar], rel=1e-6)


def test_a_portfolio_finds_a_pair_and_levers_it_to_the_target():
    assets = pair_series.make(106, 3_000)
    run = train(assets, portfolio=True, target_volatility=0.1, **QUICK)
    assert run.explain().loc[0, ["feature", "direction"]].tolist() == ["peer_distance", "negative"]
    assert run.metrics["agent"]["volatility"] == pytest.approx(0.1, rel=0.2)
    held = run.positions.xs("agent", axis=1, level=1)
    for bar in (-30, -3):
        latest = {name: bars[:bar].tail(257) for name, bars in assets.items()}
        targets = [
            each["target_position"] for each in run.predict(latest, held.iloc[bar - 1]).values()
        ]
        assert targets == pytest.approx(held.iloc[bar].tolist(), rel=1e-6)


def test_a_missed_target_is_flagged():
    run = train(make_bars(500), target_volatility=1.0, max_leverage=1, **QUICK)
    assert "against a target of 100.0%" in run.metrics["flags"]["volatility"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_volatility": 10}, r"0\.1 is 10%"),
        ({"target_volatility": 0.1, "bracket": True}, "leave one of them out"),
        ({"risk_aversion": 2, "counterfactual": False}, "risk_aversion is for"),
        ({"risk_aversion": -1}, "risk_aversion"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, message):
    with pytest.raises(InvalidInputError, match=message):
        train(make_bars(400), **QUICK | settings)


@pytest.mark.filterwarnings("ignore:.* bars, and the features look back")
def test_a_portfolio_from_before_the_pair_features_answers_as_it_did():
    """`run_portfolio` was written by commit e1aa45e, whose agent forecast each position apart."""
    shutil.copytree(Path(__file__).with_name("run_portfolio"), "old")
    run, then = Run.open("old"), read_json(Path("old/prediction.json"))["predictions"]
    assets = {name: make_bars(200, seed, 0.5).round(3) for seed, name in enumerate("ab")}
    for old, new in zip(then, run.predict(assets, 0.5).values(), strict=True):
        assert new["target_position"] == old["target_position"]
        for ours, theirs in zip(new["actions"], old["actions"], strict=True):
            assert ours["expected_return"] == pytest.approx(theirs["expected_return"], abs=1e-7)
            assert ours["next_bar"] == pytest.approx(theirs["next_bar"], abs=1e-7)
    earlier = run.metrics["seeds"][0]
    assert run.evaluate(progress=False).metrics["seeds"][0] == pytest.approx(earlier)
    assert run.explain().loc[0, "direction"] == "positive"
    assert (
        "peer_distance"
        in run.refit(assets, progress=False).path.joinpath("features.json").read_text()
    )
    assert train(assets, resume="old", epochs=2, progress=False).agent().env_steps == 320
