"""Dividends and splits count once, whichever way a file records them."""

import numpy as np
import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, Features, TradingEnv, load_assets, load_bars
from fox_envs._prices.assets import as_assets
from fox_envs._prices.load import as_bars
from tests.envs.prices.writing import load
from tests.envs.samples import random_walk

PRICES = ["open", "high", "low", "close"]
TOTAL = random_walk(120)
EX_DATES, SPLIT = [20, 50, 80, 110], 65


def quoted(ratio=1.0, paid=0.02, bars=TOTAL):
    """The raw prices of which `bars` are the total return, with every column a vendor may add."""
    ratios, yields = np.ones(len(bars)), np.zeros(len(bars))
    ratios[SPLIT], yields[EX_DATES] = ratio, paid
    scale, shares = np.cumprod((1 - yields) / ratios), np.cumprod(ratios)
    raw = bars[PRICES].mul(scale / scale[-1], axis=0)
    raw["volume"] = bars["volume"] * shares / shares[-1]
    dividend = (yields * raw["close"].shift()).fillna(0)
    return raw.assign(**{"Adj Close": bars["close"]}, dividend=dividend, split=ratios)


def only(raw, *names):
    return raw[[*TOTAL.columns, *names]]


def assert_total(bars, expected=TOTAL):
    pd.testing.assert_frame_equal(bars[TOTAL.columns], expected, rtol=1e-9)


def stops_run(source, **options):
    load_bars(source, on_note=(notes := []).append, **options)
    return [note.render() for note in notes if note.stops_run]


@pytest.mark.parametrize("ratio", [1, 1.5, 4, 0.1])
@pytest.mark.parametrize("names", [["Adj Close"], ["dividend", "split"], ["Adj Close", "dividend"]])
def test_prices_and_volume_are_adjusted_by_default(ratio, names):
    raw = only(quoted(ratio), *names)
    bars = load(raw[::-1].to_csv().encode())
    pd.testing.assert_frame_equal(bars[PRICES], TOTAL[PRICES], rtol=1e-9)
    if ratio == 1.5:  # Too small for the volume to show whether it was restated.
        bars["volume"] = TOTAL["volume"]
    assert_total(bars)


def test_a_volume_that_the_vendor_has_restated_is_left_alone():
    assert_total(load_bars(quoted(4).assign(volume=TOTAL["volume"])))


def test_false_gives_the_prices_as_written_and_true_demands_an_adjusted_close():
    raw = quoted()
    assert_total(load_bars(raw, adjust=False), only(raw))
    assert load_bars(raw, adjust=True)["close"].tolist() == TOTAL["close"].tolist()
    for lacking in (only(raw, "dividend"), raw.assign(**{"Adj Close": np.nan})):
        with pytest.raises(BarsError, match="adjust=True needs"):
            load_bars(lacking, adjust=True)
    with pytest.raises(ValueError, match="adjust must be True, False or None"):
        load_bars(raw, adjust="no")


def test_every_reader_adjusts_alike():
    raw = quoted(4)
    assert_total(as_bars(raw, []))
    assert TradingEnv(raw).reset(seed=0)[1]["price"] == pytest.approx(
        TradingEnv(TOTAL).reset(seed=0)[1]["price"]
    )
    assets = {"A": raw, "B": quoted(paid=0.03)}
    long = pd.concat(assets, names=["ticker", "date"]).reset_index()
    wide = pd.concat(assets, axis=1)
    for source in (assets, long, long.drop(columns="Adj Close"), wide, wide.swaplevel(axis=1)):
        for bars in as_assets(source, [], None).values():
            assert_total(bars)


@pytest.mark.parametrize("paid", [0.02, 0.0001])
@pytest.mark.parametrize("extra", [True, ["dividend", "split"]])
def test_loading_the_bars_again_pays_nothing_twice(extra, paid):
    raw = only(quoted(4, paid), "dividend", "split")
    once = load_bars(raw, extra=extra)
    assert_total(load_bars(load_bars(once, extra=extra), extra=extra))
    once.attrs = {}
    assert_total(as_bars(once, ["dividend", "split"]))


