"""Funding payments are neither lost, nor repeated, nor read in the wrong unit."""

import numpy as np
import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, load_assets, load_bars
from fox_envs._prices.funding import funding_rates
from fox_envs._prices.load import as_bars
from tests.envs.prices.writing import load
from tests.envs.samples import random_walk

BARS = random_walk(240, freq="h", start="2023-04-01")
DUE = BARS.index[8::8]
RATES = pd.Series(np.random.default_rng(0).normal(1e-4, 5e-5, len(DUE)).round(8), DUE, name="rate")


def joined(rates=RATES, late="0s", bars=BARS):
    return bars.join(rates.shift(freq=pd.Timedelta(late)), how="outer")


def paid(bars):
    rates = pd.Series(funding_rates(bars, "rate"), bars.index)
    return rates[rates != 0].to_dict()


@pytest.mark.parametrize(
    ("late", "moved"), [("1ms", "0h"), ("7s", "0h"), ("-1ms", "0h"), ("20min", "1h")]
)
def test_a_payment_between_bars_goes_to_the_first_bar_from_its_time_on(late, moved):
    rows, expected = joined(late=late), RATES.shift(freq=moved).to_dict()
    assert paid(load_bars(rows, funding="rate")) == expected
    assert paid(load(rows[::-1].to_csv().encode(), funding="rate")) == expected
    assert paid(as_bars(rows, [], {"funding": "rate"})) == expected


def test_a_payment_on_a_bar_with_a_missing_price_adds_to_the_next_bars():
    rows = BARS[:5].assign(rate=[0, 1e-4, 2e-4, np.nan, 0], close=[9, np.nan, 9, 9, 9], open=9.0)
    with pytest.warns(BarsWarning, match="missing price"):
        bars = load_bars(rows.assign(high=9.0, low=9.0), funding="rate")
    np.testing.assert_allclose(bars["rate"], [0, 3e-4, np.nan, 0])


def test_payments_outside_the_bars_are_not_heaped_on_the_first_or_the_last():
    bars = load_bars(joined(bars=BARS[100:130]), funding="rate")
    assert paid(bars) == RATES[BARS.index[100] : BARS.index[129]].to_dict()


def test_rows_that_come_twice_pay_once_and_two_rates_at_one_time_are_refused():
    rows = joined(late="1ms")
    with pytest.warns(BarsWarning, match="duplicate"):
        assert (
            paid(load_bars(pd.concat([rows, rows]).sort_index(), funding="rate")) == RATES.to_dict()
        )
    with pytest.raises(BarsError, match="two payments at 2023-04-01 08:00"):
        load_bars(pd.concat([rows, rows.assign(rate=2 * rows["rate"])]), funding="rate")


@pytest.mark.parametrize(
    ("row", "message"),
    [("2023-04-31 08:00,,,,,,0.0001", "as a date"), ("2023-04-02 08:00:01,,,,,,1e-4x", "1e-4x")],
)
def test_a_payment_that_cannot_be_read_is_refused(row, message):
    with pytest.raises(BarsError, match=message):
        load([*joined().to_csv().splitlines(), row], funding="rate")


def test_resampled_bars_pay_what_fell_due_since_the_last_one_started():
    daily = load_bars(joined(late="1ms"), funding="rate", resample="1D")
    np.testing.assert_allclose(daily["rate"][1:], RATES.to_numpy()[:27].reshape(9, 3).sum(1))


def test_each_asset_of_a_panel_keeps_its_own_payments():
    rows = {"A": joined(late="1ms"), "B": joined(-RATES, late="2s")}
    assets = load_assets(pd.concat(rows, names=["symbol", "time"]).reset_index(), funding="rate")
    assert (paid(assets["A"]), paid(assets["B"])) == (RATES.to_dict(), (-RATES).to_dict())


@pytest.mark.parametrize(("late", "resample"), [("1ms", None), ("0s", "1D")])
def test_a_plain_extra_column_that_lost_payments_is_refused_as_funding(late, resample):
    bars = load_bars(joined(late=late), extra=["rate"], resample=resample, on_note=[].append)
    for again in (bars, load_bars(bars[2:], extra=["rate"])):
        with pytest.raises(BarsError, match=r"lost payments.*funding='rate'"):
            load_bars(again, funding="rate")


def test_a_plain_extra_column_that_lost_nothing_serves_as_funding():
    assert paid(load_bars(joined(), extra=["rate"], resample="4h")) == RATES.to_dict()


@pytest.mark.parametrize("resample", [None, "8h"])
@pytest.mark.parametrize(
    ("rates", "cause"),
    [
        (RATES.reindex(BARS.index).ffill(), "filled forward"),
        (RATES.reindex(BARS.index).ffill() / 20, "filled forward"),
        (RATES.reindex(BARS.index).bfill().drop(DUE[::3]), "filled forward"),
        (pd.Series(1e-4, BARS.index), "filled forward"),
        (pd.Series(-1e-4, BARS.index[::4]), "filled forward"),
        (100 * RATES, "in percent"),
        (pd.Series(0.01, DUE), "in percent"),
        (pd.Series(0.00125, BARS.index), "in percent"),
    ],
)
def test_a_rate_that_is_filled_forward_or_in_percent_is_refused(rates, cause, resample):
    with pytest.raises(BarsError, match=cause):
        load_bars(BARS.join(rates.rename("rate"), how="inner"), funding="rate", resample=resample)


@pytest.mark.parametrize(
    ("freq", "rates"),
    [
        ("h", np.full(240, 1.25e-5)),
        ("h", np.random.default_rng(0).normal(1e-5, 1e-5, 240).clip(1.25e-5)),
        ("h", np.random.default_rng(0).normal(1e-4, 5e-5, 240)),
        ("4h", np.full(240, 5e-5)),
        ("8h", np.full(240, 1e-3)),
        ("D", np.repeat(np.linspace(1e-4, 2e-4, 12), 20)),
    ],
)
def test_true_payments_on_every_bar_are_kept(freq, rates):
    bars = load_bars(random_walk(240, freq=freq).assign(rate=rates), funding="rate")
    assert funding_rates(bars, "rate").tolist() == rates.tolist()
