import numpy as np
import pandas as pd
import pytest

from fox_agent.evaluation.metrics import ReturnPeriods, bars_per_year, combine
from fox_envs import Timeline


def account(equity, index=None, **columns):
    index = pd.date_range("2020-01-01", periods=len(equity)) if index is None else index
    blank = {"exposure": 0.0, "traded": 0.0, "costs": 0.0, "trades": 0.0}
    return pd.DataFrame({"equity": np.array(equity, float), **blank, **columns}, index=index)


def measure(accounts, per_year):
    times = pd.date_range(
        "2020", periods=len(accounts[0]), freq=pd.Timedelta(days=365.25 / per_year)
    )
    return ReturnPeriods.of(Timeline([times]), accounts[0]).measure(accounts)


def test_figures_match_a_worked_example():
    worked = account(
        [100, 110, 88, 110],  # +10%, -20%, +25%
        exposure=[0, 1, -1, 0],
        traded=[0, 100, 220, 88],
        costs=[0, 1, 2, 0.5],
        trades=[0, 1, 1, 1],
    )
    assert measure([worked], per_year=9) == pytest.approx(
        {
            "return": 0.1,
            "annual_return": 1.1**3 - 1,
            "volatility": 0.0525**0.5 * 3,
            "sharpe": 0.05 / 0.0525**0.5 * 3,
            "sortino": 0.05 / (0.04 / 3) ** 0.5 * 3,
            "max_drawdown": -0.2,
            "exposure": 2 / 3,
            "net_exposure": 0,
            "turnover": 12,
            "trades": 3,
            "costs": 3.5,
        }
    )


def test_a_year_is_as_long_as_the_bars_really_make_it():
    weekdays = pd.bdate_range("2010-01-01", "2020-01-01")
    hours = pd.date_range("2020-01-01", "2021-01-01", freq="h")
    session = hours[(hours.day_of_week < 5) & (hours.hour >= 9) & (hours.hour < 16)]
    assert bars_per_year(weekdays) == pytest.approx(261, abs=0.5)
    assert bars_per_year(hours) == pytest.approx(8766)
    assert bars_per_year(session) == pytest.approx(261 * 7, rel=0.01)


def test_staying_flat_scores_zero_and_ruin_stays_finite():
    assert set(measure([account([100] * 5)], 252).values()) == {0}
    ruined = measure([account([100, 50, 0, 0])], 252)
    assert np.isfinite(list(ruined.values())).all()
    assert ruined["return"] == pytest.approx(-1, abs=1e-5)
    assert ruined["max_drawdown"] == -1


def test_seeds_that_cancel_out_get_no_credit_for_diversification():
    first, second = account([100, 120, 108, 130]), account([100, 90, 108, 98])
    alone = [measure([each], 252)["sharpe"] for each in (first, second)]
    assert measure([first, second], 252)["sharpe"] == pytest.approx(np.mean(alone))


def test_accounts_on_different_calendars_add_up():
    days = pd.date_range("2020-01-01", periods=5)
    daily = account([50, 55, 60, 66], days[1:], exposure=[0, 1, 1, 1], costs=[0, 1, 0, 0])
    sparse = account([50, 40], days[[0, 3]], exposure=[0, -1], costs=[0, 2])
    total = combine([daily, sparse], Timeline([days[1:], days[[0, 3, 4]]], [slice(4), slice(2)]))
    assert total["equity"].tolist() == [100, 105, 100, 106]
    assert total["exposure"].tolist() == pytest.approx([0, 55 / 105, 0.2, 26 / 106])
    assert total["costs"].tolist() == [0, 1, 2, 0]
