"""Noisy nets (Fortunato et al. 2018): noise on the weights explores, in place of epsilon."""

import torch
from pytorch_lightning import Trainer
from torch import nn

from fox_agent import C51


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise, drawn afresh for each row. In eval mode it has none."""

    def __init__(self, inputs, outputs, sigma=0.5):
        super().__init__(inputs, outputs)
        self.sigma = nn.Parameter(torch.full((outputs, inputs), sigma / inputs**0.5))

    def forward(self, x):
        mean = super().forward(x)
        if not self.training:
            return mean
        before, after = (torch.randn_like(each) for each in (x, mean))
        before, after = (each.sign() * each.abs().sqrt() for each in (before, after))
        return mean + (x * before) @ self.sigma.T * after


class Noisy(C51):
    def __init__(self, env, **settings):
        super().__init__(env, **settings | {"epsilon_start": 0.0, "epsilon_end": 0.0})
        for index, layer in enumerate(self.network.hidden):
            if index and isinstance(layer, nn.Linear):
                self.network.hidden[index] = NoisyLinear(layer.in_features, layer.out_features)


def main(epochs=15, path="noisy.ckpt", **settings):
    torch.manual_seed(0)
    agent = Noisy("CartPole-v1", seed=0, **settings)
    Trainer(max_epochs=epochs, accelerator="cpu").fit(agent)
    agent.save(path)
    return agent, Noisy.load_from_checkpoint(path)


if __name__ == "__main__":
    print("Mean return of the reloaded agent:", main()[1].evaluate().mean())
