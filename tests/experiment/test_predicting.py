import numpy as np
import pandas as pd
import pytest

from fox_agent.experiment import train
from fox_agent.experiment.data import new_bars
from fox_envs import BarsWarning
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import OLD_BARS, OTHER_INSTRUMENT, TINY, hourly_bars

pytestmark = OLD_BARS

LATEST = hourly_bars().rename(columns={"close": "c_mid"})


@pytest.mark.parametrize(("position", "held"), [(-1.37, -1), (0.96, 1), (-0.6, -1), (1e-5, 0)])
def test_a_drifted_position_is_answered_as_the_target_that_it_was(run, position, held):
    answer = run.predict(LATEST, position)
    assert (answer["current_position"], answer["treated_as"]) == (position, held)
    assert answer["actions"] == run.predict(LATEST, held)["actions"]


def test_a_warning_that_several_assets_share_is_issued_once():
    assets = {"a": make_bars(300), "bar": make_bars(300, seed=1)}
    made = train(assets, portfolio=True, progress=False, **TINY | {"epochs": 1})
    with pytest.warns(BarsWarning) as caught:
        answers = made.predict(assets)
    (text,) = (str(each.message) for each in caught)
    assert text.startswith("a is old")
    assert text.endswith("(the same for bar)")
    assert answers["bar"]["warnings"][0].startswith("bar is old")


@OTHER_INSTRUMENT
def test_several_series_get_an_answer_each(run):
    other = hourly_bars(1).rename(columns={"close": "c_mid"})
    alone = [run.predict(LATEST, 1)["actions"], run.predict(other, -1)["actions"]]
    named = run.predict({"a": LATEST, "b": other}, {"b": -1, "a": 1})
    assert [named[name]["actions"] for name in "ab"] == alone
    LATEST.to_parquet("a.parquet")
    other.to_parquet("b.parquet")
    words = "a.parquet --position 1,-1 b.parquet"
    answers = run_command("predict", run.path, words, "--json").json["predictions"]
    assert [answer["actions"] for answer in answers] == alone
    assert "\nb.parquet\nTarget position" in run_command("predict", run.path, words).out
    with pytest.raises(ValueError, match="one for each of the 2 series"):
        run.predict([LATEST, other], [1, 0, 1])


def test_a_feature_missing_on_the_last_bar_is_refused_unless_gaps_are_usual():
    noise = np.random.default_rng(5).normal(size=(2, 400))
    bars = make_bars(400).assign(mood=noise[0], news=np.where(noise[1] > 0, noise[1], np.nan))
    made = train(bars, extra=["mood", "news"], progress=False, **TINY | {"epochs": 1})
    for mood in (np.r_[noise[0, :-1], np.nan], np.r_[noise[0, :-1], np.inf], np.nan):
        with pytest.raises(ValueError, match="'mood'"):
            made.predict(bars.assign(mood=mood))
    with pytest.warns(UserWarning, match="no value of 'news' on its last bar"):
        made.predict(bars.assign(news=np.r_[bars["news"][:-1], np.nan]))


HOURS = pd.date_range("2024-01-01", "2024-03-01", freq="h", tz="America/New_York")
SESSIONS = HOURS[(HOURS.day_of_week < 5) & (HOURS.hour >= 10) & (HOURS.hour < 16)]


@pytest.mark.parametrize(
    ("last", "now", "expected"),
    [
        ("2024-03-05 11:00", "2024-03-05 11:40", "may not have closed"),
        ("2024-03-05 11:00", "2024-03-05 12:01", None),
        ("2024-03-05 11:00", "2024-03-05 13:01", "is old"),
        ("2024-03-05 15:00", "2024-03-06 10:30", None),  # The night.
        ("2024-03-08 15:00", "2024-03-11 09:00", None),  # The weekend.
        ("2024-03-08 15:00", "2024-03-11 15:00", "is old"),
    ],
)
def test_the_last_bar_is_held_against_the_clock_and_the_markets_hours(
    monkeypatch, last, now, expected
):
    last, now = (pd.Timestamp(time, tz="America/New_York") for time in (last, now))
    monkeypatch.setattr(new_bars, "now", lambda: now.tz_convert("Asia/Tokyo"))
    found = new_bars.staleness_warnings(last, SESSIONS)
    assert [expected in warning.about("a") for warning in found] == [True] * bool(expected)
