import bz2
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest

from fox_envs import BarsError, load_bars
from tests.envs.prices.writing import DAILY, assert_same, lines, load

TEXT = "\n".join(lines())


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": lambda data: zipped({"a/x.csv": data, "__MACOSX/a/._x.csv": "", "readme.txt": "hi"}),
}


@pytest.mark.parametrize("name", PACKERS)
def test_compression_is_told_from_the_content_and_damage_is_refused(name):
    packed = PACKERS[name](TEXT.encode())
    assert_same(load(packed))
    with pytest.raises(BarsError, match="damaged or incomplete"):
        load(packed[: len(packed) // 2])


@pytest.mark.parametrize("name", PACKERS)
def test_the_size_limit_applies_after_decompression(name):
    with pytest.raises(BarsError, match=r"limit of 50,000 bytes.*max_bytes="):
        load(PACKERS[name](TEXT.encode() * 30), max_bytes=50_000)


def test_a_file_past_the_default_limit_is_refused_without_being_read(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(BarsError, match=r"huge.csv.*2,147,483,648"):
        load_bars(tmp_path / "huge.csv")


def test_parquet_and_tar_files_load(tmp_path):
    DAILY.to_parquet(tmp_path / "a.parquet")
    DAILY.to_csv(tmp_path / "a.csv.tar.gz")
    assert_same(load_bars(tmp_path / "a.parquet"))
    assert_same(load_bars(str(tmp_path / "a.csv.tar.gz")))
    with pytest.raises(BarsError, match="Parquet file is damaged"):
        load((tmp_path / "a.parquet").read_bytes()[:-20])


@pytest.mark.parametrize("end", ["\r", "\r\n", "\r\r\n", "\n\n"])
def test_any_line_end_will_do(end):
    assert_same(load_bars(io.StringIO(end.join(lines()), newline="")))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (b"Date,Open,High,Low,Close\n", "no rows"),
        (b"Too many requests", "begins with 'Too many requests'"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b'{"error": "rate limit"}', "JSON"),
        (bytes(range(256)), "not a text file"),
        (zipped({"[Content_Types].xml": ""}), "save the sheet as CSV"),
        (zipped({"a.csv": TEXT, "b.csv": TEXT}), "'a.csv', 'b.csv'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_price_table_is_named(data, message):
    with pytest.raises(BarsError, match=message):
        load(data)


def test_a_bad_source_or_option_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.csv"):
        load_bars(tmp_path / "absent.csv")
    with pytest.raises(BarsError, match="folder"):
        load_bars(tmp_path)
    with pytest.raises(TypeError, match="not int"):
        load_bars(3)
    for option in ({"decimal": ";"}, {"dayfirst": "yes"}, {"max_bytes": 0}, {"columns": "close"}):
        with pytest.raises((ValueError, TypeError), match=next(iter(option))):
            load_bars(DAILY, **option)
