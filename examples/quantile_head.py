"""QR-DQN (Dabney et al. 2018), as a head of one's own."""

import torch
import torch.nn.functional as F
from pytorch_lightning import Trainer

from fox_agent import C51, Head, Loss


class QuantileHead(Head):
    """Each output is a quantile of an action's return."""

    def __init__(self, quantiles=16):
        super().__init__(outputs=quantiles)
        self.register_buffer("levels", (torch.arange(quantiles) + 0.5) / quantiles)

    def values(self, outputs):
        return outputs.mean(-1)

    def distribution(self, outputs):
        return outputs.sort(-1).values, torch.full_like(outputs, 1 / self.outputs)

    def loss(self, taken, following, reward, discount):
        target = reward + discount * following
        errors = target.unsqueeze(-1) - taken.unsqueeze(-2)  # each target against each quantile
        lean = (self.levels - (errors < 0).float()).abs()
        losses = lean * F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        return Loss(losses.mean((1, 2, 3)), errors.mean((2, 3)).abs().mean(1))


def main(epochs=15, path="quantiles.ckpt", **settings):
    agent = C51("CartPole-v1", head=QuantileHead(), seed=0, **settings)
    Trainer(max_epochs=epochs, accelerator="cpu").fit(agent)
    agent.save(path)
    return agent, C51.load_from_checkpoint(path, head=QuantileHead())


if __name__ == "__main__":
    print("Mean return of the reloaded agent:", main()[1].evaluate().mean())
