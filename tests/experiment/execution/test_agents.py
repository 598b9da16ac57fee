"""Which agent a run on prices gets, and what it learns from."""

import json

import numpy as np
import pytest

from fox_agent.errors import InvalidInputError
from fox_agent.experiment import train
from fox_agent.experiment.config import resolution
from fox_agent.experiment.config.settings import price_budget
from fox_envs import BarsWarning, Features
from tests.agent.tiny import assert_same_weights
from tests.experiment.conftest import TINY, hourly_bars


def trained(bars, **settings):
    return train(bars, progress=False, **TINY | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"bracket": True, "sizes": (*range(1, 100),)},
        {"head": "scalar"},
    ],
)
def test_what_has_no_table_gets_the_exploring_agent_and_its_defaults(settings):
    resolved = resolution.resolve({"demo": True} | settings)
    assert (resolved.counterfactual, resolved.agent.gamma) == (False, 0.7)
    with pytest.raises(InvalidInputError, match="leave counterfactual out"):
        resolution.resolve({"demo": True, "counterfactual": True} | settings)


@pytest.mark.parametrize("settings", [{"bracket": True}, {"reward": "shaped"}])
def test_brackets_and_shaping_have_a_table_but_a_stored_run_keeps_its_agent(settings, tmp_path):
    new = resolution.resolve({"demo": True} | settings)
    (path := tmp_path / "config.yaml").write_text(new.to_yaml())
    assert new.counterfactual
    assert resolution.resolve(resolution.read_config(path)).counterfactual
    path.write_text(new.to_yaml().replace("fox_agent_format: 2", "fox_agent_format: 1"))
    assert not resolution.resolve(resolution.read_config(path)).counterfactual


def test_the_count_of_features_is_that_of_the_envs():
    assert len(Features(extended=True).names) == resolution._BUILT_IN_FEATURES


def test_a_long_history_is_drawn_whole_in_a_thousand_updates():
    budget = price_budget(300_000, 2_000, counterfactual=True)
    assert (budget["steps"], budget["batch_size"]) == (300_000, 300)


@pytest.mark.parametrize(("learn_validation", "unseen"), [(True, 320), (False, 240)])
def test_it_learns_from_every_bar_before_those_held_back_and_no_other(learn_validation, unseen):
    def agent(changed_from):
        bars = hourly_bars()
        bars.iloc[changed_from:, :4] *= 1.02
        return trained(bars, learn_validation=learn_validation).agent()

    plain = agent(400)
    assert_same_weights(plain, agent(unseen))
    with pytest.raises(AssertionError):
        assert_same_weights(plain, agent(unseen - 2))


def test_the_exploring_agent_keeps_the_checkpoint_that_is_best_on_validation():
    made = trained(hourly_bars(), counterfactual=False, epochs=5)
    training = json.loads((made.path / "seed-0/training.json").read_text())
    best = max(point.get("validation_return", -np.inf) for point in training["curve"])
    assert (training["best"]["validation_return"], training["update_path"]) == (best, "fused")


def test_a_setting_that_has_no_use_is_named():
    with pytest.warns(UserWarning, match="no use for epsilon_end.*counterfactual=False"):
        trained(hourly_bars(), epsilon_end=0.3)


def test_its_forecasts_are_scored_a_bar_ahead(run):
    calibration = run.metrics["calibration"]
    assert calibration["horizon"] == "return of a position of 1 over the next bar"
    assert 0.6 < calibration["slope"] < 1.6  # a bar too early or late, it would be negative


def test_predict_gives_the_next_bars_return_and_names_a_short_history(run):
    bars = hourly_bars().rename(columns={"close": "c_mid"})
    with pytest.warns(BarsWarning):
        answer = run.predict(bars.tail(100))
    assert any("look back over 257" in text for text in answer["warnings"])
    short, flat, long = (action["next_bar"] for action in answer["actions"])
    assert flat == pytest.approx({"expected_return": 0, "cvar": 0}, abs=1e-7)
    assert short["expected_return"] == pytest.approx(-long["expected_return"], abs=3e-4)
    assert -0.03 < long["cvar"] - long["expected_return"] < -0.015  # 2.06 deviations of 1%