def test_saved_bars_and_repeated_rows_pay_nothing_twice():
    raw = only(quoted(4), "dividend", "split")
    assert_total(load(load_bars(raw, extra=True).to_csv().encode()))
    with pytest.warns(BarsWarning, match="duplicate"):
        assert_total(load_bars(pd.concat([raw, raw]).sort_index()))


def test_bars_that_were_loaded_as_written_stay_so():
    raw = quoted()
    kept = load_bars(raw, adjust=False, extra=["Adj Close"])
    assert_total(load_bars(kept, extra=["Adj Close"]), only(raw))
    kept.attrs = {}  # as in a stored run, whose columns are all features
    np.testing.assert_array_equal(
        Features.fit(kept, ["Adj Close"]).transform(kept)[:, :10],
        Features.fit(only(raw)).transform(only(raw))[:, :10],
    )


@pytest.mark.parametrize("paid", [0.02, 0.0001])
def test_yfinances_adjusted_prices_are_not_adjusted_again(paid):
    raw = quoted(4, paid)
    actions = {"Dividends": raw["dividend"], "Stock Splits": raw["split"].replace(1, 0)}
    assert_total(load_bars(TOTAL.assign(**actions)))
    assert_total(load_bars(only(raw).assign(**actions)))


def test_dividends_too_small_to_show_are_applied_with_a_warning_that_can_be_answered():
    raw = only(quoted(paid=0.0001), "dividend")
    with pytest.warns(BarsWarning, match="do not show whether"):
        assert_total(load_bars(raw))
    assert_total(load_bars(raw, columns={"dividend": "dividend"}))
    assert_total(load_bars(raw, columns={"dividend": None}), only(raw))


@pytest.mark.parametrize(
    "spelt",
    [
        lambda ratios: 1 / ratios,
        lambda ratios: ratios.where(ratios != 1),
        lambda ratios: ratios.map({4: "4:1"}),
        lambda ratios: 4 / ratios.cumprod(),
    ],
)
def test_a_split_factor_may_be_inverted_sparse_a_ratio_or_cumulative(spelt):
    raw = quoted(4, paid=0)
    assert_total(load_bars(only(raw).assign(splitFactor=spelt(raw["split"]))))


def test_a_dividend_on_a_row_of_its_own_or_on_each_bar_of_its_day_is_paid_once():
    total = random_walk(120, freq="12h")
    raw = only(quoted(bars=total), "dividend")
    by_day = raw["dividend"].groupby(raw.index.normalize()).transform("max")
    assert_total(load_bars(raw.assign(dividend=by_day)), total)
    apart = only(raw).join(raw["dividend"].iloc[EX_DATES].shift(freq="-1h"), how="outer")
    with pytest.warns(BarsWarning, match="missing price"):
        assert_total(load_bars(apart), total)


def test_a_dividend_that_is_filled_forward_is_refused():
    raw = only(quoted(), "dividend")
    with pytest.raises(BarsError, match=r"dividend on most bars.*adjust=False"):
        load_bars(raw.assign(dividend=raw["dividend"].replace(0, np.nan).ffill()))


@pytest.mark.parametrize("hole", [np.nan, 0.0])
@pytest.mark.parametrize("rows", [[0, 1], [19, 20, 21], [SPLIT - 1, SPLIT, SPLIT + 1], [119]])
def test_a_hole_in_the_adjusted_close_loses_no_bar_and_no_payment(hole, rows):
    raw = only(quoted(4), "Adj Close").copy()
    raw.iloc[rows, -1] = hole
    with pytest.warns(BarsWarning, match=f"no price on {len(rows)} bar"):
        assert_total(load_bars(raw))


def test_two_downloads_that_disagree_on_the_adjusted_close_are_refused():
    raw = only(quoted(), "Adj Close")
    earlier = raw[:70].assign(**{"Adj Close": raw["Adj Close"] / 0.98**2})
    with pytest.raises(BarsError, match="two values at 2024-01-19"):
        load_bars(pd.concat([earlier, raw[60:]]))


