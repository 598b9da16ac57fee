# ruff: noqa: RUF001
import pytest

from fox_envs import BarsError, BarsWarning
from tests.envs.prices.writing import DAILY, HEADER, assert_same, lines, load, with_cell


def spelt(price, volume="{v}", separator=";", bars=DAILY):
    cells = ["{t:%Y-%m-%d}", *(price.replace("{p", "{" + name) for name in "ohlc"), volume]
    return lines(HEADER.replace(",", separator), separator.join(cells), bars)


@pytest.mark.parametrize(
    "price",
    [
        *("{p:de}", "{p:de,.2f}", "{p:fr,.2f}", "{p:ch,.2f}", "{p:,.2f}", "{p:.6e}", "{p:de.6E}"),
        *("${p:,.2f}", "{p:de,.2f} €", "R$ {p:de,.2f}", "USD {p}", "{p:fr,.2f} zł", "₹{p}"),
        *(" {p} ", "+{p}", '="{p}"', "'{p}", ' "{p:,.2f}"'),
    ],
)
def test_a_spelling_of_prices_is_read(price):
    assert_same(load(spelt(price)))


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *[("1.2M", 1.2e6), ("65.59K", 65_590), ("2.01 B", 2.01e9), ("3bn", 3e9), ("1.5万", 15_000)],
        *[('"1,234"', 1234), ('"17,40,419"', 1_740_419), ("1 234 567", 1_234_567), ("１２", 12)],
        *[("1.5만", 15_000), ("2억", 2e8), ("1200원", 1200), ("1200 Kč", 1200)],
    ],
)
def test_a_spelling_of_volume_is_read_exactly(cell, value):
    assert load(with_cell(lines(), 2, 5, cell))["volume"].iloc[0] == value


@pytest.mark.parametrize("cell", ["", "null", "NaN", "N/A", "-", "#N/A", "#DIV/0!", "None", "$-"])
def test_a_missing_close_drops_its_row_with_a_notice(cell):
    with pytest.warns(BarsWarning, match=r"dropped 1 row with a missing price \(line 4\)"):
        assert_same(load(with_cell(lines(), 4, 4, cell)), DAILY.drop(DAILY.index[2]))


@pytest.mark.parametrize(
    "cell", ["about 5", "15OO.1", "1.2.3", '"12,34.5"', '"1500,5"', "12 34", "ERR"]
)
def test_an_unreadable_number_is_refused_by_line_and_column(cell):
    with pytest.raises(BarsError, match=f"'{cell.strip(chr(34))}' on line 7, column 'High'"):
        load(with_cell(lines(), 7, 2, cell))


WHOLE = DAILY.round().assign(volume=500.0)
SMALL = (WHOLE / 1000).assign(volume=500.0)


@pytest.mark.parametrize(
    ("price", "thousands", "fraction"), [("{p:,.0f}", ".", ","), ("{p:de,.0f}", ",", ".")]
)
def test_a_mark_that_could_be_either_needs_the_option(price, thousands, fraction):
    text = spelt(price, bars=WHOLE)
    with pytest.raises(BarsError, match=r"on line 2, column 'Open'.*decimal="):
        load(text)
    assert_same(load(text, decimal=thousands), WHOLE)
    assert_same(load(text, decimal=fraction), SMALL)


def test_another_column_can_decide_the_mark():
    assert_same(load(spelt("{p:de,.0f}", "{k:de}K", bars=WHOLE)), WHOLE)
    text = spelt("{p:de,.0f}", bars=WHOLE)
    assert_same(load([text[0] + ";Change"] + [line + ";0,25%" for line in text[1:]]), WHOLE)


def test_three_decimals_in_a_plain_csv_are_decimals():
    assert_same(load(spelt("{p:.3f}", separator=",", bars=SMALL)), SMALL)


def test_three_decimals_beside_ungrouped_volumes_are_decimals_with_a_warning():
    bars = SMALL.assign(volume=12_345.0)
    with pytest.warns(BarsWarning, match="decimal="):
        assert_same(load(spelt("{p:.3f}", bars=bars)), bars)


def test_a_decimal_option_that_contradicts_the_file_is_refused():
    with pytest.raises(BarsError, match="decimal="):
        load(lines(), decimal=",")


def test_prices_in_32nds_are_not_taken_for_swiss_thousands():
    rows = [HEADER, "2024-01-02,110'160,110'200,110'100,110'165,5"]
    with pytest.raises(BarsError, match=r"32nds.*decimal="):
        load(rows)
    assert load(rows, decimal=".")["close"].item() == 110_165
    assert load([HEADER, "2024-01-02,110'160,110'900,110'100,110'165,5"])["high"].item() == 110_900
