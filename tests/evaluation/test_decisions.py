"""Deciding in batches must give the actions of stepping the env."""

import numpy as np
import pytest

from fox_agent.evaluation import decisions
from fox_agent.evaluation.decisions import Segment, decide
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.splits import Period
from fox_envs import Features
from tests.evaluation.prices import make_bars

BARS = make_bars(1400, momentum=0.3)
BARS["volume"] *= np.random.default_rng(0).random(1400) < 0.9
COSTS = {"fee": 1e-3, "spread": 0.0, "slippage": 0.0, "borrow_rate": 0.05}
POSITIONS = {"positions": (-1.0, 0.0, 1.0)}
FINE = {"positions": tuple(np.linspace(-1, 1, 201))}
BRACKETS = {"sizes": (0.5, 1.0), "stop_losses": (0.01, 0.05), "take_profits": (0.02,)}
FEATURES = Features()
HELD = len(FEATURES.names)


def banded(width):
    return lambda x: np.where(abs(x[:, 0]) > width, np.sign(x[:, 0]), np.sign(x[:, HELD])) + 1


SIDES = {
    "quick": banded(0.5),
    "slow": banded(2.8),
    "flips": lambda x: np.where(x[:, HELD] > 0, 0, 2),
    "chaotic": lambda x: (1e3 * abs(x[:, 0] + x[:, HELD] + x[:, -1])) % 3,
}


def policy_for(market, side):
    def policy(x):
        actions = SIDES[side](x).astype(int)
        if market.bracket:
            return np.c_[actions, x[:, 1] > 0, x[:, -1] > 0.5, 0 * actions]
        return actions % len(market.choices["positions"])

    return policy


def between(first, last):
    return Period(BARS.index[first], BARS.index[last])


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    ("choices", "reward", "batch"),
    [
        (POSITIONS, "log_return", 4096),
        (POSITIONS, "log_return", 64),
        ({"positions": (-0.5, 1.0)}, "log_return", 64),
        (FINE, "log_return", 4096),
        (FINE, "log_return", 64),
        (POSITIONS, "shaped", 64),
        (BRACKETS, "log_return", 4096),
    ],
)
def test_batches_give_the_actions_of_stepping_the_env(choices, reward, batch, side, monkeypatch):
    monkeypatch.setattr(decisions, "BATCH", batch)
    market = Market({"a": BARS}, COSTS, 1000.0, choices, reward)
    policy, env = policy_for(market, side), market.env("a", between(300, 1399), FEATURES)
    stepped, observation = [], env.reset()[0]
    for _ in range(1100):
        stepped.append(policy(observation[None])[0])
        observation = env.step(stepped[-1])[0]
    segments = [Segment(between(*ends), FEATURES, policy) for ends in ((300, 850), (851, 1399))]
    np.testing.assert_array_equal(decide(market, "a", segments), stepped)


@pytest.mark.parametrize(("choices", "rows_a_bar"), [(POSITIONS, 1.5), (BRACKETS, 8)])
def test_the_policy_is_asked_seldom_and_about_few_states(choices, rows_a_bar):
    bars, sizes = make_bars(40_000, freq="h"), []
    market = Market({"a": bars}, COSTS | {"fee": 0.0}, 1000.0, choices)
    policy = policy_for(market, "quick")
    period = Period(bars.index[300], bars.index[-1])
    decide(market, "a", [Segment(period, FEATURES, lambda x: sizes.append(len(x)) or policy(x))])
    assert len(sizes) < len(bars) / 30
    assert sum(sizes) < rows_a_bar * len(bars)


def within_a_band(x):
    """The index in `FINE` that is nearest to the position held, within 0.3 of a slow trend."""
    held = np.clip(x[:, HELD], 0.3 * x[:, 5] - 0.3, 0.3 * x[:, 5] + 0.3)
    return np.rint(100 + 100 * held.clip(-1, 1)).astype(int)


@pytest.mark.parametrize("terms", [{}, {"max_gross": 5.0}])
def test_a_long_list_of_positions_is_not_tried_in_every_state(terms):
    market, sizes = Market({"a": BARS}, COSTS, 1000.0, FINE, terms=terms, portfolio=len(terms)), []
    env, stepped = market.env("a", between(300, 1399), FEATURES), []
    observation = env.reset()[0]
    for _ in range(1100):
        stepped.append(within_a_band(observation[None])[0])
        observation = env.step(stepped[-1])[0]
    segment = Segment(
        between(300, 1399), FEATURES, lambda x: sizes.append(len(x)) or within_a_band(x)
    )
    np.testing.assert_array_equal(decisions.decide_all(market, [segment]).actions["a"], stepped)
    assert sum(sizes) < 3 * 1100


def test_a_market_at_other_costs_reuses_the_ledgers_that_were_built():
    market, period = Market({"x": BARS}, COSTS, 1e4, POSITIONS), Period(*BARS.index[[200, -1]])
    assert market.at_costs(2).ledger("x", period) is market.ledger("x", period)
    early, last = Period(*BARS.index[[200, 300]]), BARS.index[400]
    assert market.closed_by(last).ledger("x", early) is market.closed_by(last).ledger("x", early)