@pytest.mark.parametrize(
    ("ratio", "name"), [(2, "2-for-1"), (7, "7-for-1"), (20, "20-for-1"), (0.1, "1-for-10")]
)
def test_a_gap_that_matches_a_split_stops_a_run_until_an_option_resolves_it(ratio, name):
    raw, day = only(quoted(ratio, paid=0)), "2024-01-24"
    (message,) = stops_run(raw)
    assert f"{name} split" in message
    assert f'splits={{"{day}": {ratio}}}' in message
    assert stops_run(raw, resample="1W") == [message]
    for splits in ({day: ratio}, {pd.Timestamp(day): ratio}, "auto"):
        pd.testing.assert_frame_equal(load_bars(raw, splits=splits)[PRICES], TOTAL[PRICES])
        assert_total(load_bars(TOTAL, splits=splits))
    real = load_bars(raw, splits={day: 1})
    assert_total(load_bars(real[10:]), raw[10:])
    with pytest.warns(BarsWarning, match=f"unadjusted {name} split"):
        assert not stops_run(load_bars(raw, adjust=False))


def test_a_split_is_matched_though_the_price_also_moved():
    assert "2-for-1" in stops_run(only(quoted(2 * 1.04, paid=0)))[0]
    assert "20-for-1" in stops_run(only(quoted(20 * 1.04, paid=0)))[0]


@pytest.mark.parametrize("fall", [1 / 3, 0.4, 0.45, 0.58, 0.6, 0.7, -1.4])
def test_a_crash_that_matches_no_split_only_warns(fall):
    raw = only(quoted(1 / (1 - fall), paid=0))
    assert not stops_run(raw)
    with pytest.warns(BarsWarning, match="split or a bad value"):
        assert_total(load_bars(raw), raw)


def test_a_halving_is_no_split_within_a_bar_in_a_contract_or_in_a_penny_stock():
    raw = only(quoted(2, paid=0)).copy()
    assert not stops_run(raw, negative_prices=True)
    raw.iloc[SPLIT, :2] *= 2
    assert not stops_run(raw)
    ticks = np.random.default_rng(0).choice([0.01, 0.02], len(TOTAL))
    assert not stops_run(TOTAL.assign(**dict.fromkeys(PRICES, ticks)))


def test_an_adjusted_close_vouches_for_a_gap_unless_it_is_a_copy_of_the_close():
    crashed = only(quoted(2, paid=0))
    assert not stops_run(load_bars(only(quoted(bars=crashed), "Adj Close")))
    assert stops_run(crashed.assign(**{"Adj Close": crashed["close"]}))


def test_a_stated_split_adjusts_only_the_asset_that_gaps_by_it():
    assets = {"A": only(quoted(4, paid=0)), "B": TOTAL}
    for bars in load_assets(assets, splits={"2024-01-24": 4}).values():
        assert_total(bars)


@pytest.mark.parametrize("splits", ["all", [2], {"soon": 2}, {"2024-01-24": 0}, {"": 2}])
def test_unsound_splits_are_refused(splits):
    with pytest.raises(ValueError, match="splits must be"):
        load_bars(TOTAL, splits=splits)


@pytest.mark.parametrize(
    "name", ["Adjusted", "closeadj", "AdjustmentClose", "Adjusted Price", "adj_price"]
)
def test_an_adjusted_close_has_many_names_and_is_no_feature(name):
    raw = only(quoted(4), "Adj Close", "dividend").rename(columns={"Adj Close": name})
    bars = load(raw.to_csv().encode(), extra=True)
    assert_total(bars)
    assert name not in bars


def test_quantmods_columns_are_adjusted_alone_and_side_by_side():
    raw = only(quoted(), "Adj Close").set_axis([*TOTAL.columns.str.title(), "Adjusted"], axis=1)
    assert_total(load_bars(raw.add_prefix("HYG.")))
    both = raw.add_prefix("HYG.").join(raw.add_prefix("LOW."))
    for bars in map(load_assets(both).get, ["hyg", "low"]):
        assert_total(bars)
    with pytest.warns(BarsWarning, match="only price"):
        closes = load_bars(both[["HYG.Close", "HYG.Adjusted"]])["close"]
    np.testing.assert_allclose(closes, TOTAL["close"])


@pytest.mark.parametrize("cells", [True, "yes", np.linspace(0.9, 1, 120)])
def test_a_flag_or_a_factor_named_adjusted_is_no_price(cells):
    with pytest.warns(BarsWarning, match="'Adjusted' does not follow the close"):
        assert_total(load_bars(TOTAL.assign(Adjusted=cells)))


