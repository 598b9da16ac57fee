# ruff: noqa: RUF001
"""The same bars, laid out as many vendors lay them out, load to the same frame with no options."""

import json
from pathlib import Path

import pandas as pd
import pytest

from fox_envs import demo_bars, load_bars
from tests.envs.prices.writing import DAILY, HOURLY, UTC, assert_same, lines, load, load_quietly

VENDORS = Path(__file__).parents[4] / "shared" / "data" / "vendors"
P = "{o},{h},{l},{c}"
DE = "{o:de,.2f};{h:de,.2f};{l:de,.2f};{c:de,.2f}"
INVESTING = '"{t:%d.%m.%Y}","{c:de,.2f}","{o:de,.2f}","{h:de,.2f}","{l:de,.2f}","{k:de}K","0,5%"'
NO_VOLUME = {"volume": 0.0}

LAYOUTS = {
    "alpha vantage": (
        "date,1. open,2. high,3. low,4. close,5. volume",
        "{t:%F}," + P + ",{v}",
        DAILY,
    ),
    "alpaca": (
        "symbol,timestamp,open,high,low,close,volume,trade_count,vwap",
        "AAPL,{t}," + P + ",{v},12,{c}",
        UTC,
    ),
    "baostock": (
        "date,time,code,open,high,low,close,volume,amount",
        "{t:%F},{t:%Y%m%d%H%M%S}000,sh.600000," + P + ",{v},9",
        HOURLY,
    ),
    "binance in microseconds": ("", "{s}000000," + P + ",{v},{s}999999,5.5,3,1,1,0", UTC),
    "bitfinex": ("", "{s}000,{o},{c},{h},{l},{v}", UTC),
    "bloomberg": (
        "Security,SPX Index\nStart Date,11/20/2023\nPeriod,D\n\n"
        "Date,PX_LAST,PX_OPEN,PX_HIGH,PX_LOW,PX_VOLUME",
        "{t:%m/%d/%Y},{c},{o},{h},{l},{v}",
        DAILY,
    ),
    "bse": (
        "Date,Open Price,High Price,Low Price,Close Price,WAP,No.of Shares,No. of Trades",
        "{t:%d-%B-%Y}," + P + ",{c},{v},7",
        DAILY,
    ),
    "coinapi": (
        "time_period_start,time_period_end,time_open,time_close,price_open,price_high,price_low,"
        "price_close,volume_traded,trades_count",
        "{t:%FT%T}.0000000Z" + ",{t:%FT%H}:59:01.0000000Z" * 3 + "," + P + ",{v},4",
        UTC,
    ),
    "coinbase": ("", "{s},{l},{h},{o},{c},{v}", UTC),
    "coinmarketcap": (
        "timeOpen;timeClose;timeHigh;timeLow;name;open;high;low;close;volume;marketCap;timestamp",
        '"{t:%FT%T}.000Z"'
        + ';"{t:%F}T23:59:59.999Z"' * 3
        + ';"2781";{o};{h};{l};{c};{v};9;"{t:%F}T23:59:59.999Z"',
        UTC,
    ),
    "coinmarketcap's page": (
        "Date\tOpen*\tHigh\tLow\tClose**\tVolume\tMarket Cap",
        "{t:%b %d, %Y}\t${o:,.2f}\t${h:,.2f}\t${l:,.2f}\t${c:,.2f}\t${v:,.0f}\t$9",
        DAILY,
    ),
    "cryptocompare": (
        "time,high,low,open,volumefrom,volumeto,close",
        "{s},{h},{l},{o},{v},5,{c}",
        UTC,
    ),
    "euronext": (
        '"Historical Data"\n"From 2023-11-20 to 2024-01-18"\nFR0000120271\n'
        'Date;Open;High;Low;Last;Close;"Number of Shares";"Number of Trades";Turnover',
        "{t:%d/%m/%Y};{o};{h};{l};{o};{c};{v};40;53245;{c}",
        DAILY,
    ),
    "finam": (
        "<TICKER>;<PER>;<DATE>;<TIME>;<OPEN>;<HIGH>;<LOW>;<CLOSE>;<VOL>",
        "SBER;60;{t:%d/%m/%y};{t:%H%M%S};{o};{h};{l};{c};{v}",
        HOURLY,
    ),
    "forex tester": (
        "<TICKER>,<DTYYYYMMDD>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>",
        "XAUUSD,{t:%Y%m%d},{t.hour}{t:%M}," + P + ",{v}",
        HOURLY,
    ),
    "fxcm": (
        "DateTime,BidOpen,BidHigh,BidLow,BidClose,AskOpen,AskHigh,AskLow,AskClose",
        "{t:%m/%d/%Y %T}.000," + P + ",9,9,9,9",
        HOURLY.assign(**NO_VOLUME),
    ),
    "google finance": ("Date,Open,High,Low,Close,Volume", "{t.day}-{t:%b-%y}," + P + ",{v}", DAILY),
    "interactive brokers": (
        ",date,open,high,low,close,volume,average,barCount",
        "{i},{t:%Y%m%d  %T} US/Eastern," + P + ",{v},{c},3",
        HOURLY,
    ),
    "investing in french": (
        '"Date","Dernier","Ouv."," Plus Haut","Plus Bas","Vol.","Variation %"',
        INVESTING,
        DAILY,
    ),
    "investing in german": ("Datum,Zuletzt,Eröffn.,Hoch,Tief,Vol.,+/- %", INVESTING, DAILY),
    "investing in russian": ("Дата,Цена,Откр.,Макс.,Мин.,Объём,Изм. %", INVESTING, DAILY),
    "investing in spanish": ("Fecha,Último,Apertura,Máximo,Mínimo,Vol.,% var.", INVESTING, DAILY),
    "investing in turkish": ("Tarih,Şimdi,Açılış,Yüksek,Düşük,Hac.,Fark %", INVESTING, DAILY),
    "kraken's api": ("", "{s}," + P + ",{c},{v},12", UTC),
    "krx": (
        "일자,종가,대비,등락률,시가,고가,저가,거래량,거래대금",
        "{t:%Y/%m/%d},{c},1,0.5,{o},{h},{l},{v},9",
        DAILY,
    ),
    "macrotrends": (
        'Macrotrends Data Download\n\n"Provided as is, 2024, with no warranty"\n\n'
        "date,open,high,low,close,volume",
        "{t:%F}," + P + ",{v}",
        DAILY,
    ),
    "metatrader 5 with an empty row": (
        "<DATE>\t<OPEN>\t<HIGH>\t<LOW>\t<CLOSE>\t<TICKVOL>\t<VOL>\t<SPREAD>",
        "{t:%Y.%m.%d}\t{o}\t{h}\t{l}\t{c}\t{v}\t0\t2\n",
        DAILY,
    ),
    "nasdaq nordic": (
        "sep=;\nDate;Bid;Ask;Opening price;High price;Low price;Closing price;Average price;"
        "Total volume;Turnover;Trades;",
        "{t:%F};9;9;" + DE + ";9;{v};9;9;",
        DAILY,
    ),
    "refinitiv": (
        "Exchange Date,Exchange Time,Close,Net,%Chg,Open,Low,High,Volume",
        "{t:%d-%b-%Y},{t:%d-%b-%Y %H:%M},{c},1,1%,{o},{l},{h},{v}",
        HOURLY,
    ),
    "a group name above the time": (
        "Values,,,,,,\nUnix,Date,Open,High,Low,Close,Volume",
        "{s},{t:%F}," + P + ",{v}",
        UTC,
    ),
    "metastock": ("", "IBM,{t:%Y%m%d}," + P + ",{v}", DAILY),
    "netease": (
        "日期,股票代码,名称,收盘价,最高价,最低价,开盘价,前收盘,涨跌额,成交量,成交金额",
        "{t:%F},'600000,浦发银行,{c},{h},{l},{o},9,None,{v},2.1e+11",
        DAILY,
    ),
    "ninjatrader": ("", "{t:%Y%m%d %H%M%S};{o};{h};{l};{c};{v}", HOURLY),
    "nse": (
        "Date ,series ,OPEN ,HIGH ,LOW ,PREV. CLOSE ,ltp ,close ,vwap ,52W H ,52W L ,VOLUME ",
        '{t:%d-%b-%Y},EQ,"{o:,.2f}","{h:,.2f}","{l:,.2f}",9,9,"{c:,.2f}",9,9,9,"{v:,.0f}"',
        DAILY,
    ),
    "oanda": (
        "time,volume,bid_o,bid_h,bid_l,bid_c,mid_o,mid_h,mid_l,mid_c",
        "{t:%FT%T}.000000000Z,{v},9,9,9,9," + P,
        UTC,
    ),
    "onvista": (
        "Datum;Eröffnung;Hoch;Tief;Schluss;Volumen",
        "{t:%d.%m.%y};" + DE + ";{v:de,.0f}",
        DAILY,
    ),
    "polygon": ("v,vw,o,c,h,l,t,n", "{v},{c},{o},{c},{h},{l},{s}000,5", UTC),
    "polygon's flat files": (
        "ticker,volume,open,close,high,low,window_start,transactions",
        "A,{v},{o},{c},{h},{l},{s}000000000,5",
        UTC,
    ),
    "profit": (
        "Ativo;Data;Hora;Abertura;Máximo;Mínimo;Fechamento;Quantidade",
        "WINFUT;{t:%d/%m/%Y};{t:%T};" + DE + ";{v:de,.0f}",
        HOURLY,
    ),
    "quantmod": (
        '"Index" "LOW.Open" "LOW.High" "LOW.Low" "LOW.Close" "LOW.Volume" "LOW.Adjusted"',
        "{t:%F} {o} {h} {l} {c} {v} {a}",
        DAILY,
    ),
    "r, whose header omits the index": (
        '"Open","High","Low","Close","Volume"',
        '"{t:%F}",' + P + ",{v}",
        DAILY,
    ),
    "sierra chart": (
        "Date, Time, Open, High, Low, Last, Volume, NumberOfTrades, BidVolume, AskVolume",
        "{t.year}/{t.month}/{t.day}, {t:%T}.0, {o}, {h}, {l}, {c}, {v}, 3, 1, 2",
        HOURLY,
    ),
    "stooq in polish": (
        "Data,Otwarcie,Najwyzszy,Najnizszy,Zamkniecie,Wolumen",
        "{t:%F}," + P + ",{v}",
        DAILY,
    ),
    "tiingo": (
        "date,close,high,low,open,volume,adjClose,adjHigh,adjLow,adjOpen,adjVolume,divCash",
        "{t:%F},{c},{h},{l},{o},{v},9,9,9,9,9,0.0",
        DAILY,
    ),
    "tradestation": (
        '"Date","Time",O,H,L,"Close","Volume","OpenInt"',
        "{t:%m/%d/%Y},{t:%H%M}," + P + ",{v},0",
        HOURLY,
    ),
    "tradingview with indicators": (
        "time,open,high,low,close,Volume MA,Volume,RSI",
        "{t:%FT%T}Z," + P + ",NaN,{v},50",
        UTC,
    ),
    "tushare": (
        ",ts_code,trade_date,open,high,low,close,pre_close,change,pct_chg,vol,amount",
        "{i},000001.SZ,{t:%Y%m%d}," + P + ",9,9,9,{v},9",
        DAILY,
    ),
    "yahoo in japanese": (
        "日付,始値,高値,安値,終値,出来高,調整後終値",
        "{t.year}年{t.month}月{t.day}日," + P + ",{v},{a}",
        DAILY,
    ),
    "yahoo with no header": ("", "{t:%F}," + P + ",{a},{v}", DAILY),
    "yfinance by ticker": (
        "Ticker" + ",7203.T" * 5 + "\nPrice,Open,High,Low,Close,Volume\nDate,,,,,",
        "{t:%F}," + P + ",{v}",
        DAILY,
    ),
    "yfinance with a numeric ticker": (
        "Price,Close,High,Low,Open,Volume\nTicker" + ",600519.SS" * 5 + "\nDatetime,,,,,",
        "{t},{c},{h},{l},{o},{v}",
        UTC,
    ),
    "yfinance without its date row": (
        "Price,Close,High,Low,Open,Volume\nTicker" + ",C" * 5,
        "{t:%F},{c},{h},{l},{o},{v}",
        DAILY,
    ),
    "yfinance with its index reset": (
        "Date,Close,High,Low,Open,Volume\n" + ",0700.HK" * 5,
        "{t:%F},{c},{h},{l},{o},{v}",
        DAILY,
    ),
    "zerodha": (
        "Date,Open,High,Low,Close,Volume",
        "{t:%a %b %d %Y %T} GMT+0000 (Coordinated Universal Time)," + P + ",{v}",
        UTC,
    ),
    "algoseek": (
        "Date,Ticker,TimeBarStart,FirstTradePrice,HighTradePrice,LowTradePrice,LastTradePrice,"
        "VolumeWeightPrice,Volume,TotalTrades",
        "{t:%Y%m%d},IBM,{t:%H:%M}," + P + ",{c},{v},4",
        HOURLY,
    ),
    "b3": (
        "DATPRE;CODNEG;PREABE;PREMAX;PREMIN;PREMED;PREULT;QUATOT",
        "{t:%Y%m%d};PETR4;{o};{h};{l};{o};{c};{v}",
        DAILY,
    ),
    "compustat": (
        "gvkey,iid,datadate,tic,cshtrd,prccd,prchd,prcld,prcod",
        "001690,01,{t:%Y%m%d},AAPL,{v},{c},{h},{l},{o}",
        DAILY,
    ),
    "hyperliquid": ("T,c,h,i,l,n,o,s,t,v", "{s}999,{c},{h},1h,{l},4,{o},BTC,{s}000,{v}", UTC),
    "tonghuashun": (
        "时间\t开盘\t最高\t最低\t收盘\t涨幅\t总手",
        "{t:%F},一\t{o}\t{h}\t{l}\t{c}\t1%\t{v}",
        DAILY,
    ),
    "yahoo's page": (
        "Date\tOpen\tHigh\tLow\tClose Close price adjusted.\t"
        "Adj Close Adjusted close price too.\tVolume",
        "{t:%b %d, %Y}\t{o}\t{h}\t{l}\t{c}\t{a}\t{v:,.0f}",
        DAILY,
    ),
    "single quotes": (
        "'Date','Open','High','Low','Close','Volume'",
        "'{t}','{o}','{h}','{l}','{c}','{v}'",
        HOURLY,
    ),
    "aligned with spaces": (
        "      Date     Open    High     Low   Close  Adj Close   Volume",
        " {t:%F %H:%M}  {o:9.2f} {h:9.2f} {l:9.2f} {c:9.2f} {a:9.2f}  {v}",
        HOURLY,
    ),
    "markdown": (
        "```\n| Date | Open | High | Low | Close | Volume |\n|---|---|---|---|---|---|",
        "| {t:%F} | {o} | {h} | {l} | {c} | {v} |",
        DAILY,
    ),
    "columns numbered by pandas": (",0,1,2,3,4,5", "{i},{s}000," + P + ",{v}", UTC),
    "a row number beyond 10,000": (
        "index,Date,Open,High,Low,Close,Volume",
        "2{i:04},{t:%F}," + P + ",{v}",
        DAILY,
    ),
    "whole lines in quotes": ('"Date,Open,High,Low,Close,Volume"', '"{t:%F},' + P + ',{v}"', DAILY),
    "a separator after each row": (
        "Date,Open,High,Low,Close,Volume",
        "{t:%F}," + P + ",{v},",
        DAILY,
    ),
    "a separator after the header": (
        "Date,Open,High,Low,Close,Volume,",
        "{t:%F}," + P + ",{v}",
        DAILY,
    ),
    "units and groups around the header": (
        "sep=;\n;Prices;;;;Activity\nDate;Open (€);High (€);Low (€);Close (€);Volume\n;€;€;€;€;pcs",
        "{t:%F};" + DE + ";{v}",
        DAILY,
    ),
}


