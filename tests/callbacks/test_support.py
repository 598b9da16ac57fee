import numpy as np
import pytest
import torch

from fox_callbacks import AtomWarmStart, Normalizer, RobustPopArt, Support
from fox_callbacks.support import projection_distance


def placed(values, source="returns", **options):
    support = Support(51)
    support.observe(values)
    support.observe_rewards(values)
    AtomWarmStart(source, **options).fit(support)
    return support.atoms[0]


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def test_atoms_start_evenly_on_minus_fifty_to_fifty():
    torch.testing.assert_close(Support(51, 2).atoms, torch.linspace(-50, 50, 51).expand(2, -1))


def test_without_the_grid_atoms_are_the_quantiles():
    values = noise(5000).exp()
    torch.testing.assert_close(
        placed(values, grid_share=0), values.quantile(torch.linspace(0, 1, 51))
    )


def test_atoms_reach_past_both_ends_and_crowd_where_the_values_are():
    values = noise(5000)
    atoms = placed(values)
    assert atoms[0] < values.min() < values.max() < atoms[-1]
    assert atoms.diff()[25] < atoms.diff()[0] / 2


def test_reward_atoms_follow_the_original_formula():
    values = noise(1000)
    torch.testing.assert_close(
        placed(values, "rewards"), values.sort().values[torch.arange(51) * 1000 // 51]
    )


@pytest.mark.parametrize("options", [{}, {"grid_share": 0, "margin": 0}, {"source": "rewards"}])
@pytest.mark.parametrize(
    "values",
    [
        torch.ones(100),
        torch.full((100,), -1e-30),
        1e6 + 0.07 * noise(100),
        torch.tensor([0.0] * 99 + [1.0]),
        torch.tensor([0.1, -0.1] * 50 + [5, -5]),
        torch.tensor([3.0, torch.nan, torch.inf]),
    ],
)
def test_ties_still_give_strictly_increasing_float32_atoms(values, options):
    atoms = placed(values, **options)
    assert atoms.dtype == torch.float32
    assert (atoms.diff() > 0).all()
    assert atoms.abs().max() <= 2 * values.nan_to_num(0, 0).abs().max()


def test_each_branch_gets_atoms_from_its_own_values():
    support = Support(11, 2)
    support.observe(noise(500, 1) * torch.tensor([1.0, 100.0]))
    AtomWarmStart().fit(support)
    torch.testing.assert_close(support.atoms[1], 100 * support.atoms[0])


def test_reward_atoms_go_to_every_branch():
    support = Support(51, 2)
    support.observe_rewards(noise(500))
    AtomWarmStart("rewards").fit(support)
    assert torch.equal(support.atoms, placed(noise(500), "rewards").expand(2, -1))


def test_only_the_latest_window_of_values_counts():
    support = Support(3, window=10)
    for start in range(0, 28, 7):
        support.observe(torch.arange(start, start + 7))
    AtomWarmStart(grid_share=0).fit(support)
    assert support.atoms.tolist() == [[18, 22.5, 27]]


@pytest.mark.parametrize("popart_first", [True, False])
def test_raw_values_round_trip_whichever_callback_acts_first(popart_first):
    normalizer = Normalizer(gamma=0.9)
    support, values = Support(normalizer=normalizer), 1e-6 * (3 + noise(200))
    normalizer.observe(values)
    support.observe(values)
    fits = [lambda: AtomWarmStart().fit(support), lambda: RobustPopArt().fit(normalizer)]
    for fit in reversed(fits) if popart_first else fits:
        fit()
    torch.testing.assert_close(
        normalizer.denormalize(support.atoms[0]), placed(values), atol=1e-10, rtol=0
    )
    torch.testing.assert_close(support.mean(support(values)), values, atol=1e-10, rtol=0)


def test_the_projection_distance_is_the_variance_that_projecting_adds():
    support, values = Support(11), 10 * noise(64)
    expected = (support(values) * (support.atoms - values[:, None]) ** 2).sum(1).mean()
    points = values.view(-1, 1, 1)
    torch.testing.assert_close(
        projection_distance(support.atoms, points, torch.ones_like(points)), expected
    )


@pytest.mark.parametrize("rate", [0.05, 1e6])
def test_refining_brings_atoms_to_the_targets_in_place_and_never_lets_them_meet(rate):
    support = Support(11)
    targets = 60 + noise(32, 1, 4)
    probs, address = torch.full_like(targets, 0.25), support.atoms.data_ptr()
    before = projection_distance(support.atoms, targets, probs)
    for _ in range(100):
        support.refine(targets, probs, rate)
    assert projection_distance(support.atoms, targets, probs) < before / 2
    assert (support.atoms.diff() > 0).all()
    assert support.atoms.data_ptr() == address


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"\(n, 2\), not \(4, 3\)"):
        Support(5, 2).observe(torch.zeros(4, 3))
    with pytest.raises(ValueError, match="rising order"):
        Support(3).place(np.array([1, 0, 2]))
    with pytest.raises(ValueError, match='"returns" or "rewards"'):
        AtomWarmStart("return")


@pytest.mark.parametrize("outliers", [[1e6], [-1e12, 1e6, 2e6]])
def test_one_or_two_outliers_do_not_set_the_ends(outliers):
    clean, dirty, values = Support(), Support(), torch.linspace(-1, 2, 500)
    clean.observe(values)
    dirty.observe(torch.cat([values, torch.tensor(outliers)]))
    for support in (clean, dirty):
        AtomWarmStart().fit(support)
    torch.testing.assert_close(dirty.atoms, clean.atoms)


@pytest.mark.parametrize("values", [[0.0] * 99 + [1e6], [0.0, 1.0] * 50 + [1e6] * 3])
def test_a_lone_prize_and_a_value_that_recurs_stay_in_range(values):
    support = Support()
    support.observe(torch.tensor(values))
    AtomWarmStart().fit(support)
    assert support.atoms[0, -1] >= 1e6


def test_followers_hear_of_each_move_but_the_first_and_forgotten_values_do_not_count():
    support, heard = Support(3), []
    support.on_move(lambda old: heard.append(old.tolist()))
    for values in ([0.0, 100.0], [0.0, 10.0]):
        support.forget()
        support.observe(torch.tensor(values))
        AtomWarmStart(margin=0).fit(support)
    assert (heard, support.atoms.tolist()) == ([[[0, 50, 100]]], [[0, 5, 10]])
