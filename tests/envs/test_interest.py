"""Interest, against a model that walks the clock a quarter of an hour at a time."""

import numpy as np
import pandas as pd
import pytest

from fox_envs import Ledger, PortfolioLedger, TradingEnv, load_assets
from tests.envs.markets import CALENDARS, LENGTHS, TICK, ZONES, Listing, cut, paths, random_listings

YEARS = TICK / pd.Timedelta(days=365.25)
SIZES = [-1.5, -0.5, 0, 0.4, 1, 2]


def walked(events, start, end, borrow_rate, cash_rate):
    """The interest on a capital of 1. `events` has (asset, price, target or None) by time."""
    cash, total, units, prices = 1.0, 0.0, {}, {}
    for time in pd.date_range(start, end, freq=TICK, inclusive="left"):
        prices |= {asset: price for asset, price, _ in events.get(time, ())}
        equity = cash + sum(units[each] * prices[each] for each in units)
        for asset, price, target in events.get(time, ()):
            if target is not None:
                cash -= target * equity - units.get(asset, 0.0) * price
                units[asset] = target * equity / price
        shorts = sum(max(-units[each] * prices[each], 0) for each in units)
        debt, free = max(-cash, 0), cash - shorts
        # Longs beyond the equity are financed by debt, or by the proceeds of the shorts.
        yearly = max(free, 0) * cash_rate - (shorts + debt) * borrow_rate
        yearly -= max(-free, 0) * max(cash_rate - borrow_rate, 0)
        cash, total = cash + yearly * YEARS, total + yearly * YEARS
    return total


def events_of(asset, bars, length, targets, events, flat=False):
    """A bar lasts for its length. `targets` are filled from the second on, when they change."""
    held, closes = 0.0, (bars.index + pd.Timedelta(length)).to_numpy()
    closes = np.minimum(closes, np.append(bars.index[1:], closes[-1]))
    for bar, close, target in zip(bars[1:].itertuples(), closes[1:], targets, strict=True):
        order = None if target == held else target
        events.setdefault(bar.Index, []).append((asset, bar.open, order))
        leaves = flat and (bar.Index + pd.Timedelta(length)).hour == 16
        events.setdefault(close, []).append((asset, bar.close, 0.0 if leaves else None))
        held = 0.0 if leaves else target
    return closes


def rates_of(random):
    return {"borrow_rate": random.choice([0, 0.03, 0.1]), "cash_rate": random.choice([-0.01, 0.06])}


def targets_for(random, bars):
    return np.repeat(random.choice(SIZES, len(bars)), 2)[: len(bars) - 1]


@pytest.mark.parametrize("seed", range(16))
def test_one_accounts_interest_is_that_of_walking_the_clock(seed):
    random = np.random.default_rng(seed)
    flat, zone = seed % 4 == 0, random.choice(ZONES)
    listing = Listing(random.choice(LENGTHS[:4]), zone, random.choice(CALENDARS))
    listing = Listing("30min", zone, "session") if flat else listing
    bars, rates = cut(paths(random, 1, days=25)[0], listing)[0], rates_of(random)
    session = {"open": "09:00", "close": "16:00", "flat": True} if flat else None
    targets, events = targets_for(random, bars), {}
    closes = events_of("a", bars, listing.length, targets, events, flat)
    expected = walked(events, closes[0], closes[-1], **rates)

    keys = ("cost", "carry")
    alone = Ledger(bars, session=session).settle(Ledger.account(1), targets, keys=keys, **rates)
    shared = PortfolioLedger({"a": bars, "b": bars}, session=session).settle(
        1, np.c_[np.r_[0, targets], np.zeros(len(bars))], keys=keys, **rates
    )
    # The ledger compounds twice a bar, and the model at every step.
    assert (alone["carry"] - alone["cost"]).sum() == pytest.approx(expected, abs=2e-6)
    assert (shared["carry"] - shared["cost"])[:, 0].sum() == pytest.approx(expected, abs=2e-6)
    assert abs(expected) > 1e-4


