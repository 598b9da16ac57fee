"""One account for several assets: its ledger, its env, and the tables that hold them."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest

from fox_envs import (
    BarsError,
    BarsWarning,
    Ledger,
    PortfolioEnv,
    PortfolioLedger,
    load_assets,
    load_bars,
    with_standing,
)
from tests.envs.samples import random_walk
from tests.envs.test_instruments import KEYS, assert_exactly, backtest, level, rough_bars

ALL = (*KEYS, "profit")


def shared(assets, targets, session=None, funding=None, **terms):
    ledger = PortfolioLedger(assets, session=session, funding=funding)
    return ledger.settle(10_000, np.r_[np.zeros_like(targets[:1]), targets], keys=ALL, **terms)


def ragged(count=150):
    """One asset lists late, one skips days, and one ends early."""
    whole = [random_walk(count, seed=seed) for seed in range(4)]
    parts = whole[0], whole[1][40:], whole[2].drop(whole[2].index[5::7]), whole[3][:-20]
    return dict(zip(("all", "late", "holes", "gone"), parts, strict=True))


def test_weights_are_shares_of_what_is_left_after_all_the_costs():
    assets = {"a": level(100, 100, 110, 110), "b": level(50, 50, 45, 45)}
    record = shared(assets, np.array([[0.6, -0.4], [0.6, -0.4], [0.6, 0]]), cost_rate=0.01)
    left = 10_000 / 1.01
    marked = 1.1 * left
    assert_exactly(record["equity"][1:, 0], [left, marked, marked - 0.01 * 0.36 * left])
    assert_exactly(record["units"][-1, 1:], [0.006 * left, 0])  # The unchanged one has drifted.
    assert_exactly(record["profit"][-1, 1:], [0.054 * left, (0.04 - 0.004 - 0.0036) * left])


@pytest.mark.parametrize(
    ("limits", "weights"),
    [
        ({"max_gross": 1}, [0.5, 0.25, -0.25]),
        ({"max_net": 0.25}, [0.5, 0.25, -0.5]),
        ({"max_net": 0, "max_gross": 0.6}, [0.2, 0.1, -0.3]),
        ({"max_net": 1, "max_gross": 2}, [1, 0.5, -0.5]),
    ],
)
def test_limits_scale_the_targets(limits, weights):
    record = shared(dict.fromkeys("abc", level(10, 10)), np.array([[1, 0.5, -0.5]]), **limits)
    assert_exactly(record["units"][-1, 1:], 1_000 * np.array(weights))


def test_a_drift_past_a_limit_is_rebalanced():
    assets = {"a": level(100, 100, 100), "b": level(100, 100, 150)}
    record = shared(assets, np.array([[0.5, -0.5]] * 2), max_gross=1.5)
    assert_exactly(record["units"][-1, 1:], [37.5, -25])


def test_one_assets_loss_is_borne_by_the_whole_account():
    assets = {"a": level(100, 100, 100, 100), "b": level(100, 100, 250, 500)}
    record = shared(assets, np.array([[0.5, -0.5]] * 3))
    assert_exactly(record["equity"][:, 0], [10_000, 10_000, 2_500, 0])
    assert_exactly(record["profit"][-1, 1:].sum(), -10_000)


def test_interest_is_on_the_accounts_cash_and_borrowing_on_each_short():
    assets = dict.fromkeys("ab", level(100, 100))
    record = shared(assets, np.array([[0.3, -0.5]]), cash_rate=0.1, borrow_rate=0.2)
    assert_exactly(record["equity"][-1, 0], 10_000 + 0.01 * 7_000 - 0.02 * 5_000)


def random_terms(random):
    choices = {"impact": 0.02, "cash_rate": 0.3, "borrow_rate": 0.4, "cost_rate": 1e-3}
    choices |= {"funding": "rate", "session": {"open": "03:00", "close": "20:00", "flat": True}}
    return {name: value for name, value in choices.items() if random.random() < 0.6}


@pytest.mark.parametrize("seed", range(10))
def test_with_one_asset_held_it_equals_the_single_ledger(seed):
    random = np.random.default_rng(seed)
    bars, terms = rough_bars(random), random_terms(random)
    targets = np.repeat(random.choice([-1, 0, 0.5, 2], 50), 4)[:199]
    both = shared({"held": bars, "idle": rough_bars(random)}, np.c_[targets, 0 * targets], **terms)
    alone = backtest(bars, targets, **terms)
    for key in ("equity", "units", "filled", "fill_cost", "exit_cost"):
        np.testing.assert_allclose(both[key][1:, 1], alone[key], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_everything_adds_up_and_nothing_trades_without_a_bar(seed):
    random = np.random.default_rng(seed)
    assets = {
        n: rough_bars(random)[10 * n :].sample(frac=0.9, random_state=n).sort_index()
        for n in range(4)
    }
    terms = random_terms(random) | ({"max_gross": 1.5, "max_net": 0.5} if seed % 2 else {})
    timeline = PortfolioLedger(assets).timeline
    size = 30 if seed % 4 == 0 else 1
    targets = (
        size * np.repeat(random.uniform(-1, 1, (50, 4)).round(1), 4, axis=0)[: len(timeline) - 1]
    )
    r = shared(assets, targets, **terms)
    legs = {key: values[:, 1:] for key, values in r.items()}
    before = np.r_[np.zeros((1, 4)), legs["units"][:-1]]
    sold = np.where(legs["exit_reason"] > 0, before + legs["filled"], 0)
    trading = sold * legs["exit_price"] - legs["filled"] * legs["fill_price"]
    held = legs["units"] * legs["price"]
    worth = 10_000 + (trading.sum(1) - r["cost"][:, 0] + r["carry"][:, 0]).cumsum() + held.sum(1)
    np.testing.assert_allclose(worth, r["equity"][:, 0], rtol=1e-9, atol=1e-6)
    own = (trading - legs["cost"] + legs["carry"]).cumsum(0) + held
    np.testing.assert_allclose(own, legs["profit"], rtol=1e-9, atol=1e-6)
    has_bar = np.column_stack([timeline.isin(bars.index[1:]) for bars in assets.values()])
    assert legs["filled"].any()
    assert not legs["filled"][~has_bar].any()
    forced = [Ledger.REASONS.index(each) for each in ("liquidation", "delisting")]
    assert not sold[~has_bar & ~np.isin(legs["exit_reason"], forced)].any()


def walk(assets, steps):
    env = PortfolioEnv(assets, max_gross=0.8)
    actions = np.random.default_rng(0).integers(3, size=(steps, 4))
    return np.array([env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)])


@pytest.mark.parametrize("cut", [20, 60, 100])
def test_changing_later_bars_changes_no_earlier_observation(cut):
    assets = ragged()
    time, other = assets["all"].index[cut], {}
    for seed, (name, bars) in enumerate(assets.items(), 9):
        later = random_walk(150, seed=seed)[cut + 1 :: 1 + seed % 2]
        other[name] = pd.concat([bars[:time], later])
    ours, theirs = walk(assets, cut + 5), walk(other, cut + 5)
    np.testing.assert_array_equal(ours[: cut + 1], theirs[: cut + 1])
    assert (ours[cut + 2] != theirs[cut + 2]).any()


def test_the_env_trades_an_equal_share_of_each_listed_asset():
    env = PortfolioEnv(ragged(), fee=0)
    observation, _ = env.reset()
    assert not observation.reshape(4, -1)[1].any()
    observation, reward, _, _, info = env.step([2, 2, 0, 1])
    assert info["position"].tolist() == [0.25, 0, -0.25, 0]
    assert observation.reshape(4, -1)[:, -1].tolist() == [1, 0, -1, 0]
    assert reward == pytest.approx(np.log1p(info["profit"].sum() / 10_000))
    with pytest.raises(ValueError, match="is not in MultiDiscrete"):
        env.step([0, 1, 2, 3])


def test_a_hundred_assets_have_too_many_combinations_to_number():
    env = PortfolioEnv([random_walk(30, seed=seed) for seed in range(100)])
    env.reset()
    assert env.step(np.full(100, 2))[4]["position"].sum() == pytest.approx(1)


def test_cross_sectional_features_cover_the_assets_that_have_a_bar():
    assets = {"up": level(100, 110), "flat": level(100, 100), "down": level(100, 100 / 1.1)}
    assets = {name: bars.assign(value=len(name)) for name, bars in assets.items()}
    found = with_standing(assets | {"gone": assets["up"][:1]}, ["value"])
    last = pd.DataFrame({name: found[name].iloc[-1] for name in assets})
    assert_exactly(last.loc["standing_return"], [1, 0, -1])
    assert_exactly(last.loc["rank_return"], [1, 0, -1])
    assert_exactly(last.loc["rank_of_value"], [-1, 0.5, 0.5])


def tables(assets):
    long = pd.concat(assets, names=["ticker", "date"]).reset_index()
    yield "long", long
    yield "shuffled", long.sort_values(["date", "ticker"])
    yield "indexed", long.set_index(["date", "ticker"])
    yield "two headers", pd.concat(assets, axis=1, sort=True).swaplevel(axis=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("form", ["long", "shuffled", "indexed", "two headers"])
def test_one_table_of_any_form_gives_each_assets_own_bars(form, as_file, tmp_path):
    assets = {name.upper(): bars for name, bars in ragged().items()}
    source = dict(tables(assets))[form]
    if as_file:
        source.to_csv(source := tmp_path / "all.csv", index=form not in ("long", "shuffled"))
    found = load_assets(source)
    assert found.keys() == assets.keys()
    for name, bars in assets.items():
        assert found[name].index.equals(bars.index)
        np.testing.assert_allclose(found[name], bars)


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        *(["LOW", "C", "V", "T"], ["O", "H", "L", "C"], ["AA", "BB", "CC", "DD"]),
        *(["S1", "S2", "S3", "S4"], ["7203", "6758", "0700", "600519"]),
        ["7203.T", "0700.HK", "600519.SS", "BRK-B"],
    ],
)
def test_a_wide_table_has_closes_whatever_the_tickers_look_like(names, as_file, tmp_path):
    closes = pd.concat([bars["close"] for bars in ragged().values()], axis=1, keys=names, sort=True)
    source = closes.rename_axis("Date")
    if as_file:
        source.to_csv(source := tmp_path / "closes.csv")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = load_assets(source)
    assert [each.category for each in caught] == [BarsWarning]
    assert list(found) == names
    for name in names:
        np.testing.assert_allclose(found[name]["open"], closes[name].dropna())


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize(
    "text",
    [
        "Date;AAA;BBB;Remarks|2024-01-02;36.945;9.5;seen|2024-01-03;37.125;9.75;seen",
        "Date;Symbol;Close|2024-01-02;AAA;36.945|2024-01-02;BBB;9.5|2024-01-03;aaa;37.125|"
        "2024-01-03;BBB;9.75",
    ],
)
def test_the_whole_table_decides_the_decimal_mark_and_which_assets_there_are(text, mark):
    notes, file = [], io.StringIO(text.replace(".", mark).replace("|", "\n"))
    assets = load_assets(file, on_note=notes.append)
    closes = {name: bars["close"].tolist() for name, bars in assets.items()}
    assert closes == {"AAA": [36.945, 37.125], "BBB": [9.5, 9.75]}
    warned = [note.render() for note in notes if note.is_warning]
    assert any("left out column 'Remarks'" in each for each in warned) == ("Remarks" in text)


@pytest.mark.parametrize(
    ("name", "other"),
    [("Nestl\u00e9", "Nestle\u0301"), ("SONY", "\uff33\uff2f\uff2e\uff39"), ("A B", "A\u00a0B")],
)
def test_a_symbol_is_one_asset_however_unicode_spells_it(name, other):
    days = pd.date_range("2024-01-01", periods=4)
    panel = pd.DataFrame(
        {
            "date": days.append(days),
            "symbol": [name, other, name, other, *["ZZZ"] * 4],
            **dict.fromkeys(("open", "high", "low", "close"), np.arange(10.0, 18)),
        }
    )
    assets = load_assets(panel)
    assert list(assets) == [name, "ZZZ"]
    assert assets[name]["close"].tolist() == [10, 11, 12, 13]
    wide = pd.concat({other: assets[name], "ZZZ": assets["ZZZ"]}, axis=1)
    for table in (panel, wide):
        for typed in (name, other):
            assert load_bars(table, symbol=typed)["close"].tolist() == [10, 11, 12, 13]


def test_one_instruments_bars_are_no_portfolio():
    with pytest.raises(BarsError, match="bars of one instrument"):
        load_assets(random_walk(30))
    with pytest.raises(BarsError, match=r"^b: the open on row 1"):
        load_assets({"a": level(1, 2), "b": level(1, -2)})
