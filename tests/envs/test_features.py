import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, Features, latest_observation
from tests.envs.samples import bars_from, random_walk

BARS = random_walk().assign(mood=np.random.default_rng(5).normal(50, 20, 300))
FITTED = Features.fit(BARS[:150], ["mood"])


def episode(bars, name="FoxTrading-v0", **settings):
    """Each observation and its info, under fixed random actions."""
    env = gym.make(f"fox_envs:{name}", bars=bars, **settings)
    env.action_space.seed(0)
    seen, over = [env.reset(seed=0)], False
    while not over:
        observation, _, _, over, info = env.step(env.action_space.sample())
        assert observation in env.observation_space
        seen.append((observation, info))
    return np.array([observation for observation, _ in seen]), [info for _, info in seen]


@pytest.mark.parametrize("name", ["FoxTrading-v0", "FoxBracketTrading-v0"])
@pytest.mark.parametrize("features", [None, FITTED], ids=["default", "fitted"])
@pytest.mark.parametrize("t", [0, 70])
def test_changing_every_bar_after_t_leaves_observations_up_to_t_unchanged(name, features, t):
    changed = pd.concat([BARS[: t + 1], random_walk(seed=9).assign(mood=7.0)[t + 1 : 100]])
    one, other = (episode(bars, name, features=features)[0] for bars in (BARS[:100], changed))
    np.testing.assert_array_equal(one[: t + 1], other[: t + 1])
    assert (one[t + 1] != other[t + 1]).any()


def test_the_default_features_ignore_the_units_of_price_and_volume():
    rescaled = BARS.iloc[:, :5] * ([1e-7] * 4 + [1e5])
    values = Features().transform(BARS)
    np.testing.assert_allclose(Features().transform(rescaled), values, atol=1e-5)
    assert (values[65:].std(axis=0) > 0.03).all()


def test_the_features_equal_their_definitions():
    returns = np.log(BARS["close"]).diff()
    volatility = (returns**2).rolling(64).mean() ** 0.5
    expected = [returns.shift(lag) / volatility for lag in range(3)]
    expected += [returns.rolling(n).sum() / n**0.5 / volatility for n in (4, 16, 64)]
    expected += [
        3 * ((returns**2).rolling(16).mean() ** 0.5 / volatility - 1),
        2 * (BARS["close"] - BARS["low"]) / (BARS["high"] - BARS["low"]) - 1,
        3 * np.log((1 + BARS["volume"] / BARS["volume"].rolling(64).mean()) / 2),
        np.log(volatility / 0.01),
    ]
    np.testing.assert_allclose(
        Features().transform(BARS)[64:], np.array(expected).T[64:], atol=1e-5
    )


def test_flat_prices_and_no_volume_give_zeros():
    bars = bars_from(*[5] * 80).assign(volume=0.0, constant=0.1)
    assert np.abs(Features.fit(bars, ["constant"]).transform(bars)).max() < 1e-12


def test_fitting_standardises_by_the_training_period_and_a_missing_value_is_its_mean():
    training = BARS["mood"][64:150]
    holed = BARS.assign(mood=BARS["mood"].where(BARS.index != BARS.index[200]))
    expected = ((holed["mood"] - training.mean()) / training.std(ddof=0)).fillna(0)
    assert FITTED.names[-1] == "mood"
    np.testing.assert_allclose(FITTED.transform(holed)[:, -1], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["FoxTrading-v0", "FoxBracketTrading-v0"])
def test_the_latest_observation_is_exactly_what_the_env_showed(name):
    observations, infos = episode(BARS, name, features=FITTED)
    for t in range(64, 300, 47):
        trade = infos[t]["trade_return"] if "Bracket" in name else None
        for bars in (BARS[: t + 1], BARS[t + 1 - FITTED.bars_needed : t + 1]):
            latest = latest_observation(bars, FITTED, infos[t]["position"], trade)
            np.testing.assert_array_equal(latest, observations[t], strict=True)
    with pytest.raises(BarsError, match="latest 65 bars"):
        latest_observation(BARS[:64], FITTED, 0)


CLOSE = BARS["close"]
LEAKS = {
    "next return": CLOSE.pct_change().shift(-1),
    "next direction": (CLOSE.shift(-1) > CLOSE).astype(int),
    "next close": CLOSE.shift(-1),
    "next week's loss": -CLOSE.pct_change(5).shift(-5),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_column_that_knows_the_future_gets_a_warning_by_name(name):
    bars = BARS.assign(**{name: LEAKS[name]})
    with pytest.warns(BarsWarning, match=f"{name}.* seems to know the future"):
        Features.fit(bars, [name, "mood"])
    with pytest.warns(BarsWarning, match=name):
        gym.make("fox_envs:FoxTrading-v0", bars=bars)


@pytest.mark.parametrize("count", [5, 30, 300])
def test_honest_columns_get_no_warning(count):
    for seed in range(3):
        bars = random_walk(count, seed)
        close = bars["close"]
        honest = {"past": close.pct_change(), "mean": close.expanding().mean(), "n": range(count)}
        assert Features.fit(bars.assign(**honest), list(honest)).columns == tuple(honest)


def test_a_column_that_is_absent_empty_or_unscaled_is_named():
    with pytest.raises(BarsError, match="'mood'"):
        gym.make("fox_envs:FoxTrading-v0", bars=BARS.drop(columns="mood"), features=FITTED)
    with pytest.raises(BarsError, match="'mood' has no values"):
        Features.fit(BARS.assign(mood=np.nan), ["mood"])
    with pytest.warns(BarsWarning, match="'mood' is often clipped"):
        Features(["mood"]).transform(BARS)


def test_features_survive_a_save_and_leave_no_other_file(tmp_path):
    FITTED.save(tmp_path / "features.json")
    assert Features.load(tmp_path / "features.json") == FITTED
    assert [path.name for path in tmp_path.iterdir()] == ["features.json"]


def test_version_1_loads_and_a_newer_or_damaged_file_is_refused(tmp_path):
    path = tmp_path / "features.json"
    saved = {"version": 1, "columns": ["mood"], "lookback": 32, "means": [0, 50], "scales": [1, 20]}
    path.write_text(json.dumps(saved))
    assert Features.load(path).transform(BARS)[0, -1] == np.float32(
        (BARS["mood"].iloc[0] - 50) / 20
    )
    path.write_text(json.dumps(saved | {"version": 4}))
    with pytest.raises(ValueError, match="upgrade"):
        Features.load(path)
    for text in (
        "{",
        "[]",
        json.dumps(saved | {"scales": [1, 0]}),
        json.dumps(saved | {"means": []}),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match="damaged"):
            Features.load(path)