@pytest.mark.parametrize("seed", range(8))
def test_a_portfolios_interest_is_that_of_walking_the_clock(seed):
    """Prices stand still, since an asset's value is not known while its bar is open."""
    random = np.random.default_rng(seed)
    listings = [each for each in random_listings(random, 5) if each.length != "1W"][:3]
    returns, rates = 0 * paths(random, 1, days=25)[0], rates_of(random)
    assets = load_assets({str(n): cut(returns, each)[0] for n, each in enumerate(listings)})
    ledger, events, ends = PortfolioLedger(assets), {}, []
    table = pd.DataFrame(0.0, ledger.timeline, list(assets))
    for (name, bars), listing in zip(assets.items(), listings, strict=True):
        table.loc[bars.index[1:], name] = targets = targets_for(random, bars) / 2
        ends.append(events_of(name, bars, listing.length, targets, events))
    record = ledger.settle(1, table, keys=("cost", "carry"), **rates)
    start = max(time for own in ends for time in [own[0]] if time <= ledger.timeline[1])
    expected = walked(events, start, max(own[-1] for own in ends), **rates)
    assert (record["carry"] - record["cost"])[:, 0].sum() == pytest.approx(expected, abs=2e-6)


def still(index):
    return pd.DataFrame({"open": 100.0, "high": 100.1, "low": 99.9, "close": 100.0}, index).assign(
        volume=1.0
    )


def test_a_short_over_the_weekend_pays_for_three_days():
    bars = still(pd.bdate_range("2024-01-01", periods=52 * 5 + 1))
    targets = -1.0 * (bars.index.day_of_week == 4)[1:]
    equity = Ledger(bars).settle(Ledger.account(1), targets, borrow_rate=0.1)["equity"]
    assert np.log(equity[-1]) == pytest.approx(-0.1 * 52 * 3 / 365.25, rel=1e-3)


@pytest.mark.parametrize("minutes", [30, 60])
@pytest.mark.parametrize(
    ("position", "rates", "yearly"),
    [
        (-1, {"borrow_rate": 0.1}, -0.1 * 6.5 * 5 / 168),
        (1, {"cash_rate": 0.05}, 0.05 * (1 - 6.5 * 5 / 168)),
        (2, {"cash_rate": 0.05}, 0.05 * (1 - 2 * 6.5 * 5 / 168)),
    ],
)
def test_a_day_trade_pays_for_its_hours_in_the_table_too(minutes, position, rates, yearly):
    times = pd.date_range("2024-01-01 09:30", "2024-12-30 09:30", freq=f"{minutes}min")
    times = times[times.day_of_week < 5]
    bars = still(times[times.indexer_between_time("09:30", "15:59")])
    session = {"open": "09:30", "close": "16:00", "flat": True}
    record = Ledger(bars, session=session).settle(
        Ledger.account(1), np.full(len(bars) - 1, position), **rates
    )
    table = TradingEnv(bars, positions=[0, position], fee=0, session=session, **rates)
    expected = pytest.approx(yearly * 364 / 365.25, rel=2e-3)
    assert np.log(record["equity"][-1]) == expected
    assert table.counterfactuals()["rewards"][:, 1].sum() == expected


@pytest.mark.parametrize("weights", [(2, 0), (2, -1), (5, -2)])
def test_borrowing_to_hold_what_earns_the_cash_rate_gains_nothing(weights):
    days = pd.date_range("2024-01-01", periods=200)
    growth = (1 + 0.05 / 365.25) ** np.arange(200)
    bills = still(days).mul(growth, axis=0).assign(close=100 * growth * (1 + 0.05 / 365.25))
    ledger = PortfolioLedger({"bills": bills, "still": still(days)})
    targets = np.r_[[(0, 0)], np.tile(weights, (199, 1))]
    equity = ledger.settle(1, targets, cash_rate=0.05)["equity"][-1, 0]
    assert equity == pytest.approx(growth[-1], rel=1e-9)
