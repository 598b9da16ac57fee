import pytest
import torch
from pytorch_lightning import LightningModule
from torch import nn

from fox_callbacks import AtomWarmStart, Curriculum, LossWeighter, Normalizer, RobustPopArt, Support
from tests.trainers import quiet_trainer


class Regression(LightningModule):
    """Its targets double each epoch. Records what the callbacks had set at each step."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.parts = nn.ModuleList(
            [Normalizer(self.layer, window=5), Support(window=5), LossWeighter()]
        )
        self.seen = []

    def training_step(self, batch, batch_idx):
        normalizer, support, weighter = self.parts
        self.seen.append(
            (float(normalizer.scale), float(support.atoms.max()), float(weighter.fraction))
        )
        targets = batch * 2**self.current_epoch
        normalizer.observe(targets)
        support.observe(targets)
        losses = (self.layer(batch[:, None])[:, 0] - normalizer(targets)) ** 2
        return (weighter(losses) * losses).mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(5.0).repeat(2), batch_size=5)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_the_callbacks_drive_their_parts_once_there_are_values_and_then_each_epoch():
    module = Regression()
    callbacks = [AtomWarmStart(margin=0), RobustPopArt(), Curriculum(1, ramp_epochs=2, start=0)]
    quiet_trainer(max_epochs=3, callbacks=callbacks).fit(module)
    assert module.seen == [
        (1, 50, 0),
        (2, 4, 0),
        (2, 4, 0.25),
        (2, 4, 0.25),
        (4, 8, 0.5),
        (4, 8, 0.5),
    ]


@pytest.mark.parametrize(
    ("callback", "part"),
    [(AtomWarmStart, "Support"), (RobustPopArt, "Normalizer"), (Curriculum, "LossWeighter")],
)
def test_a_callback_with_nothing_to_drive_says_which_part_to_add(callback, part):
    module = Regression()
    del module.parts
    with pytest.raises(ValueError, match=f"found no fox_callbacks.{part} in Regression. Add one"):
        quiet_trainer(max_epochs=1, callbacks=[callback()]).fit(module)
