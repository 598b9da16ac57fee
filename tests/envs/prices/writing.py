"""Write known bars in any layout, and compare what is read back."""

import io
import warnings

import pandas as pd

from fox_envs import BarsWarning, load_bars
from tests.envs.samples import random_walk

DAILY = random_walk(60)
HOURLY = random_walk(60, freq="7h", start="2023-12-05 09:30")
UTC = HOURLY.tz_localize("UTC")
HEADER = "Date,Open,High,Low,Close,Volume"
ROW = "{t:%Y-%m-%d},{o},{h},{l},{c},{v}"


class Number(float):
    """Formats as a float does. A leading "de", "fr" or "ch" picks that country's marks."""

    def __format__(self, spec):
        marks = {"de": ".,", "fr": "\u202f,", "ch": "'."}.get(spec[:2])
        text = float.__format__(self, (spec[2:] if marks else spec) or ".12g")
        return text.translate(str.maketrans(",.", marks)) if marks else text


def lines(header=HEADER, row=ROW, bars=DAILY):
    """`row` can use t, o, h, l, c, v, k (thousands of v), s (epoch seconds), x (serial day), i."""
    result = header.split("\n") if header else []
    for i, (time, *values) in enumerate(bars.itertuples()):
        fields = dict(zip("ohlcv", map(Number, values), strict=True))
        seconds = int(time.timestamp())
        more = {"k": Number(values[4] / 1000), "x": Number(seconds / 86_400 + 25_569)}
        result.append(
            row.format(t=time, s=seconds, i=i, a=Number(values[3] * 0.8), **fields, **more)
        )
    return result


def load(content, **options):
    """From bytes or a list of lines. Any warning is an error, unless the caller expects it."""
    data = content if isinstance(content, bytes) else ("\n".join(content) + "\n").encode()
    return load_bars(io.BytesIO(data), **options)


def load_quietly(content, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BarsWarning)
        return load(content, **options)


def assert_same(bars, expected=DAILY):
    pd.testing.assert_frame_equal(bars, expected, check_exact=True)


def with_cell(rows, line, column, text):
    """A copy with one cell replaced. Lines count from 1."""
    cells = rows[line - 1].split(",")
    cells[column] = text
    return [*rows[: line - 1], ",".join(cells), *rows[line:]]
