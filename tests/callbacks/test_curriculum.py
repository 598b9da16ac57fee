import pytest
import torch

from fox_callbacks import Curriculum, LossWeighter


def weights(errors, fraction, keep=None):
    weighter = LossWeighter()
    weighter.fraction.fill_(fraction)
    return weighter(torch.tensor(errors), None if keep is None else torch.tensor(keep)).tolist()


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [(0, [0, 2, 0, 2]), (0.25, [0.5, 1.5, 0.5, 1.5]), (0.5, [1, 1, 1, 1]), (1, [2, 0, 2, 0])],
)
def test_the_easy_and_hard_halves_are_weighted_by_the_fraction(fraction, expected):
    assert weights([-9.0, 1.0, 3.0, -2.0], fraction) == expected


def test_kept_rows_keep_their_weight_and_the_rest_are_halved_among_themselves():
    keep = [True, False, False, True, False]
    assert weights([50.0, 3.0, 1.0, 0.0, 2.0], 0, keep) == [1, 0, 2, 1, 1]


@pytest.mark.parametrize("count", [1, 2, 7, 64])
def test_weights_average_to_one_even_when_all_errors_tie(count):
    assert sum(weights([1.0] * count, 0.125)) == count


def test_the_fraction_stays_easy_through_the_warm_up_and_then_rises():
    curriculum = Curriculum(2, ramp_epochs=4, start=0, end=1)
    assert [curriculum.fraction(epoch) for epoch in range(7)] == [0, 0, 0.25, 0.5, 0.75, 1, 1]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="one error per sample"):
        LossWeighter()(torch.tensor(1.0))
    with pytest.raises(ValueError, match="start must be between 0 and 1"):
        Curriculum(start=2)
