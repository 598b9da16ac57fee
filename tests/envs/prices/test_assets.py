"""Tables of several assets, as vendors and spreadsheets lay them out."""

import io

import pandas as pd
import pytest

from fox_envs import BarsError, load_assets, load_bars
from tests.envs.samples import random_walk

FIELDS = "Open,High,Low,Close,Volume"
ROWS = (
    "2021-06-14,20,22,19,21,500,7,9,6,8,90",
    "2021-06-15,21,24,20,23,600,8,9,7,8.5,80",
)
CLOSES = {"XX": [21, 23], "YY": [8, 8.5]}


def text(*lines):
    return io.StringIO("\n".join(lines) + "\n")


def read(source, **options):
    """The closes by asset, the assets, and the warnings."""
    assets = load_assets(source, on_note=(notes := []).append, **options)
    closes = {name: bars["close"].tolist() for name, bars in assets.items()}
    return closes, assets, " ".join(note.render() for note in notes if note.is_warning)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_ticker_whose_download_failed_is_left_out_by_name(is_last):
    bars = {name: random_walk(5, seed).rename(columns=str.title) for seed, name in enumerate("XY")}
    failed = pd.DataFrame(float("nan"), bars["X"].index, [*FIELDS.split(","), "Adj Close"])
    every = bars | {"DEAD": failed} if is_last else {"DEAD": failed} | bars
    wide, long = pd.concat(every, axis=1), pd.concat(every, names=["ticker", "date"])
    for source in (wide, text(wide.to_csv()), wide.swaplevel(axis=1), long):
        closes, _, warned = read(source)
        assert closes == {name: each["Close"].tolist() for name, each in bars.items()}
        assert "left out 'DEAD'" in warned
    with pytest.raises(BarsError, match="at least 2 assets, and there are 1: 'DEAD'"):
        load_assets(wide.drop(columns="Y"))


def test_an_empty_column_of_closes_is_named():
    closes, _, warned = read(text("Date,XX,DEAD,YY,", "2021-06-14,21,,8,", "2021-06-15,23,,8.5,"))
    assert closes == CLOSES
    assert warned.count("left out") == 1
    assert "left out column 'DEAD'" in warned


def test_a_crsp_panel_has_an_asset_for_each_permno():
    rows = ("10001,19990129,11,21,70", "10001,19990226,11,23,75", "10002,19990129,11,8,60")
    rows += ("10002,19990226,11,8.5,65",)
    closes, assets, _ = read(text("PERMNO,date,SHRCD,PRC,VOL", *rows))
    assert closes == {"10001": [21, 23], "10002": [8, 8.5]}
    assert assets["10002"]["volume"].tolist() == [60, 65]
    with pytest.raises(BarsError, match="cannot tell which column is"):
        load_assets(text("PERMNO,date,SHRCD,ALTP,SIZE", *rows))


@pytest.mark.parametrize(
    ("header", "first", "second", "time"),
    [
        (",Date,XX,YY", "0,2021-06-14,21,8", "1,2021-06-15,23,8.5", "00:00"),
        ("Unnamed: 0,Date,XX,YY", "4,2021-06-14,21,8", "9,2021-06-15,23,8.5", "00:00"),
        (",Date,XX,YY", "0,2021-06-14,21,8\n,,,", "1,2021-06-15,23,8.5", "00:00"),
        ("index,Date,XX,YY", "1,20210614,21,8", "2,20210615,23,8.5", "00:00"),
        ("Date,Time,XX,YY", "2021-06-14,09:30,21,8", "2021-06-14,09:31,23,8.5", "09:30"),
        ("Date,Time,XX,YY", "20210614,930,21,8", "20210614,931,23,8.5", "09:30"),
        ("XX,YY,When", "21,8,2021-06-14", "23,8.5,2021-06-15", "00:00"),
        ("Date,XX Close,YY Close", "2021-06-14,21,8", "2021-06-15,23,8.5", "00:00"),
        ("Date,Close_XX,Close_YY", "2021-06-14,21,8", "2021-06-15,23,8.5", "00:00"),
        ("Date,Close (XX),Close (YY)", "2021-06-14,21,8", "2021-06-15,23,8.5", "00:00"),
        ("Date,XX Adj Close,YY Adj Close", "2021-06-14,21,8", "2021-06-15,23,8.5", "00:00"),
        (
            "Date,XX.Close,XX.Adj Close,XX.Volume,YY.Close,YY.Volume",
            "2021-06-14,22,21,5,8,6",
            "2021-06-15,23,23,5,8.5,6",
            "00:00",
        ),
    ],
)
def test_a_table_of_closes_gives_its_assets(header, first, second, time):
    for source in (text(header, first, second), pd.read_csv(text(header, first, second))):
        closes, assets, _ = read(source)
        assert closes == CLOSES
        assert assets["YY"].index[0] == pd.Timestamp(f"2021-06-14 {time}")


