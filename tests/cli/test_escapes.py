"""Names come from files and folders, and a terminal must not act on what is in them."""

import re
import sys
from pathlib import Path

import pytest

from fox_agent.errors import Refusal, printable
from fox_agent.experiment import Run
from fox_agent.io import checksums
from fox_agent.io.files import read_json, write_json
from tests.evaluation.prices import make_bars

NAME, SHOWN = "\x1b[31m\x07\x9b\u202e[bold]A", r"\x1b[31m\x07\x9b\u202e[bold]A"


def is_shown_as_text(text):
    return SHOWN in text and not re.search("[\x1b\x07\x9b\u202e]", text)


def test_only_what_a_terminal_acts_on_is_escaped():
    assert printable("a\r\nb\t\x00\x7f\udcff") == r"a\r\nb\t\x00\x7f\udcff"
    assert printable("Nestlé 株式 C:\\runs") == "Nestlé 株式 C:\\runs"


@pytest.mark.skipif(sys.platform == "win32", reason="allows no such file names")
@pytest.mark.parametrize("kind", ["", "--portfolio"])
def test_a_name_is_shown_as_text_by_every_command(fox, tiny, kind, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    files, out = [Path(f"{NAME}.csv"), Path("b.csv")], Path(NAME)
    for seed, path in enumerate(files):
        make_bars(300, seed=seed).to_csv(path)
    trained = fox("train", *files, tiny, kind, "--epochs 1 --out", out)
    predicted = fox("predict", out, *files)
    for text in (trained.out, trained.err, predicted.out, predicted.err, repr(Run.open(out))):
        assert is_shown_as_text(text), text
    assert is_shown_as_text(fox("train", *files, "--out", out).error)
    assert is_shown_as_text(fox("predict", out, Path(f"{NAME}-gone.csv")).error)

    Path(out).rename("sent")
    metrics = read_json(Path("sent/metrics.json"))
    metrics["verdict"]["headline"] = NAME
    with checksums.rewriting(Path("sent"), ["metrics.json"]):
        write_json(Path("sent/metrics.json"), metrics)
    assert is_shown_as_text(repr(Run.open("sent")))
    assert is_shown_as_text(fox("predict sent", *files).out.splitlines()[-1])


def test_a_refusal_in_python_shows_a_name_as_text():
    with pytest.raises(Refusal) as refusal:
        Run.open(NAME)
    assert is_shown_as_text(str(refusal.value))
