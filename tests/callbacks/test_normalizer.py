import pytest
import torch
from torch import nn

from fox_callbacks import Normalizer, RobustPopArt


def statistics(values, kind="robust"):
    normalizer = Normalizer()
    normalizer.observe(torch.tensor(values))
    RobustPopArt(kind).fit(normalizer)
    return float(normalizer.center), float(normalizer.scale)


@pytest.mark.parametrize("factor", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(
    ("values", "center", "scale"),
    [
        ([1, 2, 3, 4, 1e9], 3, 2),
        ([0] * 97 + [-2, 5, 6], 0, 5),
        ([-4] * 10, -4, 4),
        ([1.0, 1.0000001] * 10, 1, 1),
        ([1, 2, 3, 4, 5, float("nan")], 3, 2),
    ],
    ids=["outlier", "sparse", "constant", "constant but for rounding", "nan"],
)
def test_the_scale_is_the_iqr_or_else_the_next_spread_that_is_not_zero(
    values, center, scale, factor
):
    found = statistics([value * factor for value in values])
    assert found == pytest.approx((center * factor, scale * factor), rel=1e-5)


@pytest.mark.parametrize("kind", ["robust", "welford"])
@pytest.mark.parametrize("values", [[], [0.0] * 5])
def test_nothing_but_zeros_leaves_the_scale_at_one(values, kind):
    assert statistics(values, kind) == (0, 1)


def test_welford_covers_each_value_once_across_fits_and_a_reload():
    values = torch.randn(300, generator=torch.Generator().manual_seed(0)) * torch.arange(300) + 50
    normalizer = Normalizer(window=150)
    for part in values.split(100):
        normalizer.observe(part)
        state, normalizer = normalizer.state_dict(), Normalizer(window=150)
        normalizer.load_state_dict(state)
        RobustPopArt("welford").fit(normalizer)
    torch.testing.assert_close(normalizer.center, values.mean())
    torch.testing.assert_close(normalizer.scale, values.std(correction=0))


@pytest.mark.parametrize("gamma", [0.0, 0.9, 1.0])
def test_outputs_are_preserved_when_the_statistics_move(gamma):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(3, 2), torch.randn(8, 3)
    normalizer, untrained = Normalizer(layer, gamma=gamma), layer.weight.clone()
    normalizer.set_statistics(5.0, 2.0)
    assert torch.equal(layer.weight, untrained)
    before = normalizer.denormalize(layer(inputs))
    normalizer.set_statistics(-3.0, 40.0)
    torch.testing.assert_close(normalizer.denormalize(layer(inputs)), before, atol=1e-4, rtol=0)
    assert normalizer.shift == pytest.approx({0.0: -3, 0.9: -30, 1.0: 0}[gamma])


def test_an_output_that_cannot_be_preserved_is_refused():
    with pytest.raises(ValueError, match="bias=True"):
        Normalizer(nn.Linear(1, 1, bias=False))
    with pytest.raises(TypeError, match="last layer"):
        Normalizer(nn.Sequential())
