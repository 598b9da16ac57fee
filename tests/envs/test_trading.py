import subprocess
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, run_actions
from tests.envs.samples import bars_from, random_walk

BARS = random_walk()


def make(bars=BARS, name="FoxTrading-v0", **settings):
    return gym.make(f"fox_envs:{name}", bars=bars, **settings)


def test_importing_the_envs_does_not_import_torch():
    code = "import sys, fox_envs; assert not {'torch', 'matplotlib', 'arch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_two_bars_give_one_step_from_the_first_close():
    bars = bars_from(100, (100, 110))
    env = make(bars, positions=(-1, 0, 1), fee=0.0, initial_capital=10_000.0, episode_length=None)
    _, info = env.reset(seed=0)
    assert (info["time"], info["equity"], info["position"]) == (bars.index[0], 10_000, 0)
    _, _, terminated, truncated, info = env.step(2)
    assert (info["time"], info["equity"], info["position"]) == (bars.index[1], 11_000, 1)
    assert (terminated, truncated) == (False, True)


def test_the_same_seed_gives_the_same_start_and_nothing_is_left_of_the_last_episode():
    env = make(name="FoxBracketTrading-v0", episode_length=20, reward="shaped")
    first, info = env.reset(seed=1)
    one = run_actions(env, [(2, 2, 2, 2)] * 7, seed=1)
    again, info_again = env.reset(seed=1)
    np.testing.assert_array_equal(first, again)
    assert info == info_again
    pd.testing.assert_frame_equal(run_actions(env, [(2, 2, 2, 2)] * 7, seed=1), one)
    assert env.reset(seed=2)[1]["time"] != info["time"]


def test_random_starts_cover_every_series_and_no_episode_crosses_between_them():
    series = [BARS[:9], random_walk(7, seed=1, start="2010-01-01", price=3.0)]
    env, starts = make(series, episode_length=4, start=1), set()
    for seed in range(60):
        steps = run_actions(env, [2] * 9, seed=seed)
        which = steps["series"].iloc[0]
        first = series[which].index.get_loc(steps.index[0])
        assert steps["price"].tolist() == series[which]["close"].iloc[first : first + 4].tolist()
        starts.add((which, first - 1))
    assert starts == {(0, 1), (0, 2), (0, 3), (0, 4), (1, 1), (1, 2)}
    assert env.reset(options={"series": 1, "start": 3})[1]["time"] == series[1].index[3]


def test_an_episode_longer_than_the_series_runs_all_of_it():
    assert len(run_actions(make(BARS[:10], episode_length=500), [1] * 500)) == 9


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_start_can_be_a_position_or_a_time(zone):
    bars = BARS.tz_localize(zone)
    for start in (200, bars.index[200], "2024-06-06 12:00"):
        steps = run_actions(make(bars, start=start), [1] * 300)
        assert list(steps.index) == list(bars.index[201:])


def test_a_file_or_an_untidy_frame_trades_like_the_clean_bars(tmp_path):
    BARS[::-1].to_csv(tmp_path / "prices.csv")
    expected = run_actions(make(), [2, 0] * 20)
    for source in (tmp_path / "prices.csv", BARS[::-1].rename(columns=str.title)):
        pd.testing.assert_frame_equal(run_actions(make(source), [2, 0] * 20), expected)


def test_a_missing_close_is_dropped_and_never_filled():
    bars = bars_from(100, 100, 105, 110)
    bars.loc[bars.index[2], "close"] = np.nan
    with pytest.warns(BarsWarning, match="missing price"):
        steps = run_actions(make(bars, fee=0), [2] * 3)
    assert steps["price"].tolist() == [100, 110]
    assert np.isfinite(steps["reward"]).all()


