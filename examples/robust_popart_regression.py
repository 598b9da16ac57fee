"""RobustPopArt on a regression whose targets shrink a hundredfold, and of which 1% are outliers.

It is compared with standardising the targets once, from the first epoch's.
"""

from statistics import median

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fox_callbacks import Normalizer, RobustPopArt

EPOCHS = 15


class Regression(LightningModule):
    """Learns `targets[epoch]` from `x`."""

    def __init__(self, x: Tensor, targets: Tensor) -> None:
        super().__init__()
        self.x, self.targets = x, targets
        self.network = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 1))
        self.normalizer = Normalizer(self.network[-1], window=len(x))  # 1

    def forward(self, x: Tensor) -> Tensor:
        return self.normalizer.denormalize(self.network(x)[:, 0])  # 2

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        self.normalizer.observe(y)  # 3
        return F.huber_loss(self.network(x)[:, 0], self.normalizer(y))  # 4

    def train_dataloader(self) -> DataLoader:
        data = TensorDataset(self.x, self.targets[self.current_epoch])
        return DataLoader(data, batch_size=128, shuffle=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


def train(x: Tensor, targets: Tensor, once: tuple[Tensor, Tensor] | None = None) -> Regression:
    """With the callback, or else with the center and scale that are set `once`."""
    model = Regression(x, targets)
    if once is not None:
        model.normalizer.set_statistics(*once)
    Trainer(
        callbacks=[RobustPopArt()] if once is None else [],  # 5
        max_epochs=EPOCHS,
        reload_dataloaders_every_n_epochs=1,
        accelerator="cpu",
        barebones=True,
    ).fit(model)
    return model


def make_data(growth: float = 0.01, outliers: float = 0.01) -> tuple[Tensor, ...]:
    """Inputs, each epoch's targets, unseen inputs, and their last targets without the noise."""
    x = torch.rand(2, 2_048, 2) * 2 - 1
    signal = 50_000 + 10_000 * (torch.sin(3 * x[..., 0]) + x[..., 1] ** 2)
    y = signal[0] + 1_000 * torch.randn(2_048)
    y[torch.rand(2_048) < outliers] *= 1_000  # as if recorded in the wrong unit
    sizes = growth ** torch.linspace(0, 1.5, EPOCHS).clamp(max=1)  # level for the last third
    return x[0], sizes[:, None] * y, x[1], growth * signal[1]


def relative_error(predicted: Tensor, truth: Tensor) -> float:
    return (predicted / truth - 1).abs().median().item()


def compare(seed: int = 0) -> dict[str, float]:
    torch.manual_seed(seed)
    x, targets, unseen, truth = make_data()
    errors = {}
    for name, once in {"without": (targets[0].mean(), targets[0].std()), "with": None}.items():
        torch.manual_seed(seed)
        errors[name] = relative_error(train(x, targets, once)(unseen), truth)
    return errors


if __name__ == "__main__":
    runs = [compare(seed) for seed in range(5)]
    for name, label in {"without": "standardised once", "with": "RobustPopArt"}.items():
        print(f"Relative error, median of 5 seeds, {label}: {median(r[name] for r in runs):.1%}")
