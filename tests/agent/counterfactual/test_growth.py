"""The agent that forecasts one return, and sizes positions on it."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from fox_agent import C51
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.agent.counterfactual.effects import effects_at
from fox_agent.agent.counterfactual.growth import Growth, choose_knots, interpolation_weights
from fox_agent.errors import CheckpointError, InvalidInputError
from fox_envs import Features
from tests.agent.shop import Shop
from tests.trainers import quiet_trainer

BP, FEATURES = 1e-4, Features()
NOISE = np.random.default_rng(0).standard_normal(4_000)
NOISE = (NOISE - NOISE.mean()) / NOISE.std()
FINE = np.linspace(-1, 9, 201)


def bars_of(returns):
    close = 100 * np.cumprod(1 + returns)
    opening = close / (1 + returns)
    columns = {"open": opening, "close": close, "volume": 1.0}
    columns |= {"high": np.maximum(opening, close), "low": np.minimum(opening, close)}
    return pd.DataFrame(columns, pd.date_range("2020", periods=len(returns), freq="h"))


def fitted(returns, positions, features=FEATURES, terms=None, **settings):
    """An agent, and its flat observations of the bars that it learned from."""
    bars = bars_of(returns)
    env_kwargs = {"bars": bars, "positions": positions, "features": features, "start": 64}
    small = {"seed": 0, "steps_per_epoch": 256, "hidden_sizes": (8,), "eval_episodes": 0}
    agent = C51("fox_envs:FoxTrading-v0", env_kwargs=env_kwargs | (terms or {}), **small | settings)
    quiet_trainer(max_epochs=2).fit(agent)
    return agent, np.pad(features.transform(bars), [(0, 0), (0, 1)])


def growths(agent, observations):
    atoms, probabilities = agent.forecast(observations)
    return (atoms * probabilities).sum(-1) / BP


@pytest.fixture(scope="module")
def kelly():
    return fitted(0.002 + 0.02 * NOISE, FINE, terms={"fee": 0})


@pytest.mark.parametrize("positions", [(-1, 0, 1), (0, 1, 2, 3)])
def test_noise_costs_half_its_variance_whatever_the_list_and_is_not_bought(positions):
    agent, seen = fitted(0.02 * NOISE, positions)
    assert growths(agent, seen[64::8]).mean(0)[positions.index(1)] == pytest.approx(-2, abs=0.15)
    assert set(agent.predict(seen[64:])) == {positions.index(0)}


def test_risk_is_charged_at_todays_volatility():
    is_wild = np.arange(4_000) // 500 % 2 == 1
    returns, positions = np.where(is_wild, 0.04, 0.01) * NOISE, np.linspace(-1, 1, 5)
    agent, seen = fitted(returns, positions, Features(extended=True))
    curvature = np.diff(growths(agent, seen), 2).mean(1)
    assert np.median(curvature[~is_wild]) == pytest.approx(-0.25, rel=0.3)
    assert np.median(curvature[is_wild]) == pytest.approx(-4.0, rel=0.15)


def test_it_takes_the_kelly_position_and_half_of_it_at_twice_the_aversion(kelly):
    half, seen = fitted(0.002 + 0.02 * NOISE, FINE, terms={"fee": 0}, risk_aversion=2)
    sizes = [np.median(FINE[each.predict(seen[64:])]) for each in (kelly[0], half)]
    mean = effects_at(half._policy, seen[64:, :-1]).contributions.mean((0, 1)).sum()
    assert 0.85 * 0.002 < mean < 0.002  # shrunk a little
    assert sizes == pytest.approx([mean / 0.02**2, mean / 0.02**2 / 2], rel=0.05)
    np.testing.assert_allclose(growths(half, seen[-9:]), growths(kelly[0], seen[-9:]), atol=0.01)


def test_a_forecast_is_of_the_log_return_and_a_short_mirrors_a_long(kelly):
    agent, seen = kelly
    atoms, masses = agent.forecast(seen[-1], [0, 40, 200])  # positions of -1, 1 and 9
    assert (np.diff(atoms) > 0).all()
    np.testing.assert_allclose(masses[0], masses[1][::-1], rtol=1e-5)
    simple = np.expm1(atoms)
    np.testing.assert_allclose(-simple[0][::-1], simple[1], atol=5e-4)
    np.testing.assert_allclose(simple[2], 9 * simple[1], atol=0.02)


def test_the_effects_add_up_to_the_expected_return(kelly):
    agent, seen = kelly
    atoms, masses = agent.forecast(seen[-50:], [40])
    total = effects_at(agent._policy, seen[-50:, :-1]).contributions.mean(0).sum(1)
    np.testing.assert_allclose(total, (np.expm1(atoms) * masses).sum((1, 2)), atol=0.05 * BP)


def test_interest_counts_for_each_position():
    terms = {"cash_rate": 0.4383, "borrow_rate": 0.8766}  # 0.5 and 1 bp an hour
    plain, seen = fitted(0.001 * NOISE[:600], (-1, 0, 1, 2))
    paid, _ = fitted(0.001 * NOISE[:600], (-1, 0, 1, 2), terms=terms)
    difference = growths(paid, seen[-1]) - growths(plain, seen[-1])
    np.testing.assert_allclose(difference, [-0.5, 0.5, 0, -1], atol=0.01)


def test_saved_and_exported_agents_answer_the_same(kelly, tmp_path):
    agent, seen = kelly[0], kelly[1][-20:]
    agent.save(path := tmp_path / "agent.ckpt")
    np.testing.assert_array_equal(StoredAgent(path).q_values(seen), agent.q_values(seen))
    agent.to_onnx(tmp_path / "agent.onnx")
    (actions,) = onnxruntime.InferenceSession(tmp_path / "agent.onnx").run(None, {"obs": seen})
    np.testing.assert_allclose(actions, agent.predict(seen), atol=1)  # neighbours all but tie
    with pytest.raises(CheckpointError, match="risk_aversion=1"):
        C51.load_from_checkpoint(path, risk_aversion=2)


def test_values_survive_a_change_of_popart(kelly):
    agent, seen = kelly[0], kelly[1][-5:]
    before = agent.q_values(seen), agent.cvar(seen, 0.1)
    agent.normalizer.set_statistics(0.01, 0.05)
    np.testing.assert_allclose((agent.q_values(seen), agent.cvar(seen, 0.1)), before, atol=2e-6)


@pytest.mark.parametrize("env", [Shop, "CartPole-v1"])
def test_risk_aversion_is_refused_where_it_would_do_nothing(env):
    with pytest.raises(InvalidInputError, match=r"risk_aversion is for .* cvar"):
        C51(env, risk_aversion=2)


@pytest.mark.parametrize("aversion", [0, 0.5, 1, 2, 10])
def test_growth_is_the_certainty_equivalent(aversion):
    growth, positions = Growth(3, 2, aversion), np.array([-1.0, 0.5, 3])
    growth.atoms.copy_(torch.tensor([-0.1, 0.1]))
    found = growth(*map(torch.tensor, (positions.tolist(), [[0.02]], [[1.0]], [[0.5, 0.5]])))
    wealth, power = 1 + np.outer(positions, [-0.08, 0.12]), 1 - aversion
    expected = np.log((wealth**power).mean(1)) / power if power else np.log(wealth).mean(1)
    np.testing.assert_allclose(found[0], expected, atol=1e-6)


@pytest.mark.parametrize("ends", [(-2, 2), (0, 10), (0.5, 3), (-4, -1)])
def test_interpolation_is_exact_for_a_parabola_and_never_overshoots_a_cliff(ends):
    positions = np.random.default_rng(0).permutation(np.linspace(*ends, 1_000))
    knots = positions[choose_knots(positions)]
    weights = interpolation_weights(knots, positions)
    parabola = np.polynomial.Polynomial([3, 2, -1])
    np.testing.assert_allclose(parabola(knots) @ weights, parabola(positions), atol=0.01)
    assert (-100.0 * (np.abs(knots) > 0.8 * np.abs(ends).max()) @ weights).max() < 1e-9