def test_the_reward_can_be_a_function_of_info():
    steps = run_actions(make(reward=lambda info: info["log_return"] - info["turnover"]), [2, 2, 0])
    assert steps["reward"].tolist() == (steps["log_return"] - steps["turnover"]).tolist()
    for bad in (np.nan, None):
        with pytest.raises(ValueError, match=r"reward function.*2023-11-21"):
            run_actions(make(reward=lambda info, bad=bad: bad), [2])


def test_flat_actions_number_the_branches_in_order():
    name, actions = "FoxBracketTrading-v0", np.random.default_rng(0).integers(3, size=(50, 4))
    flat = run_actions(make(name=name, flat_actions=True), actions @ [27, 9, 3, 1])
    pd.testing.assert_frame_equal(flat, run_actions(make(name=name), actions))


def test_rendering_draws_the_episode():
    env = make(render_mode="rgb_array")
    env.reset()
    before = env.render()
    run_actions(env, [2] * 10)
    after = env.render()
    assert (after.shape, after.dtype) == ((400, 640, 3), np.uint8)

    def greenish(picture):
        red, green, blue = picture.astype(int).transpose(2, 0, 1)
        return ((green > red + 10) & (green > blue + 10)).mean()

    assert greenish(before) == 0 < 0.2 < greenish(after)


@pytest.mark.parametrize(
    "settings",
    [
        *({"fee": -1e-4}, {"fee": 5}, {"spread": "1bp"}, {"slippage": np.nan}, {"borrow_rate": -1}),
        *({"positions": ()}, {"positions": (1, 1)}, {"positions": 1}, {"positions": (0, np.inf)}),
        *({"initial_capital": 0}, {"episode_length": 0}, {"episode_length": 2.5}, {"bars": None}),
        *(
            {"reward": "sharpe"},
            {"features": ["rsi"]},
            {"start": 299},
            {"start": "soon"},
            {"fees": 0},
        ),
        *({"sizes": (0,)}, {"stop_losses": (-0.1,)}, {"directions": (2,)}, {"take_profits": ()}),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(settings):
    (setting,) = settings
    is_bracket = setting in ("sizes", "stop_losses", "directions", "take_profits")
    with pytest.raises((ValueError, TypeError), match=rf"^[^(]*(\(\).*)?{setting}"):
        make(name="FoxBracketTrading-v0" if is_bracket else "FoxTrading-v0", **settings)


def test_one_bar_is_too_few():
    with pytest.raises(BarsError, match="at least 2 bars"):
        make(BARS[:1])


@pytest.mark.parametrize("action", [-1, 3, 1.5, "buy", None, [1, 2]])
def test_a_bad_action_is_refused_and_changes_nothing(action):
    env = make().unwrapped
    env.reset(seed=0)
    before = env.state_dict()
    with pytest.raises(ValueError, match="index"):
        env.step(action)
    assert env.state_dict() == before


@pytest.mark.parametrize("action", [(0, 0, 0), (0, 0, 0, 3), (0, -1, 0, 0), (0.0,) * 4, 0, None])
def test_a_bad_bracket_action_is_refused(action):
    env = make(name="FoxBracketTrading-v0").unwrapped
    env.reset(seed=0)
    for form in (action, np.array(action)):
        with pytest.raises(ValueError, match="is not in MultiDiscrete"):
            env.step(form)


@pytest.mark.parametrize(
    ("zone", "start", "first"),
    [
        ("America/Sao_Paulo", "2018-11-04", "2018-11-05"),  # That midnight did not exist.
        ("America/Havana", "2018-11-04", "2018-11-05"),  # That one came twice.
        ("Australia/Sydney", "2018-11-01", "2018-11-01"),
    ],
)
def test_a_start_is_read_on_the_bars_own_clock(zone, start, first):
    bars = random_walk(10).set_axis(pd.bdate_range("2018-10-29", periods=10).tz_localize(zone))
    time = gym.make("fox_envs:FoxTrading-v0", bars=bars, start=start).reset()[1]["time"]
    assert str(time).startswith(f"{first} 00:00")
