"""What the loader's care for dividends, splits, funding and zones means for a run."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from fox_agent.experiment import backtest, train
from fox_agent.experiment.config.resolution import read_config, resolve
from fox_agent.experiment.data.new_bars import with_history
from fox_agent.experiment.data.reading import read_series
from fox_agent.experiment.data.sources import RunSource
from fox_envs import BarsError, load_bars
from tests.cli.conftest import run_command
from tests.envs.samples import random_walk
from tests.experiment.conftest import TINY

PRICES = ["open", "high", "low", "close"]
BARS = random_walk(400)
SPLIT = BARS.assign(**BARS[PRICES].mul(np.where(np.arange(400) < 100, 2, 1), axis=0))
DAY = "2024-02-28"


def paying(bars=BARS):
    """The file of a fund that pays 1% every 20 bars, as downloaded on its last day."""
    left = 0.99 ** (np.arange(len(bars)) // 20)
    raw = bars.assign(**bars[PRICES].mul(left, axis=0))
    return raw.assign(**{"Adj Close": bars["close"] * left[-1]})


def read(source, **settings):
    source = RunSource.of(source)
    return list(read_series(resolve(source.settings | settings), source).series.values())


def held(bars, index=BARS.index, **settings):
    run = backtest(bars, pd.Series(1.0, index), fee=0, progress=False, **settings)
    return run.metrics["agent"]["return"]


def test_dividends_count_from_a_path_a_raw_frame_and_loaded_bars_alike():
    paying().to_csv("fund.csv")
    for source in ("fund.csv", paying(), load_bars("fund.csv")):
        np.testing.assert_allclose(read(source)[0][PRICES], BARS[PRICES] * 0.99**19)
    assert held("fund.csv") == pytest.approx(BARS["close"].iloc[-1] / BARS["open"].iloc[1] - 1)


def test_a_stored_config_that_says_false_reads_prices_as_written(tmp_path):
    paying().to_csv("fund.csv")
    stored = {"fox_agent_format": 1, "run": {"prices": ["fund.csv"]}, "loading": {"adjust": False}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (bars,) = read_series(
        resolve(read_config(tmp_path / "config.yaml")), RunSource()
    ).series.values()
    np.testing.assert_allclose(bars["close"], paying()["close"])


@pytest.mark.parametrize("portfolio", [False, True])
def test_an_unadjusted_split_is_refused_from_any_source(portfolio):
    SPLIT.to_csv("a.csv")
    with pytest.warns(UserWarning, match="2-for-1"):
        loaded = load_bars("a.csv")
    sources = [{"x": BARS, "y": each} if portfolio else each for each in ("a.csv", SPLIT, loaded)]
    sources += [pd.concat({"x": BARS, "y": SPLIT}, axis=1)] * portfolio
    for source in sources:
        with pytest.raises(BarsError, match=f"{DAY}.* 2-for-1 split"):
            train(source, portfolio=portfolio, **TINY)
        with pytest.raises(BarsError, match=f"{DAY}.* 2-for-1 split"):
            backtest(source, lambda bars: None, portfolio=portfolio)


def test_each_way_to_settle_a_split_gives_its_prices():
    for settings in ({"splits": {DAY: 2}}, {"splits": "auto"}):
        np.testing.assert_allclose(read(SPLIT, **settings)[0][PRICES], BARS[PRICES])
    for settings in ({"splits": {DAY: 1}}, {"adjust": False}):
        loaded = load_bars(SPLIT, on_note=[].append, **settings)
        for (bars,) in (read(SPLIT, **settings), read(loaded)):
            np.testing.assert_allclose(bars, SPLIT)


def test_a_run_keeps_its_splits_and_refuses_a_newer_one_until_it_is_settled():
    SPLIT[:350].to_csv("a.csv")
    train("a.csv", splits={DAY: 2}, out="run", progress=False, **TINY)
    newer = SPLIT.assign(**SPLIT[PRICES].mul(np.where(np.arange(400) < 390, 1, 1 / 3), axis=0))
    newer.to_csv("b.csv")
    advice = run_command("predict run b.csv").error.split('--splits "', 1)[1].split('", and')[0]
    assert advice == f'{{"{DAY}": 2, "2024-12-14": 3}}'
    as_typed = Path(advice.replace('"', ""))  # as one word, after a shell has taken the quotes
    for words in ([as_typed], [f"{DAY}=2 2024-12-14=3"], ["auto"]):
        answer = run_command("predict run b.csv --json --splits", *words).json
        assert answer["close"] == pytest.approx(newer["close"].iloc[-1])


@pytest.mark.parametrize(("factor", "shares"), [(0.9995, 1), (0.98, 1), (0.25, 4)])
@pytest.mark.parametrize("first", [0, 290, 299])
def test_a_later_download_that_rescales_the_history_is_joined(factor, shares, first):
    later = BARS.assign(**(BARS[PRICES] * factor).round(3), volume=BARS["volume"] * shares)
    np.testing.assert_allclose(with_history(BARS[:300], later[first:]), later, rtol=1e-5)


@pytest.mark.parametrize("first", [0, 290, 299])
def test_another_instrument_is_not_taken_for_a_rescaled_one(first):
    assert with_history(BARS[:300], random_walk(400, seed=1)[first:]) is None


def test_funding_that_is_stamped_late_is_paid_or_refused():
    bars = random_walk(100, freq="h")
    on_time = bars.join(pd.Series(1e-3, bars.index[8::8], name="rate"))
    late = bars.join(on_time["rate"].dropna().shift(freq="1ms"), how="outer")
    expected = held(on_time, bars.index, funding="rate")
    assert held(late, bars.index, funding="rate") == expected < held(bars, bars.index) - 0.01
    with pytest.raises(BarsError, match=r"lost payments.*funding='rate'"):
        held(load_bars(late, extra=["rate"], on_note=[].append), bars.index, funding="rate")
    (joined_bars,) = read(late, funding="rate", resample="1D")
    assert joined_bars["rate"].sum() == pytest.approx(12e-3)


def test_intraday_series_with_and_without_a_zone_share_no_account():
    bars = random_walk(100, freq="h")
    series = {"a": bars, "b": bars.tz_localize("Asia/Tokyo")}
    with pytest.raises(BarsError, match="timezone="):
        read(series, portfolio=True)
    assert read(series)[0].index[0] == bars.index[0].tz_localize("UTC")
