import ast
import builtins
import copy
import pickle
import re
from pathlib import Path

import gymnasium as gym
import pandas as pd
import pytest

import fox_envs
from fox_envs import (
    BarsError,
    BarsWarning,
    Features,
    LeakWarning,
    Option,
    Refusal,
    TradingEnv,
    load_bars,
)
from tests.envs.prices.writing import DAILY, lines, load
from tests.envs.samples import random_walk

SOURCES = sorted(Path(fox_envs.__file__).parent.rglob("*.py"))
AMBIGUOUS = ["Date,Close", "01/02/2024,5", "02/02/2024,6"]


def refusal(source, **options):
    with pytest.raises(BarsError) as caught:
        load_bars(source, **options)
    return caught.value


def written(folder, rows):
    (folder / "a.csv").write_text("\n".join(rows))
    return folder / "a.csv"


def test_an_error_is_rendered_with_keywords_or_flags_and_under_any_name(tmp_path):
    path = written(tmp_path, AMBIGUOUS)
    error = refusal(path)
    cause = "the dates are ambiguous: '01/02/2024' on line 2 could be day first or month first."
    assert error.source == str(path)
    assert Option("dayfirst", "True") in error.parts
    assert error.args == (str(error),) == (error.render(),)
    assert str(error) == f"{path}: {cause} Set dayfirst=True or dayfirst=False."
    assert error.render("b", flags=True) == f"b: {cause} Set --dayfirst=True or --dayfirst=False."
    assert error.render("").startswith(cause)


@pytest.mark.parametrize(
    ("option", "keyword", "flag"),
    [
        (Option("max_bytes"), "max_bytes=", "--max-bytes"),
        (Option("decimal", '","'), 'decimal=","', '--decimal=","'),
        (Option("columns", '{"close": 4}'), 'columns={"close": 4}', '--columns "{"close": 4}"'),
    ],
)
def test_an_option_has_two_spellings(option, keyword, flag):
    assert (str(BarsError(option)), BarsError(option).render(flags=True)) == (keyword, flag)


def test_a_users_text_that_looks_like_an_option_is_left_alone():
    error = refusal(DAILY.rename(columns={"volume": "symbol=x"}), extra=["columns={a}"])
    text = error.render(flags=True)
    assert text.startswith("--extra (or a feature) names 'columns={a}', but")
    assert "'symbol=x'" in text


def test_notes_have_fields_and_attrs_keep_plain_text(tmp_path):
    path = written(tmp_path, lines())
    with pytest.warns(BarsWarning) as caught:
        bars = load_bars(path, symbol="X")
    unused = "symbol='X' was not used, since no symbols are named"
    assert [str(each.message) for each in caught] == [f"{path}: {unused}"]
    assert caught[0].message.render("", flags=True) == f"--{unused}"
    assert {type(note) for note in bars.attrs["notes"]} == {str}
    bars.copy().to_parquet(tmp_path / "a.parquet")
    assert pd.read_parquet(tmp_path / "a.parquet").attrs == bars.attrs


@pytest.mark.filterwarnings("error")
def test_on_note_takes_the_place_of_warnings(tmp_path):
    notes = []
    bars = load_bars(written(tmp_path, lines()), symbol="X", on_note=notes.append)
    assert [note.render("") for note in notes] == bars.attrs["notes"]
    assert [note.is_warning for note in notes] == [True, False, False]
    assert notes[0].source == str(tmp_path / "a.csv")
    assert notes[0].render("b", flags=True).startswith("b: --symbol='X' was")


def test_a_leak_is_a_warning_of_its_own_that_names_the_column():
    bars = random_walk(300)
    with pytest.warns(LeakWarning) as caught:
        Features.fit(bars.assign(tip=bars["close"].pct_change().shift(-1)), ["tip"])
    assert [each.message.column for each in caught] == ["tip"]


@pytest.mark.parametrize(
    "original",
    [
        BarsError("text"),
        BarsError("set ", Option("symbol"), source="a.csv"),
        BarsWarning("set ", Option("adjust", "True"), source="a.csv"),
        LeakWarning("text", column="tip"),
    ],
    ids=repr,
)
def test_errors_and_warnings_keep_their_fields_when_pickled_or_copied(original):
    for twin in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
        assert (type(twin), twin.args, vars(twin)) == (
            type(original),
            original.args,
            vars(original),
        )


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda: load(AMBIGUOUS), ValueError),
        (lambda: load_bars("absent.csv"), FileNotFoundError),
        (lambda: load_bars(DAILY, on_note=[]), TypeError),
        (lambda: Features(lookback=0), ValueError),
        (lambda: Features(lookback="long"), TypeError),
        (lambda: TradingEnv(DAILY).step(0), gym.error.ResetNeeded),
    ],
)
def test_a_refusal_is_also_the_class_that_fits(call, kind):
    with pytest.raises(kind) as caught:
        call()
    twin = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(twin, Refusal)
    assert str(twin) == str(caught.value)


def nodes(kind):
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in SOURCES)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def test_nothing_raises_a_bare_built_in():
    raised = {ast.unparse(node.exc).partition("(")[0] for node in nodes(ast.Raise) if node.exc}
    assert "BarsError" in raised
    assert not raised & set(dir(builtins))


def test_no_message_names_an_option_in_its_text():
    keyword = re.compile(rf"(?<!`)\b({'|'.join(load_bars.__kwdefaults__)})=")
    assert [node.value for node in nodes(ast.Constant) if keyword.search(str(node.value))] == []
