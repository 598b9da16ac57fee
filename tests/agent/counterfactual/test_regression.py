"""The regression for weak signals, on data whose effects are known."""

import pytest
import torch

from fox_agent.agent.counterfactual import cross_validation
from fox_agent.agent.counterfactual.model import SparseRegression
from fox_agent.agent.counterfactual.regression import SharedNoise, build_candidates, fit_terms

ROWS = 4_000
SIGNALS = {
    "an input": lambda x: x[:, 1],
    "a product": lambda x: x[:, 1] * x[:, 2],
    "two signs": lambda x: x[:, 1].sign() * x[:, 3].sign(),
    "one level": lambda x: 3.0 * (x[:, 0] == 0.5),
    "all inputs": lambda x: x[:, 1:].sum(1) / 7**0.5,
}


def forecasts(signal):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(ROWS, 8, generator=generator)
    x[:, 0] = (torch.arange(ROWS) % 9 - 4) / 2
    truth = 0.2 * signal(x)
    y = truth + torch.randn(ROWS, generator=generator)
    terms = SparseRegression(64, 5, 1)
    folds = cross_validation.assign_folds(torch.arange(ROWS), 5, 0)
    fit_terms(terms, build_candidates(x), x, y[:, None], torch.ones(ROWS), folds)
    return terms(x).mean(0)[:, 0], truth


@pytest.mark.parametrize("name", SIGNALS)
def test_an_effect_a_fifth_of_the_noise_is_found(name):
    found, truth = forecasts(SIGNALS[name])
    assert (found - truth).square().mean() < 0.15 * truth.square().mean()


def test_noise_gives_forecasts_smaller_than_one_coefficients_error():
    found, _ = forecasts(lambda x: 0 * x[:, 0])
    assert found.square().mean().sqrt() < ROWS**-0.5


def test_rows_of_one_time_are_held_out_together_in_blocks():
    folds = cross_validation.assign_folds(torch.arange(800).repeat(2), 5, 3)
    assert torch.equal(folds[:800], folds[800:])
    assert folds.bincount().tolist() == [320] * 5
    assert (folds[:800].diff() != 0).sum() <= 80


def test_a_network_is_shrunk_to_its_out_of_fold_slope_and_to_zero_if_that_is_insignificant():
    guesses, noise = torch.randn(2, ROWS, 1, generator=torch.Generator().manual_seed(0))
    times = torch.arange(ROWS)
    assert cross_validation.network_shrinkage(guesses, noise, times) == 0
    factor = cross_validation.network_shrinkage(guesses, guesses / 2 + noise, times)
    assert factor == pytest.approx(0.5, abs=0.05)
    repeated = (each[:100].repeat(40, 1) for each in (guesses, guesses / 5 + noise))
    assert cross_validation.network_shrinkage(*repeated, times % 100) == 0


def test_noise_that_rows_share_is_measured_and_not_taken_for_a_signal():
    generator, times = torch.Generator().manual_seed(0), torch.arange(ROWS) % 200
    x, noise = torch.randn(ROWS, 9, generator=generator).split(8, 1)
    x[:, 4:] = x[times, 4:]
    noise = 0.5 * noise + 0.75**0.5 * torch.randn(200, 1, generator=generator)[times]
    shared = SharedNoise.estimate(times, noise)
    assert shared.correlation == pytest.approx(0.75, abs=0.05)
    assert SharedNoise.estimate(times, shared.whiten(noise)).correlation < 0.02
    assert SharedNoise.estimate(torch.arange(ROWS), noise).correlation == 0

    def error(given):
        terms = SparseRegression(64, 5, 1)
        folds = cross_validation.assign_folds(times, 5, 0)
        truth = 0.1 * x[:, :1]
        fit_terms(terms, build_candidates(x), x, truth + noise, torch.ones(ROWS), folds, given)
        return (terms(x).mean(0) - truth).square().mean() / truth.square().mean()

    assert error(shared) < 0.2
    assert error(None) > 2
