"""RobustPopArt on a regression whose targets are large and heavy-tailed."""

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fox_callbacks import Normalizer, RobustPopArt


def signal(x: Tensor) -> Tensor:
    return 50_000 + 2_000 * (torch.sin(3 * x[:, :1]) + x[:, 1:] ** 2)


class Regression(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1))
        self.normalizer = Normalizer(self.network[-1])  # 1

    def forward(self, x: Tensor) -> Tensor:
        return self.normalizer.denormalize(self.network(x))  # 2

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        self.normalizer.observe(y)  # 3
        return F.huber_loss(self.network(x), self.normalizer(y))  # 4

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


def median_error(callbacks: list[RobustPopArt], seed: int) -> float:
    torch.manual_seed(seed)
    x, unseen = torch.rand(2, 2_048, 2) * 2 - 1
    y = signal(x) + 100 * torch.empty(len(x), 1).cauchy_()
    model = Regression()
    Trainer(max_epochs=15, accelerator="cpu", barebones=True, callbacks=callbacks).fit(
        model, DataLoader(TensorDataset(x, y), batch_size=128, shuffle=True)
    )
    return (model(unseen) - signal(unseen)).abs().median().item()


def compare(seed: int = 0) -> dict[str, float]:
    return {"without": median_error([], seed), "with": median_error([RobustPopArt()], seed)}  # 5


if __name__ == "__main__":
    for name, error in compare().items():
        print(f"Median error {name} RobustPopArt: {error:,.0f}")
