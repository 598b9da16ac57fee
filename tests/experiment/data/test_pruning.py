"""A stored feature holds what it uses, and no secret that it merely had in reach."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from fox_agent.experiment import Run, train
from fox_agent.experiment.data import user_code
from fox_agent.experiment.data.feature_functions import FeatureFunctions
from fox_agent.experiment.data.sources import RunSource
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import OLD_BARS, TINY

pytestmark = OLD_BARS

BARS = make_bars(300)
WORD, TOKEN = "swordfish", "sk-live-4f9a71c0be"
HEAD = """
import collections, configparser, dataclasses, enum, functools, os, pathlib, types
def mean(bars, window, key=None):
    return bars["close"].rolling(int(window)).mean()
"""
FEED = """
class Feed:
    def __init__(self):
        self.key, self.window = SECRET, 20
    def connect(self):
        return print(self.key, SECRET)
    def feature(self, bars):
        return mean(bars, self.window)
    __call__ = feature
feed = Feed()
"""
# Each defines f, a mean over 20 bars. SECRET becomes a literal.
IN_REACH = {
    "attribute": FEED + "f = lambda bars: mean(bars, feed.window)",
    "bound method": FEED + "f = feed.feature",
    "callable": FEED + "f = feed",
    "getattr": FEED + "f = lambda bars: mean(bars, getattr(feed, 'win' + 'dow'.lower()))",
    "helper": FEED + "def of(x): return x.window\nf = lambda bars: mean(bars, of(feed))",
    "closure": FEED + "f = (lambda x: lambda bars: mean(bars, x.window))(Feed())",
    "untaken branch": FEED + "f = lambda b: mean(b, feed.window if feed.window else feed.key)",
    "class": "class C: key = SECRET; window = 20\nf = lambda bars: mean(bars, C.window)",
    "slots": "class C: __slots__ = 'key', 'window'\nc = C(); c.key, c.window = SECRET, 20\n"
    "f = lambda bars: mean(bars, c.window)",
    "dataclass": "@dataclasses.dataclass\nclass C:\n key: str = SECRET\n window: int = 20\n"
    "c = C()\nf = lambda bars: mean(bars, c.window)",
    "namespace": "c = types.SimpleNamespace(key=SECRET, window='0020')\n"
    "f = lambda bars: mean(bars, c.window)",
    "namedtuple": "c = collections.namedtuple('C', 'key window')(SECRET, 20)\n"
    "f = lambda bars: mean(bars, c.window)",
    "dict": "C = {'api': {'key': SECRET}, 'key': 'close', 'window': 20}\n"
    "f = lambda bars: bars[C['key']].rolling(C['window']).mean()",
    "ordered dict": "C = collections.OrderedDict(key=SECRET.encode(), window=20)\n"
    "f = lambda bars: mean(bars, C.get('window'))",
    "opaque": "C = dict(a={SECRET}, b=pathlib.Path(SECRET), c={SECRET: 'mine'}, window=20)\n"
    "f = lambda bars: mean(bars, C['window'])",
    "ini": "C = configparser.ConfigParser(); C['x'] = dict(key=SECRET, window='20')\n"
    "f = lambda bars: mean(bars, C['x']['window'])",
    "list": "C = [SECRET, 20]\nf = lambda bars: mean(bars, C[1])",
    "long namedtuple": "c = collections.namedtuple('C', 'a b c d e key window')\n"
    "c = c(*'abcde', SECRET, '20')\nf = lambda bars: mean(bars, c.window)",
    "long record": "C = [*'abcdefgh', SECRET, 20]\nf = lambda bars: mean(bars, C[-1])",
    "argv": "C = ['run', '--user', 'al', '--password', SECRET, '--window', '20']\n"
    "f = lambda bars: mean(bars, C[-1])",
    "attrs": "import pandas as pd\nD = pd.DataFrame({'n': [20]}); D.attrs['key'] = SECRET\n"
    "f = lambda bars: mean(bars, D['n'][0])",
    "partial": "f = functools.partial(mean, window=20, key=SECRET)",
    "default": "def f(bars, key=SECRET, *, other=SECRET, window=20): return mean(bars, window)",
    "environ": "from os import environ\nf = lambda bars: mean(bars, environ['FOX_WINDOW'])",
    "copy of environ": "E = dict(os.environ)\nf = lambda bars: mean(bars, E['FOX_WINDOW'])",
    "module": "pathlib.Path('my_feed.py').write_text('KEY = %r; WINDOW = 20' % SECRET)\n"
    "import my_feed\nf = lambda bars: mean(bars, my_feed.WINDOW)",
}
TABLES = [
    "C = [*'abcdefgh', SECRET, '20']\nf = lambda bars: mean(bars, C[-1])",
    "C = {1: ('al', SECRET, 20), 2: SECRET}\nf = lambda bars: mean(bars, C[1][2])",
    "C = {'FY2020': SECRET, 'FY2021': 20}\nf = lambda bars: mean(bars, C['FY2021'])",
]
# Here nothing can stand in for a secret, which is known only by its looks.
UNAVOIDABLE = {
    "literal": "def c(): return {'key': SECRET, 'n': 20}\nf = lambda b: mean(b, c()['n'])",
    "made anew": FEED + "f = lambda bars: mean(bars, Feed().window)",
    "enum": "class C(enum.Enum): KEY = SECRET; WINDOW = 20\nf = lambda b: mean(b, C.WINDOW.value)",
    "key": "C = {SECRET: {'n': 5}, 'mine': {'n': 20}}\nf = lambda b: mean(b, C['mine']['n'])",
    "set literal": "f = lambda bars: mean(bars, 5 if bars.index.name in {SECRET, 'a'} else 20)",
}


def defined(code, secret=WORD):
    Path("mine.py").write_text(HEAD + code.replace("SECRET", repr(secret)))
    try:
        return user_code.find("mine.py:f", trusted=False)
    finally:
        Path("mine.py").unlink()


def stored(function, bars=BARS):
    """The bytes that a run would hold, and the function that it would get back."""
    series = {"bars": bars}
    features = FeatureFunctions.add_to(series, {"f": function})
    return features.packed(), features.load(series, RunSource())["f"]


@pytest.mark.parametrize("case", IN_REACH)
def test_a_secret_that_a_feature_does_not_use_is_not_stored(case, monkeypatch):
    monkeypatch.setenv("FOX_KEY", WORD)
    monkeypatch.setenv("FOX_WINDOW", "20")
    code, copy = stored(defined(IN_REACH[case]))
    sys.modules.pop("my_feed", None)
    assert WORD.encode() not in code
    np.testing.assert_array_equal(copy(BARS), BARS["close"].rolling(20).mean())


@pytest.mark.parametrize("code", TABLES)
@pytest.mark.parametrize(
    "secret", [TOKEN, "Tr0ub4dor&3!", "madeup pass 77", "correcthorsebattery", "Summer2020"]
)
def test_a_tables_unused_text_is_not_stored_unless_it_is_a_word_or_a_date(code, secret):
    assert secret.encode() not in stored(defined(code, secret))[0]


@pytest.mark.parametrize("case", UNAVOIDABLE)
def test_an_unused_credential_that_cannot_be_withheld_is_refused_and_not_shown(case):
    with pytest.raises(ValueError, match=r"'f' would store .* os\.environ") as refusal:
        stored(defined(UNAVOIDABLE[case], TOKEN))
    assert TOKEN[-8:] not in str(refusal.value)


@pytest.mark.parametrize(
    "secret",
    [
        "eyJhbGciOi.eyJzdWIiOiIx.SflKxwRJSMeK",
        "postgres://al:swordfish@db.example/x",
        "https://feed.example/bars?key=9f8e7d6c5b4a39281706",
        b"Zk3PqL0xVb7TnW2aYc9R",
    ],
)
def test_the_forms_of_a_credential(secret):
    with pytest.raises(ValueError, match="credential, in the code of c,"):
        stored(defined(UNAVOIDABLE["literal"], secret))


@pytest.mark.parametrize(
    "text",
    [
        *("High-Volatility", "20220801T0000", "01-September-2022", "2022-08-01T00:00:00Z"),
        *("sma20ema50rsi14macd9", "RollingMeanOfClose200", "IE00B4L5Y983", "AAPL220819C00150000"),
        "https://code.example/commit/9f8e7d6c5b4a39281706",
    ],
)
def test_other_text_that_only_later_bars_reach_is_stored_as_it_is(text):
    code = "S = {SECRET: 3}\nf = lambda b: b.close * S.get(SECRET if len(b) > 300 else '', 1)"
    later = make_bars(600)
    np.testing.assert_array_equal(stored(defined(code, text))[1](later), 3 * later["close"])


def test_a_credential_that_is_used_is_stored():
    function = defined("C = {SECRET: 20}\nf = lambda bars: mean(bars, C.get(SECRET, 5))", TOKEN)
    np.testing.assert_array_equal(stored(function)[1](BARS), function(BARS))


def test_no_file_of_a_run_or_of_its_refit_holds_the_secret_and_the_users_objects_are_whole():
    feature = defined(FEED + "Feed.spare = SECRET\nf = feed.feature")
    before = dict(vars(type(feature.__self__)))
    run = train(BARS, features={"f": feature}, out="run", progress=False, **TINY | {"epochs": 1})
    run.refit(out="live", progress=False)
    assert Run.open("live").predict(BARS)["time"] == BARS.index[-1].isoformat()
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in files if WORD.encode() in path.read_bytes()] == []
    assert Path("live/functions.pkl") in files
    assert before.items() <= vars(type(feature.__self__)).items()
    assert feature.__self__.key == WORD


@pytest.mark.parametrize(
    "code",
    [
        "P = {'window': 20, 'closed': 'both'}\nf = lambda bars: bars.close.rolling(**P).mean()",
        "D = {'2015-03-02', '2016-06-01'}\nf = lambda b: b.index.strftime('%Y-%m-%d').isin(D)",
        "E = {'2015-03-02': 'rates', '2016-06-01': 'jobs'}\n"
        "f = lambda bars: [len(E.get(day, '')) for day in bars.index.strftime('%Y-%m-%d')]",
        "S = {'FY2015': 5, 'FY2016': 10_002_016}\n"
        "f = lambda bars: [S[f'FY{year}'] for year in bars.index.year]",
        "S = {'Y2015': {'n': 1, 'is': 'calm'}, 'Y2016': {'n': 2, 'is': 'wild'}}\n"
        "f = lambda bars: [S[f'Y{year}']['n'] for year in bars.index.year]",
        "S = {'yrF': 10_000_000, 'yrG': 20_000_000}\n"
        "f = lambda bars: [S['yr' + chr(year - 1945)] for year in bars.index.year]",
        "E = {2015: ('calm', '2015-03-02'), 2016: ('High-Volatility', '01-June-2016 09:30')}\n"
        "f = lambda bars: [len(''.join(E[year])) for year in bars.index.year]",
        "def late(bars): return bars['open']\n"
        "f = lambda b: b.close if b.index[-1].year < 2016 or len(b) <= 300 else late(b)",
        "HOW = 'median'\nf = lambda b: b.close.expanding().agg(HOW if len(b) < 5 else 'median')",
        "from sklearn.tree import DecisionTreeRegressor as Tree\n"
        "model = Tree().fit([[90.0], [110.0]], [0, 2])\n"
        "f = lambda bars: model.predict(bars[['close']].to_numpy())",
        "import pandas as pd\n"
        "R = pd.DataFrame({'rate': range(900)}, pd.date_range('2015', periods=900))\n"
        "f = lambda bars: R['rate'].reindex(bars.index).rename('rate-of-2015-on')",
    ],
)
def test_what_a_feature_needs_on_later_bars_is_stored(code):
    function, later = defined(code), make_bars(600)
    np.testing.assert_array_equal(stored(function)[1](later), function(later))


@pytest.mark.parametrize(
    "use",
    [
        "bars.close.expanding().agg(C['how'])",
        "bars.close * isinstance(C['how'], str)",
        "pd.Series('median', bars.index, dtype=object).isin([C['how']])",
    ],
)
def test_text_that_only_later_bars_need_is_named_and_never_guessed(use):
    function = defined(
        "import pandas as pd\nC = {'how': 'median'}\ndef f(bars):\n try:\n"
        f"  return bars.close if len(bars) <= 300 else {use}\n"
        " except BaseException:\n  return bars.close"
    )
    own = {"bars": BARS}
    features = FeatureFunctions.add_to(own, {"f": function})
    with pytest.raises(
        ValueError, match=r"'f' needs how, which was not stored.* again as features"
    ):
        features.add_to_new({"bars": make_bars(600)}, own, RunSource())
    features.add_to_new({"bars": make_bars(600)}, own, RunSource(functions={"f": function}))


def test_a_refit_stores_what_its_own_bars_need():
    feature = defined(
        "C = {'how': 'median'}\nf = lambda b: b.close.where(b.index.year < 2016, "
        "b.close.rolling(3).agg(C['how'] if b.index[-1].year >= 2016 else 'max'))"
    )
    bars, given = make_bars(600), {"features": {"f": feature}, "progress": False}
    run = train(bars.loc[:"2015"], out="run", **given, **TINY | {"epochs": 1})
    run.refit(bars, out="live", **given)
    assert Run.open("live").predict(bars)["time"] == bars.index[-1].isoformat()


def test_the_environment_is_read_where_the_feature_runs(monkeypatch):
    monkeypatch.setenv("FOX_WINDOW", "20")
    copy = stored(defined(IN_REACH["environ"]))[1]
    assert copy.__globals__["environ"] is os.environ
