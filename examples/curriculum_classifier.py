"""Curriculum on a classifier of which 30% of the training labels are wrong.

A network learns the rule before it memorises exceptions, so wrong labels are in the hard half.
This schedule starts balanced and then gives that half a tenth of the weight, which slows the
memorising. Do not give it none: a network then never learns its hard but right labels either.
It is compared with no weighting.
"""

from statistics import median

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fox_callbacks import Curriculum, LossWeighter

EPOCHS, CLASSES = 30, 10


class Classifier(LightningModule):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(features, 256), nn.ReLU(), nn.Linear(256, CLASSES))
        self.weighter = LossWeighter()  # 1

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        losses = F.cross_entropy(self.network(x), y, reduction="none")  # 2
        return (self.weighter(losses) * losses).mean()  # 3

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


def curriculum() -> Curriculum:
    return Curriculum(warmup_epochs=2, ramp_epochs=2, start=0.5, end=0.1)  # 4


def train(x: Tensor, y: Tensor, callbacks: list[Curriculum], epochs: int = EPOCHS) -> Classifier:
    model = Classifier(x.shape[1])
    Trainer(max_epochs=epochs, accelerator="cpu", barebones=True, callbacks=callbacks).fit(
        model, DataLoader(TensorDataset(x, y), batch_size=128, shuffle=True)
    )
    return model


def mislabel(y: Tensor) -> Tensor:
    wrong = torch.rand(len(y)) < 0.3
    return (y + wrong * torch.randint(1, CLASSES, y.shape)) % CLASSES


def make_data() -> tuple[Tensor, ...]:
    """Inputs, their partly wrong labels, unseen inputs, and their right labels."""
    classes = torch.randint(CLASSES, (2, 1_024))
    x, unseen = torch.eye(CLASSES, 20)[classes] + torch.randn(2, 1_024, 20) / 8
    return x, mislabel(classes[0]), unseen, classes[1]


def error_rate(model: Classifier, x: Tensor, y: Tensor) -> float:
    return (model.network(x).argmax(-1) != y).float().mean().item()


def compare(seed: int = 0) -> dict[str, float]:
    torch.manual_seed(seed)
    x, y, unseen, truth = make_data()
    errors = {}
    for name, callbacks in {"without": [], "with": [curriculum()]}.items():
        torch.manual_seed(seed)
        errors[name] = error_rate(train(x, y, callbacks), unseen, truth)
    return errors


if __name__ == "__main__":
    runs = [compare(seed) for seed in range(5)]
    for name, label in {"without": "no weighting", "with": "Curriculum"}.items():
        print(f"Test error, median of 5 seeds, {label}: {median(r[name] for r in runs):.1%}")
