# ruff: noqa: RUF001
import io

import chardet
import pytest

from fox_envs import BarsError, Option, load_assets
from tests.envs.prices.writing import DAILY, HEADER, ROW, assert_same, lines, load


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
        ("cp1251", HEADER.replace("Volume", "Объем"), ROW),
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
    data = encoded(lines(header, row), encoding)
    assert_same(bars := load(data))
    said = [note.split()[-1] for note in bars.attrs["notes"] if note.startswith("read the text")]
    assert [data.decode(name) for name in said] == [data.decode(encoding)] * (encoding != "utf-8")


CODE_PAGES = ["cp1250", "cp1251", "cp1252", "cp1254", "gb18030", "cp932", "cp949", "big5hkscs"]
CLOSE_FIRST = "{t:%Y-%m-%d},{c},{h},{l},{o},{v}"


@pytest.mark.parametrize("detected", [None, *CODE_PAGES], ids=lambda name: name or "chardet")
@pytest.mark.parametrize(
    ("encoding", "header", "row"),
    [
        ("cp1252", "Société Générale\n" + HEADER, ROW.replace("{c}", "£{c}")),
        ("cp1252", "Date,Clôture,Haut,Bas,Ouverture,Volume", CLOSE_FIRST),
        ("cp1250", HEADER, ROW.replace("{c}", "{c} zł")),
        ("cp1251", "Дата,Закрытие,Максимум,Минимум,Открытие,Объем", CLOSE_FIRST),
        ("koi8_r", "Дата,Закрытие,Максимум,Минимум,Открытие,Объем", CLOSE_FIRST),
        ("mac_roman", "Datum,Eröffnung,Höchst,Tiefst,Schluss,Stück", ROW),
        ("cp950", HEADER.replace("Low", "低"), ROW),
        ("cp949", HEADER.replace("Volume", "成交量"), ROW),
        ("cp932", HEADER, ROW.replace("{t:%Y-%m-%d}", "{t.year}年{t.month}月{t.day}日")),
    ],
)
def test_whatever_is_detected_the_bars_are_right_or_a_message_names_the_encoding(
    encoding, header, row, detected, monkeypatch
):
    if detected:
        monkeypatch.setattr(chardet, "detect", lambda *_, **__: {"encoding": detected})
    data, notes = encoded(lines(header, row, DAILY[:4]), encoding), []
    try:
        is_right = load(data, on_note=notes.append).equals(DAILY[:4])
        messages = [note for note in notes if note.is_warning]
    except BarsError as error:
        is_right, messages = False, [error]
    assert is_right or any(Option("encoding") in message.parts for message in messages)
    assert_same(load(data, encoding=encoding), DAILY[:4])


def test_a_table_of_assets_names_the_encoding_too(monkeypatch):
    monkeypatch.setattr(chardet, "detect", lambda *_, **__: {"encoding": "cp1251"})
    data = encoded(lines("Date,AAA,BBB", "{t:%F},£{o},£{c}"), "cp1252")
    with pytest.raises(BarsError, match=r"read as cp1251.*encoding="):
        load_assets(io.BytesIO(data))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_sign_may_come_late(encoding):
    rows = lines(row=ROW + " " * 100)
    rows[-1] = lines(row=ROW.replace("{c}", "{c} €"))[-1]
    assert_same(load(encoded(rows, encoding)))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_zeros_that_pad_a_file_do_not_make_it_wide(encoding):
    rows = lines("Nestlé\n" + HEADER)[:5]
    assert_same(load(encoded(rows, encoding) + bytes(3000)), DAILY[:3])


@pytest.mark.parametrize("title", ["Nestlé", "£", "\xa0", "株", "📈", "終値é" * 900], ids=len)
def test_utf8_is_detected_from_one_letter_and_from_a_sample_cut_within_one(title):
    assert not any("read the text" in note for note in load([title, *lines()]).attrs["notes"])
