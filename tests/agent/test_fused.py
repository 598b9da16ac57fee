import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from fox_agent.agent.learning.base import Optimization
from fox_agent.agent.learning.fused import products
from fox_agent.agent.learning.fused.loss import softmax
from fox_agent.agent.learning.fused.update import FusedUpdate
from tests.agent.tiny import Counting, trained


class Mixed(Counting):
    observation_space = spaces.Tuple([spaces.Box(-9, 9, (2, 3)), spaces.Discrete(3, start=1)])
    action_space = spaces.MultiDiscrete([3, 2])

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, action[0] - action[1] + self.np_random.normal(), *rest

    def _show(self):
        return self.np_random.normal(size=(2, 3)).astype(np.float32), self.np_random.integers(1, 4)


class Boards(Mixed):
    observation_space = spaces.Tuple(
        [
            spaces.Discrete(3),
            spaces.Box(0, 1, (5, 7, 2), bool),
            spaces.Box(-9, 9, (2,)),
            spaces.Box(0, 255, (3, 6, 5), np.uint8),
            spaces.Box(-4, 4, (2, 5, 5, 2)),
        ]
    )

    def _show(self):
        random = self.np_random
        flags, small, signed = (random.random(self.observation_space[i].shape) for i in (1, 3, 4))
        floats = (each.astype(np.float32) for each in (random.normal(size=2), 8 * signed - 4))
        numbers, signed = floats
        return random.integers(3), flags < 0.1, numbers, (9 * small).astype(np.uint8), signed


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-2, eps=1e-4)


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({"hidden_sizes": (24, 17)}, adam),
        ({"hidden_sizes": (24, 17), "cvar": 0.3, "curriculum": False, "per_signal": "td"}, adam),
        ({"dueling": False, "double_q": False, "layer_norm": False}, adam),
        ({"hidden_sizes": (), "normalize_observations": False}, adam),
        ({"hidden_sizes": (8, 9, 10)}, lambda parameters: torch.optim.SGD(parameters, 0.5)),
    ],
)
@pytest.mark.parametrize("env", [Mixed, Boards])
def test_the_fused_update_and_acting_equal_the_plain_ones(env, settings, optimizer):
    agent = trained(env, learning_rate=1e-2, eval_episodes=0, **settings)
    assert agent.update_path == "fused"
    plain = agent._learner
    fast = copy.deepcopy(plain)
    optimization = Optimization(optimizer(plain.policy.parameters()))
    fused = FusedUpdate(fast, Optimization(optimizer(fast.policy.parameters())))
    for _ in range(3):
        fused()
        torch.testing.assert_close(fused.latest(), plain.update(optimization), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)
    assert fast.replay.metrics() == pytest.approx(plain.replay.metrics(), rel=1e-3, abs=1e-4)
    obs = {name: tensor.numpy() for name, tensor in plain.replay.sample(64).obs.items()}
    np.testing.assert_array_equal(fused.greedy(obs), plain.policy.greedy(obs))


@pytest.mark.parametrize("transposed", ["neither", "left", "right"])
def test_products_equal_torchs_at_every_edge_and_write_nothing_else(transposed, monkeypatch):
    monkeypatch.setattr(products, "_has_avx512", lambda: True)  # LLVM splits the wide vectors
    random = torch.Generator().manual_seed(0)
    for rows, inner, columns in torch.randint(1, 90, (60, 3), generator=random).tolist():
        left = torch.randn(rows, inner, generator=random)
        right = torch.randn(inner, columns, generator=random)
        left = left.t().contiguous().t() if transposed == "left" else left
        right = right.t().contiguous().t() if transposed == "right" else right
        room = torch.full((rows + 2, columns), 7.0)
        products.product(left, right, room[1:-1])()
        torch.testing.assert_close(room[1:-1], left @ right, rtol=1e-4, atol=1e-4)
        assert (room[[0, -1]] == 7).all()


def test_softmax_equals_torchs_on_extreme_rows_and_keeps_nan():
    rows = torch.randn(6, 51, generator=torch.Generator().manual_seed(0))
    rows = rows * torch.tensor([[0], [1], [30], [1e4], [1], [1]]) - 50 * torch.arange(6)[:, None]
    rows[5, 7] = torch.nan
    expected = rows.softmax(-1)
    softmax(rows.numpy())
    torch.testing.assert_close(rows, expected, rtol=1e-5, atol=1e-20, equal_nan=True)
