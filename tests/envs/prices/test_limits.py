"""Each limit is tried in a process whose memory and CPU time are capped."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.envs.prices.writing import DAILY, HEADER, ROW, assert_same, lines, load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

TEXT = "\n".join(lines()).encode() + b"\n"
MB = 1 << 20
CAPPED = """
import json, resource, sys, time
import psutil
from fox_envs import BarsError, load_bars

cap = psutil.Process().memory_info().data + (1 << 30)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 15, resource.RLIM_INFINITY))
    try:
        print(json.dumps(f"loaded {len(load_bars(path))} bars"), flush=True)
    except BarsError as error:
        print(json.dumps(str(error)), flush=True)
"""


def feather_of_zeros():
    batch = pa.record_batch({"close": np.zeros(8 * MB)})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(file := io.BytesIO(), batch.schema, options=options) as writer:
        for _ in range(33):
            writer.write_batch(batch)
    return file.getvalue()


def parquet_of_one_long_text():
    column = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["x" * MB])
    table = pa.table({"note": column})
    pq.write_table(
        table, file := io.BytesIO(), store_schema=False, dictionary_pagesize_limit=9 * MB
    )
    return file.getvalue()


def workbook_with_a_stray_cell():
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(file := io.BytesIO())
    return file.getvalue()


def workbook_that_unpacks_to_much():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        book.writestr("[Content_Types].xml", "")
        book.writestr("xl/workbook.xml", "")
        book.getinfo("xl/workbook.xml").file_size = 600 * MB
    return file.getvalue()


def zip_that_unpacks_to_much():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("prices.csv", TEXT)
        archive.getinfo("prices.csv").file_size = 3000 * MB
    return file.getvalue()


def json_with_new_keys_on_each_row():
    return json.dumps([{f"k{n}": n} for n in range(40_000)]).encode()


LINE = "longer than the limit of 1,048,576 bytes"
CASES = {
    "one line": (lambda: b"1," * MB, "line 1 is " + LINE),
    "a long line among rows": (lambda: TEXT + b"x" * 2 * MB + b"\n" + TEXT, "line 62 is " + LINE),
    "an open quote": (lambda: b'"' + b"a," * 400_000, "neither a header nor"),
    "columns": (lambda: b"1," * 60_000, "the limit is 50,000"),
    "blank lines": (lambda: TEXT + b"\n" * 50 * MB, "limit of 10,000,000"),
    "ragged lines": (lambda: TEXT * 9 + b"a,b,c\n" * 1_100_000, "limit of 1,000,000"),
    "zstd": (lambda: pa.compress(b"1,2\n" * MB, "zstd", True) * 600, "limit of 2,147,483,648"),
    "zip": (zip_that_unpacks_to_much, "limit of 2,147,483,648 bytes"),
    "feather": (feather_of_zeros, "limit of 2,147,483,648 bytes"),
    "parquet": (parquet_of_one_long_text, "limit of 2,147,483,648 bytes"),
    "a stray cell": (workbook_with_a_stray_cell, "the limit is 33,554,432 cells"),
    "a workbook": (workbook_that_unpacks_to_much, "limit of 536,870,912 bytes"),
    "json keys": (json_with_new_keys_on_each_row, "40,000 by 40,000 cells"),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (make, _) in CASES.items():
        (folder / name).write_bytes(make())
    command = [sys.executable, "-c", CAPPED, *CASES]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    found = dict(zip(CASES, map(json.loads, done.stdout.splitlines()), strict=False))
    return dict.fromkeys(CASES, f"exit {done.returncode}: {done.stderr}") | found


@pytest.mark.parametrize("name", CASES)
def test_a_size_past_its_limit_is_refused(answers, name):
    assert CASES[name][1] in answers[name]


def test_json_has_an_eighth_of_the_size_limit():
    data = DAILY.to_json(date_format="iso").encode()
    assert_same(load(data, max_bytes=8 * len(data)))
    with pytest.raises(ValueError, match=r"the JSON is larger.*1/8.*max_bytes="):
        load(data, max_bytes=8 * len(data) - 1)


def test_a_file_that_packs_unusually_well_loads_whole():
    assert_same(load(gzip.compress("\n".join(lines(row=ROW + " " * 5000)).encode())))


def test_long_lines_within_the_limit_load():
    notes = ",x" + "x" * 100_000
    assert_same(load(lines(HEADER + ",note" * 6, ROW + notes * 6, DAILY[:6])), DAILY[:6])
