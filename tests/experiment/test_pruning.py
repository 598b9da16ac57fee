"""A stored feature holds what it uses, and no secret that it merely had in reach."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from fox_agent.experiment import Run, train, user_code
from fox_agent.experiment.derived import Derived
from fox_agent.experiment.sources import Source
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import TINY

pytestmark = pytest.mark.filterwarnings("ignore::fox_envs.BarsWarning")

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
    "partial": "f = functools.partial(mean, window=20, key=SECRET)",
    "default": "def f(bars, key=SECRET, *, other=SECRET, window=20): return mean(bars, window)",
    "environ": "from os import environ\nf = lambda bars: mean(bars, environ['FOX_WINDOW'])",
    "copy of environ": "E = dict(os.environ)\nf = lambda bars: mean(bars, E['FOX_WINDOW'])",
    "module": "pathlib.Path('my_feed.py').write_text('KEY = %r; WINDOW = 20' % SECRET)\n"
    "import my_feed\nf = lambda bars: mean(bars, my_feed.WINDOW)",
}
# Here a secret is known only by its looks.
TOKENS_IN_REACH = {
    "literal": "def c(): return {'key': SECRET, 'n': 20}\nf = lambda b: mean(b, c()['n'])",
    "made anew": FEED + "f = lambda bars: mean(bars, Feed().window)",
    "enum": "class C(enum.Enum): KEY = SECRET; WINDOW = 20\nf = lambda b: mean(b, C.WINDOW.value)",
    "table": "C = [*'abcdefgh', SECRET, 20]\nf = lambda bars: mean(bars, C[-1])",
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
    derived = Derived.add_to(series, {"f": function})
    return derived.packed(), derived.functions(series, Source())["f"]


@pytest.mark.parametrize("case", IN_REACH | TOKENS_IN_REACH)
def test_a_secret_that_a_feature_does_not_use_is_not_stored(case, monkeypatch):
    secret = WORD if case in IN_REACH else TOKEN
    monkeypatch.setenv("FOX_KEY", secret)
    monkeypatch.setenv("FOX_WINDOW", "20")
    code, copy = stored(defined((IN_REACH | TOKENS_IN_REACH)[case], secret))
    sys.modules.pop("my_feed", None)
    assert secret.encode() not in code
    np.testing.assert_array_equal(copy(BARS), BARS["close"].rolling(20).mean())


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


def test_text_that_only_later_bars_need_is_named_and_never_guessed():
    function = defined(
        "C = {'how': 'median'}\ndef f(bars):\n try:\n"
        "  return bars.close.expanding().agg('mean' if len(bars) <= 300 else C['how'])\n"
        " except Exception:\n  return bars.close"
    )
    own = {"bars": BARS}
    derived = Derived.add_to(own, {"f": function})
    with pytest.raises(
        ValueError, match=r"'f' needs how, which was not stored.* again as features"
    ):
        derived.add_to_new({"bars": make_bars(600)}, own, Source())
    derived.add_to_new({"bars": make_bars(600)}, own, Source(functions={"f": function}))


def test_the_environment_is_read_where_the_feature_runs(monkeypatch):
    monkeypatch.setenv("FOX_WINDOW", "20")
    copy = stored(defined(IN_REACH["environ"]))[1]
    assert copy.__globals__["environ"] is os.environ
