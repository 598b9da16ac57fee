"""Curriculum on a classifier of which 30% of the training labels are wrong.

A network learns the rule before it memorises exceptions, so wrong labels are the hard half.
This schedule starts balanced and ends on the easy half, which keeps them from being memorised.
"""

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fox_callbacks import Curriculum, LossWeighter


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(20, 256), nn.ReLU(), nn.Linear(256, 4))
        self.weighter = LossWeighter()  # 1

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        losses = F.cross_entropy(self.network(x), y, reduction="none")  # 2
        return (self.weighter(losses) * losses).mean()  # 3

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


def error_rate(callbacks: list[Curriculum], seed: int) -> float:
    torch.manual_seed(seed)
    classes = torch.randint(4, (2, 1_024))
    x, unseen = 3 * torch.eye(4, 20)[classes] + torch.randn(2, 1_024, 20)
    wrong = torch.rand(len(x)) < 0.3
    y = (classes[0] + wrong * torch.randint(1, 4, wrong.shape)) % 4
    model = Classifier()
    Trainer(max_epochs=30, accelerator="cpu", barebones=True, callbacks=callbacks).fit(
        model, DataLoader(TensorDataset(x, y), batch_size=128, shuffle=True)
    )
    return (model.network(unseen).argmax(-1) != classes[1]).float().mean().item()


def compare(seed: int = 0) -> dict[str, float]:
    curriculum = Curriculum(warmup_epochs=2, ramp_epochs=2, start=0.5, end=0.0)  # 4
    return {"without": error_rate([], seed), "with": error_rate([curriculum], seed)}


if __name__ == "__main__":
    for name, error in compare().items():
        print(f"Error on clean, unseen data {name} Curriculum: {error:.1%}")
