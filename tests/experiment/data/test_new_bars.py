"""Newer bars whose columns or times are not like the run's."""

import numpy as np
import pandas as pd
import pytest

from fox_agent.experiment import train
from fox_envs import BarsWarning
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import OLD_BARS, TINY

ALL = make_bars(800).assign(x=lambda bars: 50 + 1000 * bars["close"].pct_change())
OVERLAPPING, LATER = ALL[300:600], ALL[500:]

pytestmark = OLD_BARS


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    return train(ALL[:400], extra=["x"], out=out, progress=False, **TINY | {"epochs": 1})


@pytest.mark.parametrize(
    ("bars", "warning"),
    [
        (OVERLAPPING, None),
        (LATER, None),
        (OVERLAPPING.assign(x=ALL["x"].shift()), "other values of 'x'"),
        (LATER.assign(x=ALL["x"] / 100), "check its units"),
        (pd.concat([ALL[:600], ALL[-1:]]), "has no bars between"),
    ],
)
def test_predict_warns_of_bars_that_would_change_its_answer_unseen(trained, bars, warning):
    with pytest.warns(BarsWarning) as caught:
        texts = trained.predict(bars)["warnings"]
    assert [str(each.message) for each in caught] == texts
    found = [each for each in texts if " is old" not in each]
    assert [warning in each for each in found] == [True] * bool(warning)


def test_a_column_that_was_not_kept_up_is_named(trained):
    bars = ALL.assign(x=ALL["x"].where(np.arange(800) < 400))
    with pytest.warns(BarsWarning, match="no value of 'x' from 2016-02-05"):
        trained.evaluate(bars, progress=False)
