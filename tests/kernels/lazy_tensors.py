"""Tensors whose memory does not hold their values, each with the values that it stands for."""

import torch


def zeros(count):
    x = torch.ones(count, requires_grad=True)
    return torch.autograd.grad(x.sgn().sum(), x)[0]


LAZY_TENSORS = {
    "zero": lambda: (zeros(3), [0.0] * 3),
    "slice of zero": lambda: (zeros(5)[2:], [0.0] * 3),
    "negated": lambda: (torch.tensor([2j]).conj().imag, [-2.0]),
    "sparse": lambda: (torch.tensor([3.0, 0.0, 1.0]).to_sparse(), [3.0, 0.0, 1.0]),
    "expanded": lambda: (torch.tensor([2.0]).expand(3), [2.0] * 3),
}
