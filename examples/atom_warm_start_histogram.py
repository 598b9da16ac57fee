"""AtomWarmStart on a histogram-loss regression, with small and skewed targets."""

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fox_callbacks import AtomWarmStart, Support


def signal(x: Tensor) -> Tensor:
    return 1e-3 * torch.exp(torch.sin(3 * x[:, 0]) + x[:, 1])


class HistogramRegression(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 31))
        self.support = Support(31)  # 1

    def forward(self, x: Tensor) -> Tensor:
        return self.support.mean(self.network(x).softmax(-1))  # 2

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        self.support.observe(y)  # 3
        return F.cross_entropy(self.network(x), self.support(y))  # 4

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-2)


def relative_error(callbacks: list[AtomWarmStart], seed: int) -> float:
    torch.manual_seed(seed)
    x, unseen = torch.rand(2, 2_048, 2) * 2 - 1
    y = signal(x) * (1 + 0.1 * torch.randn(len(x)))
    model = HistogramRegression()
    Trainer(max_epochs=30, accelerator="cpu", barebones=True, callbacks=callbacks).fit(
        model, DataLoader(TensorDataset(x, y), batch_size=128, shuffle=True)
    )
    return (model(unseen) / signal(unseen) - 1).abs().median().item()


def compare(seed: int = 0) -> dict[str, float]:
    return {
        "without": relative_error([], seed),
        "with": relative_error([AtomWarmStart()], seed),
    }  # 5


if __name__ == "__main__":
    for name, error in compare().items():
        print(f"Median relative error {name} AtomWarmStart: {error:.1%}")
