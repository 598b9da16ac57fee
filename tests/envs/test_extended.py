import json

import numpy as np
import pandas as pd
import pytest

from fox_envs import Features, latest_observation

EXTENDED = Features(lookback=16, extended=True)


@pytest.fixture(scope="module")
def bars():
    """Sessions of seven hours in New York, across a change of the clocks, with gaps between."""
    rng = np.random.default_rng(0)
    hours = pd.date_range("2024-02-12", "2024-04-20", freq="h", tz="America/New_York")
    index = hours[(hours.hour >= 9) & (hours.hour < 16) & (hours.day_of_week < 5)]
    gaps, bodies = rng.normal(0, 0.01, (2, len(index)))
    close = 50 * np.exp(np.cumsum(gaps * (index.hour == 9) + bodies))
    opening = close / np.exp(bodies)
    high, low = np.maximum(opening, close) * 1.001, np.minimum(opening, close) / 1.001
    prices = {"open": opening, "high": high, "low": low, "close": close, "volume": 1.0}
    return pd.DataFrame(prices, index)


def table(bars):
    return pd.DataFrame(EXTENDED.transform(bars), bars.index, EXTENDED.names)


def test_a_row_depends_on_its_last_bars_and_on_no_others(bars):
    whole = EXTENDED.transform(bars)
    for last in range(EXTENDED.bars_needed, len(bars), 9):
        seen = latest_observation(bars.iloc[: last + 1], EXTENDED, 0.0)
        np.testing.assert_array_equal(seen[:-1], whole[last])


def test_the_first_features_stay_as_they_were(bars):
    plain = Features(lookback=16).transform(bars)
    np.testing.assert_array_equal(EXTENDED.transform(bars)[:, : plain.shape[1]], plain)


def test_the_unit_of_price_changes_nothing(bars):
    dearer = bars.mul([1e4] * 4 + [1])
    np.testing.assert_allclose(EXTENDED.transform(dearer), EXTENDED.transform(bars), atol=1e-5)


def test_the_calendar_keeps_to_the_wall_clock(bars):
    features = table(bars)
    assert set(features.at_time("09:00")["time_of_day"]) == {-0.25}
    assert features.loc["2024-03-11", "weekday"].tolist() == [-1] * 7
    assert features.loc["2024-04-16", "day_of_month"].tolist() == [0] * 7


def test_the_overnight_gap_lasts_all_day(bars):
    returns = np.log(bars["close"]).diff()
    unit = np.sqrt((returns**2).rolling(16).mean()).loc["2024-03-12"]
    gap = np.log(bars.loc["2024-03-12", "open"].iloc[0] / bars.loc["2024-03-11", "close"].iloc[-1])
    day = table(bars).loc["2024-03-12"]
    np.testing.assert_allclose(day["overnight_gap"], gap / unit, rtol=1e-5)
    np.testing.assert_allclose(day["gap"], [gap / unit.iloc[0], *[0] * 6], atol=1e-5)


def test_a_file_keeps_the_features_that_it_had(bars, tmp_path):
    path, fitted = tmp_path / "features.json", Features.fit(bars, extended=True)
    fitted.save(path)
    assert Features.load(path) == fitted
    first = {"version": 1, "columns": [], "lookback": 64, "means": [0.1], "scales": [2.0]}
    path.write_text(json.dumps(first))
    assert len(Features.load(path).names) == 10
