from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fox_agent import plots
from fox_agent.errors import Refusal
from fox_agent.experiment import Run, compare, search, train
from tests.cli.checkpoints import same, weights
from tests.cli.conftest import run_command
from tests.envs.desks.playing import EXECUTION, HEDGING, MARKET_MAKING, bars_with_volume
from tests.experiment.conftest import TINY

QUICK = TINY | {"episodes": 400, "progress": False}
BARS = bars_with_volume(1_000)
TERMS = {"bars": BARS, "steps": 4}


@pytest.fixture(autouse=True, scope="module")
def few_episodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fox_agent.evaluation.desks._TUNING_EPISODES", 200)
        yield


@pytest.fixture(scope="module")
def hedged(tmp_path_factory):
    return train(
        HEDGING, env_kwargs=TERMS, seeds=2, out=tmp_path_factory.mktemp("desk") / "run", **QUICK
    )


def test_a_run_on_bars_is_tested_on_every_later_window_beside_the_rules(hedged):
    desk = hedged.metrics["desk"]
    assert desk["test"] == {
        "first": BARS.index[800].isoformat(),
        "last": BARS.index[-1].isoformat(),
    }
    assert (desk["episodes"], desk["independent_episodes"]) == (197, 49)
    assert list(desk["rules"]) == ["no_hedge", "delta", "whalley_wilmott"]
    assert desk["agent"]["cvar"] == pytest.approx(
        np.mean([s["cvar"] for s in hedged.metrics["seeds"]])
    )
    for rule in desk["rules"].values():
        for name, difference in rule["difference"].items():
            assert difference["estimate"] == pytest.approx(desk["agent"][name] - rule[name])
            assert difference["low"] < difference["estimate"] < difference["high"]
    assert (hedged.settings["cvar"], hedged.settings["gamma"]) == (0.1, 1)
    assert desk["headline"] in repr(hedged)
    assert desk["headline"] in hedged.report.read_text()
    assert [len(plots.profits(hedged).axes), len(plots.policy(hedged).axes[0].lines)] == [1, 4]


@pytest.mark.parametrize("env_id", [HEDGING, EXECUTION])
def test_no_test_bar_reaches_the_agent_or_a_rules_parameter(env_id):
    changed = BARS.copy()
    changed.iloc[800:] *= np.random.default_rng(0).uniform(0.95, 1.05, (200, 1))
    runs = [train(env_id, env_kwargs=TERMS | {"bars": bars}, **QUICK) for bars in (BARS, changed)]
    assert same(*(weights(run.path) for run in runs))
    first, second = ([*run.metrics["desk"]["rules"].values()][-1] for run in runs)
    assert first["value"] == second["value"]
    assert first["mean"] != second["mean"]


def test_the_run_keeps_its_bars_for_resuming_workers_and_later_tests(hedged):
    BARS.to_csv("prices.csv")
    made = train(HEDGING, env_kwargs=TERMS | {"bars": "prices.csv"}, out="run", **QUICK)
    Path("prices.csv").unlink()
    with ThreadPoolExecutor(1) as pool:
        made = train(resume="run", seeds=2, executor=pool, progress=False)
    assert made.metrics["seeds"] == [pytest.approx(row) for row in hedged.metrics["seeds"]]
    assert made.agent().evaluate(episodes=3).shape == (3,)

    dearer = made.evaluate(env_kwargs={"fee": 0.02}).metrics["desk"]
    assert dearer["test"] == made.metrics["desk"]["test"]
    assert dearer["rules"]["delta"]["mean"] < made.metrics["desk"]["rules"]["delta"]["mean"]
    assert dearer["trials"] == made.metrics["desk"]["trials"] + 1
    assert dearer["confidence"] > made.metrics["desk"]["confidence"]
    longer = made.evaluate(env_kwargs={"bars": bars_with_volume(1_100)}).metrics["desk"]
    assert longer["episodes"] == 297
    for earlier in ({"env_kwargs": {"bars": BARS[:700]}}, {"test_start": str(BARS.index[700])}):
        with pytest.raises(ValueError, match="test it on later ones"):
            made.evaluate(**earlier)


def test_a_resumed_run_refuses_other_bars(hedged):
    with pytest.raises(ValueError, match="started on other bars"):
        train(resume=hedged.path, env_kwargs=TERMS | {"bars": BARS * 2})


def test_the_command_scores_market_making_exactly():
    flags = " ".join(f"--{name} {value}" for name, value in TINY.items())
    outcome = run_command(
        "train",
        MARKET_MAKING,
        flags,
        "--env-kwargs steps=10 arrivals=10 penalty=2 --episodes 20000 --out run",
    )
    metrics = Run.open("run").metrics
    exact, rule = metrics["desk"]["exact"], metrics["desk"]["rules"]["symmetric"]
    share = (exact["agent"] - exact["rules"]["symmetric"]) / (
        exact["optimum"] - exact["rules"]["symmetric"]
    )
    assert f"{share:.0%} of the way from symmetric to the optimum." in outcome.out
    assert rule["reward"] == pytest.approx(exact["rules"]["symmetric"], rel=0.05)  # not denoised
    assert rule["reward"] < rule["mean"]
    assert metrics["calibration"] is None


def test_the_scalar_head_and_a_search_work_at_a_desk():
    scalar = train(HEDGING, env_kwargs={"steps": 3, "penalty": 1.0}, head="scalar", **QUICK)
    assert (scalar.settings["cvar"], scalar.metrics["desk"]["objective"]) == (None, "mean")
    assert search(HEDGING, {"n_steps": [1, 2]}, env_kwargs=TERMS, **QUICK).winner["n_steps"] in (
        1,
        2,
    )


def test_too_few_windows_give_no_interval_and_no_verdict():
    desk = train(HEDGING, env_kwargs={"bars": BARS}, **QUICK).metrics["desk"]
    assert desk["headline"].startswith("Not distinguishable")
    assert desk["rules"]["no_hedge"]["difference"]["cvar"]["low"] is None


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        (HEDGING, {"env_kwargs": {"fee": 1}}, "fee must be"),
        (HEDGING, {"env_kwargs": {"bars": "absent.csv"}}, "no price file"),
        (HEDGING, {"env_kwargs": {"bars": BARS[:100]}}, "usable bars for 21 steps"),
        (HEDGING, {"test_fraction": 0.5}, "applies to price files"),
        (HEDGING, {"fee": 0.01}, "Give an env's options by env_kwargs"),
        (MARKET_MAKING, {"env_kwargs": {"bars": BARS}}, "no setting 'bars'"),
        ("CartPole-v1", {"env_kwargs": {"bars": BARS}}, "only a desk takes bars"),
    ],
)
def test_bad_terms_are_refused_before_a_folder_is_made(env_id, settings, message):
    with pytest.raises((Refusal, ValueError), match=message):
        train(env_id, **settings, **QUICK)
    assert not list(Path().iterdir())


def test_compare_takes_a_desks_rules():
    rules = {n: lambda env, seed, n=n: env.unwrapped.baselines[n] for n in ("twap", "vwap")}
    options = {"seeds": 1, "episodes": 2, "evaluations": 1, "jobs": 1, "progress": False}
    assert compare(rules, EXECUTION, **options).scores["score"].nunique() == 2