@pytest.mark.parametrize("name", ["yahoo's page", "aligned with spaces"])
def test_a_layouts_adjusted_close_becomes_its_close(name):
    header, row, bars = LAYOUTS[name]
    assert load(lines(header, row, bars))["close"].tolist() == pytest.approx(
        (0.8 * bars["close"]).tolist(), abs=0.005
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_loads_without_options_or_warnings(name):
    header, row, bars = LAYOUTS[name]
    adjust = (
        False if name in ("tiingo", "quantmod", "yahoo's page", "aligned with spaces") else None
    )
    assert_same(load(lines(header, row, bars), adjust=adjust), bars)


@pytest.mark.parametrize("separator", ["~", "^", ":", "\x01", "，"])
@pytest.mark.parametrize("header", ["Date,Open,High,Low,Close,Volume", ""])
def test_any_mark_can_be_the_separator(separator, header):
    assert_same(load([line.replace(",", separator) for line in lines(header)]))


@pytest.mark.skipif(not VENDORS.is_dir(), reason="the vendors' files are not in the repository")
@pytest.mark.parametrize("path", sorted(VENDORS.glob("*.csv")), ids=lambda path: path.stem)
def test_a_real_vendors_file_loads_to_its_known_values(path):
    expected = json.loads((VENDORS / "expected.json").read_bytes())[path.name]
    bars = load_quietly(path.read_bytes())
    if path.stem == "yahoo_classic":  # a dividend payer, whose known values are its quoted prices
        assert bars["close"].tolist() == pd.read_csv(path)["Adj Close"].dropna().tolist()
        bars = load_quietly(path.read_bytes(), adjust=False)
    assert len(bars) == expected["valid_bars"]
    for row, end in ((0, "first"), (-1, "last")):
        assert bars.index[row].isoformat() == expected[end].pop("timestamp")
        assert bars.iloc[row].to_dict() == {k: v or 0.0 for k, v in expected[end].items()}


def test_the_demo_bars_are_twenty_years_of_the_nasdaq():
    bars = demo_bars()
    assert len(bars) == 5031
    assert (bars.index[0], bars.index[-1]) == (
        pd.Timestamp("1999-01-04"),
        pd.Timestamp("2018-12-31"),
    )


FRAMES = {
    "clean": lambda bars: bars,
    "capitals": lambda bars: bars.rename(columns=str.upper),
    "time in a column": lambda bars: bars.reset_index(),
    "time as text": lambda bars: bars.set_axis(bars.index.strftime("%d/%m/%Y").rename(None)),
    "time as date objects": lambda bars: bars.set_axis(bars.index.date),
    "time as periods": lambda bars: bars.to_period("D"),
    "time as integers": lambda bars: bars.set_axis(bars.index.strftime("%Y%m%d").astype(int)),
    "time in seconds": lambda bars: bars.set_axis(bars.index.as_unit("s")),
    "numbers as text": lambda bars: bars.astype(str),
    "numbers as objects": lambda bars: bars.astype(object),
    "nullable numbers": lambda bars: bars.convert_dtypes(),
    "no names": lambda bars: bars.set_axis(range(5), axis=1),
    "a ticker level": lambda bars: pd.concat({"SPY": bars}, axis=1).swaplevel(axis=1),
    "a ticker index": lambda bars: pd.concat({"SPY": bars}, names=["symbol"]),
    "other columns": lambda bars: bars.assign(note="x", tags=[[1]] * len(bars), day=1, flag=True),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_dataframe_loads_and_is_left_unchanged(name):
    frame = FRAMES[name](DAILY.copy())
    before = frame.copy()
    assert_same(load_bars(frame))
    pd.testing.assert_frame_equal(frame, before)


def test_a_dataframe_keeps_its_time_zone():
    bars = UTC.tz_convert("Asia/Tokyo")
    assert_same(load_bars(bars), bars)


def test_the_result_can_be_edited_without_touching_the_source():
    source = DAILY.copy()
    bars = load_bars(source)
    bars.iloc[0] = 1.0
    assert_same(source)
