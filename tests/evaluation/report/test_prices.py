import re

import numpy as np
import pandas as pd
import pytest

from fox_agent.evaluation.assessment import assess_orders
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.report import charts
from fox_agent.evaluation.report.prices import render_report
from fox_agent.evaluation.splits import Period
from fox_agent.io import files
from tests.evaluation.prices import make_bars

NAMES = ["<b>bold</b>", "=1+1", 'a,"b"', *(f"stock-{n}" for n in range(5))]
# Midnight in Sydney is the day before in UTC, and its clocks change on the 7th of April.
BARS = make_bars(100, start="2024-01-31").tz_localize("Australia/Sydney")


@pytest.fixture(scope="module")
def judged():
    costs = {"fee": 1e-3, "spread": 0.0, "slippage": 0.0, "borrow_rate": 0.0}
    market = Market(dict.fromkeys(NAMES, BARS), costs, 800.0, {"positions": (-1.0, 1.0)})
    orders = dict.fromkeys(NAMES, np.resize([1.0, 1.0, -1.0], 99))
    period = Period(BARS.index[1], BARS.index[-1])
    found = assess_orders(market, [period], {0: orders}, confidence=0.95)
    warnings = [f"{name}: dropped {n} rows with no close" for n, name in enumerate(NAMES, 2)]
    found.metrics.update(
        kind="backtest", best_seed=0, cvar=None, calibration=None, data_warnings=[*warnings, "Odd"]
    )
    return found, market


@pytest.fixture(scope="module")
def page(judged):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(charts, "svg", lambda *arguments: "<svg/>")
        return render_report(*judged)


def test_every_series_is_named_as_text(page):
    assert "<b>" not in page
    assert re.findall(r"<tr><th>(stock-\d|&lt;b.*?)</th>", page) == [
        "&lt;b&gt;bold&lt;/b&gt;",
        *NAMES[3:],
    ]
    assert "Not drawn, but in positions.csv: stock-3, stock-4" in page


def test_warnings_of_one_kind_are_grouped_and_none_is_lost(page):
    assert re.findall(r"(\d+) more like it", page) == ["7"]
    assert page.count("rows with no close") == 8
    assert "<li>Odd" in page


def test_dates_and_months_are_those_of_the_bars_own_clock(judged, page):
    assert "Tested on 2024-02-01 to 2024-05-09" in page
    assert judged[0].metrics["months"][0]["month"] == "2024-02"
    assert charts._downsample(BARS.index, np.ones(100)).index[0] == pd.Timestamp("2024-01-31")


@pytest.mark.parametrize("name", ["equity", "positions", "trades", "round_trips"])
def test_a_table_is_read_back_as_it_was_written(judged, name, tmp_path):
    table, path = judged[0].tables()[name], tmp_path / "table.csv"
    files.write_table(path, table)
    text = path.read_text()
    assert "2024-02-01 00:00:00+11:00" in text
    assert "2024-05-09 00:00:00+10:00" in text
    assert not re.search(r'(^|,)"?=', text, re.MULTILINE)
    plain = table.astype(dict.fromkeys(table.select_dtypes("category"), str))
    pd.testing.assert_frame_equal(files.read_table(path, NAMES, BARS.index.dtype), plain)


@pytest.mark.parametrize(("end", "logarithmic"), [(2, False), (500, True), (0, True)])
def test_equity_has_a_log_axis_only_when_it_needs_one(end, logarithmic):
    account = pd.DataFrame({"equity": np.linspace(1, end, 100)}, BARS.index)
    drawn = charts.svg(charts.equity, charts.WIDE, [account], account, [])
    assert ("Log scale" in drawn) == logarithmic
