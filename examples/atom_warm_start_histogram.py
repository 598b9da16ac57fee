"""AtomWarmStart on a histogram-loss regression, whose skewed targets grow tenfold.

It is compared with bins that are placed once, at the quantiles of the first epoch's targets.
"""

from statistics import median

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fox_callbacks import AtomWarmStart, Support

EPOCHS, ATOMS = 20, 31


class HistogramRegression(LightningModule):
    """Learns `targets[epoch]` from `x`."""

    def __init__(self, x: Tensor, targets: Tensor) -> None:
        super().__init__()
        self.x, self.targets = x, targets
        self.network = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, ATOMS))
        self.support = Support(ATOMS, window=len(x))  # 1

    def forward(self, x: Tensor) -> Tensor:
        return self.support.mean(self.network(x).softmax(-1))  # 2

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        self.support.observe(y)  # 3
        return F.cross_entropy(self.network(x), self.support(y))  # 4

    def train_dataloader(self) -> DataLoader:
        data = TensorDataset(self.x, self.targets[self.current_epoch])
        return DataLoader(data, batch_size=128, shuffle=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-2)


def train(
    x: Tensor, targets: Tensor, once: Tensor | None = None, **options: float
) -> HistogramRegression:
    """With the callback, or else with the atoms that are placed `once`."""
    model = HistogramRegression(x, targets)
    if once is not None:
        model.support.place(once.numpy())
    Trainer(
        callbacks=[AtomWarmStart(**options)] if once is None else [],  # 5
        max_epochs=EPOCHS,
        reload_dataloaders_every_n_epochs=1,
        accelerator="cpu",
        barebones=True,
    ).fit(model)
    return model


def make_data(growth: float = 10, skew: float = 1) -> tuple[Tensor, ...]:
    """Inputs, each epoch's targets, unseen inputs, and their last targets without the noise."""
    x = torch.rand(2, 2_048, 2) * 2 - 1
    signal = 1e-3 * torch.exp(skew * (torch.sin(3 * x[..., 0]) + x[..., 1]))
    noise = 1 + 0.1 * torch.randn(2_048)
    sizes = growth ** torch.linspace(0, 1.5, EPOCHS).clamp(max=1)  # level for the last third
    return x[0], sizes[:, None] * signal[0] * noise, x[1], growth * signal[1]


def quantile_bins(y: Tensor) -> Tensor:
    return y.quantile(torch.linspace(0, 1, ATOMS))


def relative_error(predicted: Tensor, truth: Tensor) -> float:
    return (predicted / truth - 1).abs().median().item()


def compare(seed: int = 0) -> dict[str, float]:
    torch.manual_seed(seed)
    x, targets, unseen, truth = make_data()
    errors = {}
    for name, once in {"without": quantile_bins(targets[0]), "with": None}.items():
        torch.manual_seed(seed)
        errors[name] = relative_error(train(x, targets, once)(unseen), truth)
    return errors


if __name__ == "__main__":
    runs = [compare(seed) for seed in range(5)]
    for name, label in {"without": "quantile bins once", "with": "AtomWarmStart"}.items():
        print(f"Relative error, median of 5 seeds, {label}: {median(r[name] for r in runs):.1%}")
