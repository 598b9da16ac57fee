# ruff: noqa: RUF001
import sys

import pytest

from fox_envs import BarsError
from tests.envs.prices.writing import DAILY, HEADER, ROW, assert_same, lines, load

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("encoding", "header"),
    [
        ("utf-8-sig", "Date,Open,High,Low,Close,Volume"),
        ("utf-16", "Date,Open,High,Low,Close,Volume"),
        ("utf-16-le", "Date,Open,High,Low,Close,Volume"),
        ("utf-16-be", "Date,Open,High,Low,Close,Volume"),
        ("utf-32", "Date,Open,High,Low,Close,Volume"),
        ("cp1252", "Datum,Eröffnung,Höchst,Tiefst,Schluss,Stück"),
        ("cp1250", "Data,Otwarcie,Najwyższy,Najniższy,Zamknięcie,Wolumen"),
        ("cp1251", "Дата,Открытие,Максимум,Минимум,Закрытие,Объем"),
        ("cp1254", "Tarih,Açılış,Yüksek,Düşük,Kapanış,Hacim"),
        ("gbk", "日期,开盘价,最高价,最低价,收盘价,成交量"),
        ("big5", "日期,開盤價,最高價,最低價,收盤價,成交股數"),
        ("shift_jis", "日付,始値,高値,安値,終値,出来高"),
        ("euc_kr", "날짜,시가,고가,저가,종가,거래량"),
    ],
)
def test_the_encoding_is_found(encoding, header):
    assert_same(load("\r\n".join(lines(header)).encode(encoding)))


def test_an_encoding_can_be_given():
    data = "\n".join(lines("Дата,Открытие,Максимум,Минимум,Закрытие,Объем")).encode("koi8_r")
    assert_same(load(data, encoding="koi8_r"))
    for wrong in ("utf-8", "no-such"):
        with pytest.raises(BarsError, match="encoding="):
            load(data, encoding=wrong)


def encoded(rows, encoding):
    return "\n".join(rows).encode(encoding)


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_is_read_in_either_byte_order(encoding, mark):
    rows = lines(mark + "Дата;Открытие;Максимум;Минимум;Закрытие;Объем", ROW.replace(",", ";"))
    assert_same(load(encoded(rows[:4], encoding)), DAILY[:3])


@pytest.mark.parametrize(
    ("encoding", "header", "row"),
    [
        ("utf-8", HEADER, ROW.replace("{c}", "₹{c}")),
        ("cp1252", HEADER, ROW.replace("{c}", "£{c}")),
        ("cp1252", HEADER, ROW.replace("{c}", "{c}\xa0€")),
        ("cp1252", "Société Générale\n" + HEADER, ROW.replace("{c}", "£{c}")),
        ("cp1251", HEADER.replace("Volume", "Объем"), ROW),
        ("cp950", HEADER.replace("Low", "低"), ROW),
        ("cp949", HEADER.replace("Volume", "成交量"), ROW),
        ("cp950", HEADER, ROW.replace("{c}", "{c}元")),
        *[
            (encoding, HEADER, ROW.replace("{t:%Y-%m-%d}", date))
            for encoding, date in [
                ("gb18030", "{t.year}年{t.month}月{t.day}日"),
                ("cp950", "{t.year}年{t.month}月{t.day}日"),
                ("cp932", "{t.year}年{t.month}月{t.day}日"),
                ("cp949", "{t.year}년 {t.month}월 {t.day}일"),
            ]
        ],
    ],
)
def test_a_few_letters_among_numbers_are_enough(encoding, header, row):
    bars = load(encoded(lines(header, row), encoding))
    assert_same(bars)
    said = [note for note in bars.attrs["notes"] if note.startswith("read the text")]
    assert said == [f"read the text as {encoding}"] * (encoding != "utf-8")


def test_accents_that_stand_alone_are_western():
    bars = load(encoded([HEADER, "13 fév 2020,£2,£4,£1,£3,9"], "cp1252"))
    assert bars.loc["2020-02-13"].tolist() == [2, 4, 1, 3, 9]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_sign_may_come_late(encoding):
    rows = lines(row=ROW + " " * 100)
    rows[-1] = lines(row=ROW.replace("{c}", "{c} €"))[-1]
    assert_same(load(encoded(rows, encoding)))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_zeros_that_pad_a_file_do_not_make_it_wide(encoding):
    rows = lines("Nestlé\n" + HEADER)[:5]
    assert_same(load(encoded(rows, encoding) + bytes(3000)), DAILY[:3])


def test_utf8_needs_no_detector(monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert_same(load(lines("Nestlé\n" + HEADER)))
