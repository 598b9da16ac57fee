"""The network kernels against torch. `tests/agent/dqn/test_fused.py` checks a whole update."""

import numpy as np
import pytest
import torch

from fox_callbacks import LossWeighter
from fox_kernels.nn import dense, head, loss


def test_a_layer_equals_torchs_at_every_edge_and_writes_nothing_else():
    random, none = torch.Generator().manual_seed(0), np.zeros(0, np.float32)
    for rows, inner, columns in [
        [1, 1, 1],
        *torch.randint(1, 300, (40, 3), generator=random).tolist(),
    ]:
        shapes = (rows, inner), (columns, inner), (columns,), (rows, columns)
        x, weight, bias, grad = (torch.randn(shape, generator=random) for shape in shapes)
        padded = [torch.full((shape[0] + 2, *shape[1:]), 7.0) for shape in shapes]
        d_x, d_weight, d_bias, out = (buffer[1:-1].numpy() for buffer in padded)
        given = x.numpy(), weight.numpy()
        dense.forward(*given, bias.numpy(), none, none, out, none, out)
        upstream = grad.numpy().copy()
        dense.backward(*given, none, out, none, out, upstream, d_weight, d_bias, none, none, d_x)
        grad *= torch.from_numpy(out) > 0
        expected = grad @ weight, grad.T @ x, grad.sum(0), (x @ weight.T + bias).relu()
        for buffer, each in zip(padded, expected, strict=True):
            torch.testing.assert_close(buffer[1:-1], each, rtol=1e-4, atol=1e-4)
            assert (buffer[[0, -1]] == 7).all()


def test_probabilities_equal_torchs_on_extreme_rows_and_keep_nan():
    rows = torch.randn(6, 51, generator=torch.Generator().manual_seed(0))
    rows = rows * torch.tensor([[0], [1], [30], [1e4], [1], [1]]) - 50 * torch.arange(6)[:, None]
    rows[5, 7] = torch.nan
    identity, out = np.eye(51, dtype=np.float32), torch.zeros(6, 1, 51)
    buffer, actions = np.zeros((2, 4, 51), np.float32), np.zeros((6, 1), np.int64)
    head.probabilities(
        rows.numpy(), identity, 0 * identity[0], *buffer, np.array([1]), actions, out.numpy()
    )
    torch.testing.assert_close(out[:, 0], rows.softmax(-1), rtol=1e-5, atol=1e-20, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 2, 7, 128, 16_384])
def test_the_fused_curriculum_equals_the_weighter_with_ties_and_kept_rows(rows):
    random, weighter = torch.Generator().manual_seed(rows), LossWeighter()
    weighter.fraction.fill_(0.2)
    for kept in (0, 0.3, 0.31, 1):
        errors = torch.rand(rows, generator=random).round(decimals=1)
        keep, weights = torch.rand(rows, generator=random) < kept, torch.ones(rows)
        loss.curriculum(errors.numpy(), keep.numpy(), 0.2, weights.numpy())
        torch.testing.assert_close(weights, weighter(errors, keep))
