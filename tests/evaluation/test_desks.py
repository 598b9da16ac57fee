import numpy as np
import pytest
from scipy import stats

from fox_agent.evaluation import desks
from fox_agent.evaluation.bootstrap import mean_interval
from fox_agent.evaluation.desks import Desk, assess_desk
from tests.envs.desks.playing import HEDGING


def test_each_figure_is_the_mean_of_its_terms():
    values = np.random.default_rng(0).lognormal(size=1_000)
    expected = {
        "mean": values.mean(),
        "deviation": values.std(),
        "cvar": np.sort(values)[:100].mean(),
    }
    assert {name: desks._terms(name, values, 0.1).mean() for name in expected} == pytest.approx(
        expected
    )


def test_the_interval_of_a_cvar_allows_for_overlapping_windows(monkeypatch):
    monkeypatch.setattr("fox_agent.evaluation.bootstrap._REPLICATES", 200)
    random, length, covered = np.random.default_rng(0), 20, []
    truth = -stats.norm.pdf(stats.norm.ppf(0.1)) / 0.1 * length**0.5
    for _ in range(150):
        sums = np.convolve(random.normal(size=1_000), np.ones(length), "valid")
        _, low, high = mean_interval(desks._terms("cvar", sums, 0.1)[None], 0.95, length)
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.9


def test_the_verdict_is_against_the_best_rule_on_the_same_episodes(monkeypatch):
    monkeypatch.setattr(desks, "_TUNING_EPISODES", 4_000)
    desk = Desk(HEDGING, {"fee": 0.01}, 0.1)
    tuned = desk.tuned_rules(seed=0)
    assert 1 < tuned["whalley_wilmott"] < 20
    band = desk.model.rules["whalley_wilmott"].policy

    def headline(policy, rules):
        return assess_desk(desk, [policy], rules, 4_000, 10_000, 0.95)["headline"]

    assert (
        headline(band(tuned["whalley_wilmott"]), tuned)
        == "Not distinguishable from whalley_wilmott in CVaR"
    )
    assert headline(band(300), tuned) == "Worse than whalley_wilmott in CVaR"
    assert headline(band(5), tuned | {"whalley_wilmott": 300}) == "Better than every rule in CVaR"
