"""IQN (Dabney et al. 2018), as a head with parameters of its own."""

import torch
import torch.nn.functional as F
from pytorch_lightning import Trainer
from torch import nn

from fox_agent import C51, Head, Loss


class ImplicitQuantileHead(Head):
    """The network gives each action an embedding, which this head turns into any quantile."""

    outputs_are_values = False

    def __init__(self, width=32, samples=8):
        super().__init__(outputs=width)
        self.embed, self.read = nn.Linear(32, width), nn.Linear(width, 1)
        self.register_buffer("frequencies", torch.pi * torch.arange(32))
        self.register_buffer("levels", (torch.arange(samples) + 0.5) / samples)

    def quantiles(self, outputs, levels):
        embedded = self.embed(torch.cos(levels.unsqueeze(-1) * self.frequencies)).relu()
        return self.read(outputs.unsqueeze(-2) * embedded).squeeze(-1)

    def distribution(self, outputs):
        points = self.quantiles(outputs, self.levels).sort(-1).values
        return points, torch.full_like(points, 1 / len(self.levels))

    def loss(self, taken, following, reward, discount):
        levels, others = torch.rand(2, *taken.shape[:2], len(self.levels), device=taken.device)
        target = reward + discount * self.target.quantiles(following, others)
        errors = target.unsqueeze(-1) - self.quantiles(taken, levels).unsqueeze(-2)
        lean = (levels.unsqueeze(-2) - (errors < 0).float()).abs()
        losses = lean * F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        return Loss(losses.mean((1, 2, 3)), errors.mean((2, 3)).abs().mean(1))

    def rescale(self, gain, offset):
        self.read.weight.mul_(gain)
        self.read.bias.mul_(gain).add_(offset)


def main(epochs=15, path="iqn.ckpt", **settings):
    torch.manual_seed(0)
    agent = C51("CartPole-v1", head=ImplicitQuantileHead(), seed=0, **settings)
    Trainer(max_epochs=epochs, accelerator="cpu").fit(agent)
    agent.save(path)
    return agent, C51.load_from_checkpoint(path, head=ImplicitQuantileHead())


if __name__ == "__main__":
    print("Mean return of the reloaded agent:", main()[1].evaluate().mean())