def test_tickers_that_look_like_fields_or_times_are_assets():
    rows = ("2021-06-14,17.25,8,3,4", "2021-06-15,17.45,8.5,3,4")
    for names in (["T", "OPEN", "LOW", "COIN"], ["Low Vol", "High Yield", "First Solar", "DAY"]):
        assert list(read(text(",".join(["Date", *names]), *rows))[0]) == names
    names = "Date,LOW Close,C Close,BRK-B Close,V Close"
    assert list(read(text(names, *rows))[0]) == ["LOW", "C", "BRK-B", "V"]


@pytest.mark.parametrize(
    "header",
    [
        "Date,Open,High,Low,Last,Volume",
        "DATE,OPEN,HIGH,LOW,LAST,VOL",
        "t,o,h,l,c,v",
        "日期,开盘,最高,最低,收盘,成交量",
        "Date,Bid Open,Ask Open,Bid Close,Ask Close,Ticks",
    ],
)
def test_one_instruments_fields_are_not_assets(header):
    with pytest.raises(BarsError, match=r"one instrument|cannot tell which column"):
        load_assets(text(header, *(row.rsplit(",", 5)[0] for row in ROWS)))


def test_shares_are_an_asset_class_unless_they_count_a_volume():
    days = ("2024-01-02", "2024-01-03")
    closes = pd.DataFrame({"shares": [75.2, 76.1], "bonds": [99.5, 99.4]}, pd.to_datetime(days))
    for source in (closes, text(closes.to_csv()), text(closes.to_csv(sep=";", decimal=","))):
        assert read(source)[0] == closes.to_dict("list")
    with pytest.raises(BarsError, match=r"one instrument|cannot tell which column"):
        load_assets(text("Date,ACME,Shares", *(f"{day},75.2,1200" for day in days)))


@pytest.mark.parametrize("tickers", [",XX,,,,,YY,,,,", ",XX,,,,,YY", ",,,XX,,,,,YY,,"])
def test_a_merged_header_cell_names_its_ticker_once(tickers):
    lines = (tickers, f"Date,{FIELDS},{FIELDS}", *ROWS)
    assert read(text(*lines))[0] == CLOSES
    assert load_bars(text(*lines), symbol="YY")["volume"].tolist() == [90, 80]
    for index in (None, 0) if tickers.count(",") == 10 else ():
        assert read(pd.read_csv(text(*lines), header=[0, 1], index_col=index))[0] == CLOSES


def test_a_merged_header_cell_may_name_a_field():
    rows = ("2021-06-14,21,8,500,90", "2021-06-15,23,8.5,600,80")
    closes, assets, _ = read(text("Date,Close,,Volume,", "Ticker,XX,YY,XX,YY", *rows))
    assert (closes, assets["YY"]["volume"].tolist()) == (CLOSES, [90, 80])


def test_a_ticker_with_dates_of_its_own_keeps_them():
    rows = ("2021-06-14,21,2021-06-15,8", "2021-06-15,23,2021-06-16,8.5")
    _, assets, _ = read(text("XX,,YY,", "Date,Close,Date,Close", *rows))
    assert [bars.index[0].day for bars in assets.values()] == [14, 15]


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y", "%m.%d.%Y", "%d/%m/%y"])
def test_one_assets_dates_decide_the_order_of_anothers(spelling):
    days = {
        "XX": pd.date_range("2021-06-03", periods=2),
        "YY": pd.date_range("2021-06-12", periods=2),
    }
    rows = [f"{day:{spelling}},{name},8,8,8,8" for name, own in days.items() for day in own]
    lines = ("Date,Symbol,Open,High,Low,Close", *rows)
    assert list(read(text(*lines))[1]["XX"].index) == list(days["XX"])
    assert list(load_bars(text(*lines), symbol="XX").index) == list(days["XX"])


def test_a_portfolio_with_intraday_bars_needs_a_zone_for_every_asset():
    hourly, daily = random_walk(30, freq="h"), random_walk(30)
    for naive, aware in ((hourly, hourly), (hourly, daily), (daily, hourly)):
        assets = {"a": naive, "b": aware.tz_localize("UTC")}
        with pytest.raises(BarsError, match=r"'a' have no zone.*timezone="):
            load_assets(assets)
        first = load_assets(assets, timezone="Asia/Tokyo")["a"].index[0]
        assert first == pd.Timestamp("2023-11-20", tz="Asia/Tokyo")
    assets = load_assets({"a": daily, "b": daily.tz_localize("Asia/Tokyo")})
    assert assets["a"].index[0] == pd.Timestamp("2023-11-20", tz="UTC")


@pytest.mark.parametrize("control", ["\x1b[2J", "\x9b2J", "\u202e", "\x07"])
def test_a_control_character_in_a_name_is_shown_as_text(control):
    name, shown = f"X{control}X", repr(control)[1:-1]
    bars = random_walk(5)
    panel = pd.concat({name: bars.assign(volume=[1, None, 1, 1, 1]), "YY": bars}, names=["ticker"])
    with pytest.warns(UserWarning, match="missing volume") as caught:
        load_assets(panel)
    with pytest.raises(BarsError) as refused:
        load_assets({name: -bars, "YY": bars})
    notes = " ".join(load_bars(bars.assign(**{name: 1})).attrs["notes"])
    for message in (str(caught[0].message), str(refused.value), notes):
        assert shown in message
        assert message.isprintable()
