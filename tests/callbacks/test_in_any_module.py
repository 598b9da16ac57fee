import pytest
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import WeightAveraging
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


class Shared(LightningModule):
    """A squared loss on large targets, in a step that also validates, on far larger ones."""

    def __init__(self, optimizer):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.normalizer = Normalizer(self.layer)
        self.support = Support()
        self.optimizer = optimizer

    def training_step(self, x, batch_idx):
        targets = (5e4 + 1e4 * x) * (1 if self.training else 100)
        self.normalizer.observe(targets)
        self.support.observe(targets)
        return nn.functional.mse_loss(self.layer(x), self.normalizer(targets))

    validation_step = training_step

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 9).repeat(30)[:, None], 9)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), 0.1)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_the_first_batchs_raw_targets_do_not_wreck_a_squared_loss(optimizer, accumulate):
    torch.manual_seed(0)
    module = Shared(optimizer)
    options = {"accumulate_grad_batches": accumulate, "limit_val_batches": 0}
    quiet_trainer(max_epochs=6, callbacks=[RobustPopArt()], **options).fit(module)
    predicted = module.normalizer.denormalize(module.layer(torch.ones(1)))
    assert predicted.item() == pytest.approx(6e4, rel=0.01)


def test_validation_feeds_no_statistics_even_before_the_fit():
    module = Shared(torch.optim.SGD)
    trainer = quiet_trainer(max_epochs=2, callbacks=[RobustPopArt(), AtomWarmStart(margin=0)])
    trainer.validate(module, verbose=False)
    trainer.fit(module)
    assert (module.normalizer.center, module.support.atoms.max()) == (5e4, 6e4)


def test_values_fed_in_inference_mode_can_be_added_to():
    normalizer = Normalizer()
    with torch.inference_mode():
        normalizer.observe(torch.tensor([1.0, 2.0]))
    normalizer.observe(torch.tensor([3.0]))
    RobustPopArt().fit(normalizer)
    assert normalizer.center == 2


def test_a_module_with_the_parts_can_have_its_weights_averaged():
    module = Shared(torch.optim.SGD)
    quiet_trainer(max_epochs=1, callbacks=[RobustPopArt(), WeightAveraging()]).fit(module)
    assert module.layer.weight.isfinite().all()


def test_half_precision_statistics_are_refused():
    trainer = quiet_trainer(max_epochs=1, precision="bf16-true", callbacks=[AtomWarmStart()])
    with pytest.raises(ValueError, match="support is in half precision"):
        trainer.fit(Shared(torch.optim.SGD))