@pytest.mark.parametrize("others", [[], ["dividend", "split"]])
@pytest.mark.parametrize("ratio", [1, 4, 0.1])
@pytest.mark.parametrize(
    "spelt", [lambda f: f, lambda f: 7 * f, lambda f: 1 / f, lambda f: (f.shift() / f).fillna(1)]
)
def test_an_adjustment_factor_counts_once(spelt, ratio, others):
    raw = quoted(ratio)
    raw = only(raw, *others).assign(adj_factor=spelt(raw["Adj Close"] / raw["close"]))
    assert_total(load(raw[::-1].to_csv().encode()))
    assert_total(load_bars(load_bars(raw, extra=["adj_factor"])))
    assert "adj_factor" not in load_bars(raw, extra=True)


def test_a_factor_of_splits_alone_leaves_the_dividends_to_their_column():
    raw = quoted(4)
    assert_total(load_bars(only(raw, "dividend").assign(AdjustmentFactor=1 / raw["split"])))


@pytest.mark.parametrize("ratio", [1, 4])
def test_a_factor_beside_adjusted_prices_is_named_and_not_applied(ratio):
    raw = quoted(ratio)
    frame = TOTAL.assign(adj_factor=raw["Adj Close"] / raw["close"])
    with pytest.warns(BarsWarning, match="'adj_factor' does not fit"):
        assert_total(load_bars(frame))
    assert_total(load_bars(frame, columns={"adj_factor": None}))


RETURNS = TOTAL["close"].pct_change()


@pytest.mark.parametrize("others", [[], ["dividend", "split"]])
@pytest.mark.parametrize("ratio", [1, 4, 0.1])
def test_crsps_total_return_counts_once(ratio, others):
    raw = only(quoted(ratio), *others).rename(columns={"close": "PRC"})
    returns = RETURNS.round(6).astype(object)
    returns.iloc[[0, 5]] = "C", -99
    bars = load(raw.assign(RET=returns).to_csv().encode())
    pd.testing.assert_frame_equal(bars, TOTAL, rtol=1e-5)


@pytest.mark.parametrize(
    "returns", [100 * RETURNS, 1 + RETURNS, RETURNS.shift(-1), RETURNS - 0.001, RETURNS + 0.001]
)
def test_a_return_in_another_unit_or_sense_changes_no_price(returns):
    raw = only(quoted())
    with pytest.warns(BarsWarning, match="'RET' does not fit"):
        assert_total(load_bars(raw.rename(columns={"close": "PRC"}).assign(RET=returns)), raw)


def test_a_return_of_unknown_meaning_counts_only_when_given_the_role():
    raw = only(quoted()).assign(**{"return": RETURNS, "ret": RETURNS})
    assert_total(load_bars(raw), only(raw))
    assert_total(load_bars(raw, columns={"total_return": "return"}))


@pytest.mark.parametrize(("dividends", "gains"), [(0.25, 0.75), (0, 1), (1, 0.75)])
def test_capital_gains_count_once_though_the_dividends_may_include_them(dividends, gains):
    raw = quoted(paid=0.04)
    paid = {"Dividends": dividends * raw["dividend"], "Capital Gains": gains * raw["dividend"]}
    for prices in (only(raw), TOTAL):
        assert_total(load_bars(prices.assign(**paid, **{"Stock Splits": 0})))


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("Distribution", quoted()["dividend"], "dividend"),
        ("TOT_RETURN_INDEX", TOTAL["close"], "adj_close"),
        ("Dividend Adjusted Close", TOTAL["close"], "adj_close"),
        ("cum_adj_factor", TOTAL["close"] / quoted()["close"], "adj_factor"),
        ("RET", RETURNS, "total_return"),
    ],
)
def test_an_unused_column_that_looks_like_an_adjustment_is_named(name, cells, role):
    raw = only(quoted()).assign(**{name: cells})
    with pytest.warns(BarsWarning, match=f"'{name}' may record.*\"{role}\": 5"):
        assert_total(load_bars(raw), only(raw))
    assert_total(load_bars(raw, columns={role: 5}))
    assert_total(load_bars(raw.assign(**{"Adj Close": TOTAL["close"]})))
    for options in ({"adjust": False}, {"extra": [name]}):
        assert_total(load_bars(raw, **options), only(raw))
