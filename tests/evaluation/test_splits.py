from itertools import pairwise

import pandas as pd
import pytest

from fox_agent.evaluation.splits import make_folds, shared_timeline

DAYS = pd.date_range("2020-01-01", periods=1000, freq="D")
SHARES = {"validation_fraction": 0.2, "test_fraction": 0.2}


def rows(fold, index=DAYS):
    return [period.rows(index) for period in fold.periods().values()]


def test_one_split_covers_every_bar_once_in_order():
    (fold,) = make_folds(DAYS, **SHARES)
    assert rows(fold) == [range(600), range(600, 800), range(800, 1000)]


@pytest.mark.parametrize("rolling", [False, True])
def test_walk_forward_tests_tile_the_end_and_follow_their_own_training(rolling):
    folds = make_folds(DAYS, validation_fraction=0.1, test_fraction=0.5, folds=3, rolling=rolling)
    tests = [fold.test.rows(DAYS) for fold in folds]
    assert (tests[0].start, tests[-1].stop) == (500, 1000)
    assert all(earlier.stop == later.start for earlier, later in pairwise(tests))
    for train, validation, test in map(rows, folds):
        assert (train.stop, validation.stop) == (validation.start, test.start)
        assert len(validation) == 100
        assert len(train) == (400 if rolling else test.start - 100)


def test_dates_are_read_in_the_time_zone_of_the_bars():
    days = DAYS.tz_localize("Asia/Tokyo")
    (fold,) = make_folds(days, **SHARES, validation_start="2021-01-01", test_start="2022-01-01")
    assert fold.validation.first == pd.Timestamp("2021-01-01", tz="Asia/Tokyo")
    assert fold.validation.last == pd.Timestamp("2021-12-31", tz="Asia/Tokyo")


def test_a_start_at_a_midnight_that_the_clocks_skipped_is_the_next_bar():
    days = pd.bdate_range("2017-01-02", "2019-06-28", tz="America/Sao_Paulo")
    (fold,) = make_folds(days, **SHARES, test_start="2018-11-04")
    assert fold.to_dict()["test"]["first"] == "2018-11-05T00:00:00-02:00"


def test_no_series_trains_on_dates_that_another_is_tested_on():
    early, late = pd.DataFrame(index=DAYS[:900]), pd.DataFrame(index=DAYS[300:])
    (fold,) = make_folds(shared_timeline([early, late]), **SHARES)
    assert late.index[fold.train.rows(late.index)[-1]] < early.index[fold.test.rows(early.index)[0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 50}, "test period would have 4 of"),
        ({"test_fraction": 0.79}, "training period would have 10 of"),
        ({"test_start": "soon"}, "must be a date"),
        ({"test_start": "2031-01-01"}, "outside the bars"),
        ({"test_start": "2021-01-01T00:00+02:00"}, "UTC offset"),
        ({"test_start": "2021-01-01", "validation_start": "2022-01-01"}, "must come before"),
    ],
)
def test_an_impossible_split_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        make_folds(DAYS, **SHARES | options)
