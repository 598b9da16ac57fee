"""The pair features."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from benchmarks.shared import pair_series
from fox_envs import BarsError, with_peers

NAMES = ["peer_distance", "peer_distance_short", "peer_correlation"]
ASSETS = pair_series.make(0, 900, others=3)


def test_the_legs_of_a_pair_find_each_other_and_follow_their_spread():
    found = {name: bars[300:] for name, bars in with_peers(ASSETS).items()}
    np.testing.assert_allclose(found["a"][NAMES], found["b"][NAMES] * [-1, -1, 1], atol=1e-9)
    spread = np.log(found["a"]["close"] / found["b"]["close"])
    assert found["a"]["peer_distance"].corr(spread) > 0.75
    assert found["a"]["peer_correlation"].min() > found["other_0"]["peer_correlation"].max()


def test_they_depend_on_the_last_257_bars_alone():
    whole = with_peers(ASSETS)
    latest = with_peers({name: bars[343:600] for name, bars in ASSETS.items()})
    for name, bars in latest.items():
        np.testing.assert_allclose(bars[NAMES].iloc[-1], whole[name][NAMES].iloc[599], atol=1e-9)


def test_an_asset_that_is_new_gone_or_still_is_no_peer():
    still = ASSETS["other_0"].copy()
    still.loc[still.index[100] :, "close"] = still["close"].iloc[100]
    found = with_peers({"a": ASSETS["a"], "b": ASSETS["b"][400:600], "still": still})
    has_peer = found["a"]["peer_correlation"].to_numpy()[380:] > 0
    np.testing.assert_array_equal(np.flatnonzero(has_peer) + 380, np.arange(432, 600))
    assert np.isfinite(pd.concat(found)[NAMES]).all(axis=None)


def test_the_env_observes_them_on_request():
    plain, paired = (
        gym.make("fox_envs:FoxPortfolio-v0", bars=ASSETS, peers=peers).unwrapped.feature_names
        for peers in (False, True)
    )
    assert [name for name in paired if name not in plain] == NAMES


def test_a_column_of_the_same_name_is_not_overwritten():
    with pytest.raises(BarsError, match="'peer_distance' is taken"):
        with_peers({name: bars.assign(peer_distance=1.0) for name, bars in ASSETS.items()})
