"""A message's advice is taken from the message itself, and followed."""

import ast

import gymnasium as gym
import pytest

from fox_envs import BarsError, Option, load_bars
from tests.envs.prices.writing import DAILY, HEADER, HOURLY, ROW, assert_same, lines, load
from tests.envs.samples import random_walk

MARCH = random_walk(10, start="2024-03-01")
NO_VOLUME = DAILY.assign(volume=0.0)
BARE = ROW.removesuffix(",{v}")
REPEATED_HOUR = random_walk(9, freq="h", start="2023-11-05 03:00").tz_localize("UTC")
REPEATED_HOUR = REPEATED_HOUR.tz_convert("America/New_York")
TIMED = "{t:%F %T},{o},{h},{l},{c},{v}"
# The file, what goes where the advice leaves a blank, and the bars that following it must give.
CASES = {
    "day first": (lines(HEADER, ROW.replace("%Y-%m-%d", "%d/%m/%Y"), MARCH), [], MARCH),
    "month first, with dots": (
        lines(HEADER, ROW.replace("%Y-%m-%d", "%m.%d.%Y"), MARCH),
        [],
        MARCH,
    ),
    "swapped": (lines("Date,Open,Low,High,Close,Volume"), [], DAILY),
    "twins": (lines(HEADER + ",Open,Close", ROW + ",{a},{a}"), [], DAILY),
    "no opens": (lines(HEADER, ROW.replace("{o}", "0")), [], DAILY.assign(open=DAILY["close"])),
    "no closes": (lines(HEADER + ",Fix", ROW.replace("{c}", "0") + ",{c}"), [6], DAILY),
    "a close in words": (lines(HEADER + ",Fix", ROW.replace("{c}", "x") + ",{c}"), [6], DAILY),
    "signed volume": (lines(HEADER, BARE + ",-{v}"), [], NO_VOLUME),
    "a volume in words": (lines(HEADER, BARE + ",thin"), [], NO_VOLUME),
    "a misspelt volume": (lines(HEADER + "n2"), [], DAILY),
    "two prices": (
        lines("Date,Open,Close,Volume", "{t},{o},{c},{v}"),
        [2, 2],
        DAILY.assign(high=DAILY["close"], low=DAILY["close"]),
    ),
    "the time of day elsewhere": (
        lines(HEADER + ",slot", ROW + ",{t:%H%M}", HOURLY),
        [0, 6],
        HOURLY,
    ),
    "the clocks go back": (lines(HEADER, TIMED, REPEATED_HOUR), [], REPEATED_HOUR),
    "two symbols": (
        lines(HEADER + ",x", ROW + ",AAA") + lines("", ROW + ",BBB", 2 * DAILY),
        ["BBB"],
        2 * DAILY,
    ),
    "too large": (lines(), [10**6], DAILY),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_option_that_a_message_names_resolves_it(name):
    text, blanks, expected = CASES[name]
    with pytest.raises(Exception, match="=") as caught:
        load(text, **({"max_bytes": 100} if name == "too large" else {}))
    option = next(part for part in caught.value.parts if isinstance(part, Option))
    value = (option.value or "...").replace("...", "%r") % tuple(blanks)
    bars = load(text, **{option.name: ast.literal_eval(value)}, on_note=lambda note: None)
    assert_same(bars, expected)


def test_a_decimal_mark_is_offered_only_where_it_would_read_the_cell():
    text = lines(HEADER.replace(",", ";"), "{t};{o:de};{h:de};{l:de};{c:de};{v}")
    with pytest.raises(BarsError, match='decimal=","'):
        load(text, decimal=".")
    with pytest.raises(BarsError, match=r"out of extra=$"):
        load(lines(HEADER + ",note", ROW + ",hello"), extra=["note"])


def test_an_env_says_that_the_options_are_the_loaders(tmp_path):
    path = tmp_path / "prices.csv"
    path.write_text("\n".join(CASES["day first"][0]))
    with pytest.raises(BarsError, match=r"dayfirst=True.*fox_envs.load_bars.*loading="):
        gym.make("fox_envs:FoxTrading-v0", bars=path)
    assert_same(load_bars(path, dayfirst=True), MARCH)
    env = gym.make("fox_envs:FoxTrading-v0", bars=path, loading={"dayfirst": True}, start=1)
    assert env.reset()[1]["time"] == MARCH.index[1]


@pytest.mark.parametrize("name", ["FoxTrading-v0", "FoxBracketTrading-v0"])
def test_the_loaders_options_reach_each_series_of_a_vector_env(name):
    loading = {"resample": "1W", "timezone": "Asia/Tokyo"}
    envs = gym.make_vec(f"fox_envs:{name}", 2, bars=[DAILY, DAILY], loading=loading)
    first_week = DAILY.loc["2023-11-26", "close"]
    for series in (0, 1):
        assert list(envs.reset(options={"series": series})[1]["price"]) == [first_week] * 2
    with pytest.raises(ValueError, match=r"loading must be.*resample.*'rule'"):
        gym.make(f"fox_envs:{name}", bars=DAILY, loading={"rule": "1W"})
