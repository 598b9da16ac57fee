import warnings

import pytest
import torch
from pytorch_lightning import LightningModule
from torch import nn

from fox_callbacks import AtomWarmStart, Normalizer, RobustPopArt, Support
from tests.trainers import quiet_trainer

SIZES = torch.tensor([1e-4, 1.0, 1e6])
both_statistics = pytest.mark.parametrize("kind", ["robust", "welford"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def awkward(turn):
    """Small, large, partly NaN, constant, zero, all NaN, and zero until the second turn."""
    values = (turn + torch.randn(40, 7)) * torch.tensor([1e-4, 1e6, 1, 0, 0, 1, turn * 1e3])
    values[::3, 2], values[:, 3], values[:, 5] = torch.nan, -7, torch.nan
    return values


@both_statistics
@pytest.mark.parametrize("gamma", [0.0, 0.9])
def test_each_column_fares_as_in_a_normalizer_of_its_own_across_reloads(kind, gamma):
    layer, layers = nn.Linear(3, 7), [nn.Linear(3, 1) for _ in range(7)]
    for column, single in enumerate(layers):
        single.load_state_dict({k: v[column, None] for k, v in layer.state_dict().items()})
    options = {"gamma": gamma, "window": 50}
    singles = [Normalizer(single, **options) for single in layers]
    normalizer = Normalizer(layer, columns=7, **options)
    for turn in range(3):
        values = awkward(turn)
        normalizer.observe(values.view(4, 10, 7))
        state, normalizer = normalizer.state_dict(), Normalizer(layer, columns=7, **options)
        normalizer.load_state_dict(state, strict=True)
        RobustPopArt(kind).fit(normalizer)
        for single, column in zip(singles, values.T, strict=True):
            single.observe(column)
            RobustPopArt(kind).fit(single)
        for name, found in normalizer.named_buffers():
            assert torch.equal(found, torch.stack([getattr(s, name) for s in singles], -1)), name
        assert torch.equal(layer.weight, torch.cat([single.weight for single in layers]))
        assert torch.equal(layer.bias, torch.cat([single.bias for single in layers]))
    assert normalizer.fitted.tolist() == [1, 1, 1, 1, 0, 0, 1]


def test_outputs_and_atoms_keep_their_meaning_column_by_column():
    layer, inputs = nn.Linear(2, 3), torch.randn(8, 2)
    normalizer = Normalizer(layer, columns=3)
    support = Support(11, 3, normalizer=normalizer)
    normalizer.set_statistics(SIZES, 2 * SIZES)

    def raw():
        return normalizer.denormalize(torch.cat([layer(inputs), support.atoms.T])) / SIZES

    before = raw()
    normalizer.set_statistics([0.0, 5.0, -3e6], SIZES * torch.tensor([9, 0.5, 3]))
    torch.testing.assert_close(raw(), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("popart_first", [True, False])
def test_each_branch_round_trips_in_its_own_units_beside_one_of_zeros(popart_first):
    normalizer = Normalizer(columns=4)
    support = Support(21, 4, normalizer=normalizer)
    values = nn.functional.pad((3 + torch.randn(100, 3)) * SIZES, (1, 0))
    normalizer.observe(values)
    support.observe(values)
    fits = [lambda: AtomWarmStart().fit(support), lambda: RobustPopArt().fit(normalizer)]
    for fit in reversed(fits) if popart_first else fits:
        fit()
    torch.testing.assert_close(support.mean(support(values)), values, atol=0, rtol=1e-4)
    assert support.atoms[1:].abs().max() < 5
    assert torch.equal(support.atoms[0], Support(21).atoms[0])


class ThreeSizes(LightningModule):
    """Its largest column is 0 for five steps, and a fourth always is."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 4)
        self.normalizer = Normalizer(self.layer, columns=4)

    def training_step(self, x):
        targets = (2 + x) * torch.tensor([1e-4, 1, 1e6 * (self.global_step >= 5), 0])
        self.normalizer.observe(targets)
        return nn.functional.mse_loss(self.layer(x), self.normalizer(targets))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 9).repeat(50)[:, None], 9)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


@both_statistics
def test_a_fit_learns_every_column_and_refits_early_only_for_one_that_starts_late(kind):
    module, steps = ThreeSizes(), []

    class Counting(RobustPopArt):
        def fit(self, part):
            steps.append(module.global_step)
            super().fit(part)

    quiet_trainer(max_epochs=3, callbacks=[Counting(kind)]).fit(module)
    predicted = module.normalizer.denormalize(module.layer(torch.ones(1)))
    torch.testing.assert_close(predicted[:3], 3 * SIZES, rtol=0.01, atol=0)
    assert steps == [0, 1, 6, 50, 100]


@both_statistics
@pytest.mark.parametrize(("scales", "centers"), [(SIZES, 0), (1, SIZES)], ids=["scale", "center"])
def test_unlike_columns_that_share_statistics_warn_once_and_name_the_fix(scales, centers, kind):
    normalizer = Normalizer(window=100)  # which ends in the middle of a row
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            normalizer.observe(centers + scales * torch.randn(64, 3))
            RobustPopArt(kind).fit(normalizer)
    assert ["columns=3" in str(warning.message) for warning in caught] == [True]


@pytest.mark.filterwarnings("error")
def test_like_columns_and_flat_values_do_not_warn():
    like = torch.empty(64, 50).cauchy_()
    like[:, 0], like[:, 1] = 0, torch.nan
    for values in (like, (torch.randn(64, 3) * SIZES).flatten()):
        normalizer = Normalizer()
        normalizer.observe(values)
        RobustPopArt().fit(normalizer)
        assert normalizer.fitted


def test_whatever_does_not_match_the_columns_is_named():
    normalizer = Normalizer(columns=3)
    for method in (normalizer.observe, normalizer, normalizer.denormalize):
        with pytest.raises(ValueError, match=r"\(\.\.\., 3\), not \(6, 1\)"):
            method(torch.zeros(6, 1))
    with pytest.raises(ValueError, match="2 outputs cannot follow 3 columns"):
        normalizer.preserve(nn.Linear(1, 2))
    with pytest.raises(ValueError, match="needs branches=3, not 1"):
        Support(normalizer=normalizer)
    with pytest.raises(ValueError, match="center has 2 values"):
        normalizer.set_statistics([0, 0], 1)
    with pytest.raises(ValueError, match="scale above 0"):
        normalizer.set_statistics(0, [1, 0, 1])
    with pytest.raises(ValueError, match="columns must be a whole number"):
        Normalizer(columns=0)
    single = Normalizer()
    single.observe(torch.ones(4))
    with pytest.raises(ValueError, match="columns or branches that it was saved with"):
        normalizer.load_state_dict(single.state_dict())
