import copy
import pickle

import pytest
import torch
from pytorch_lightning import LightningModule
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from fox_callbacks import AtomWarmStart, Curriculum, LossWeighter, Normalizer, RobustPopArt, Support
from tests.trainers import quiet_trainer


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


class AllThree(LightningModule):
    """Its targets grow from batch to batch, and its pools wrap within an epoch."""

    def __init__(self, columns):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.logits = nn.Linear(2, 2), nn.Linear(2, 10)
        self.normalizer = Normalizer(self.last, columns=columns, window=20)
        self.support = Support(5, 2, normalizer=self.normalizer, window=20)
        self.weighter = LossWeighter()
        self.x = torch.randn(24, 2)

    def training_step(self, batch):
        x, y = batch
        self.normalizer.observe(y)
        self.support.observe(y)
        self.support.observe_rewards(y)
        logits = self.logits(x).view(-1, 2, 5)
        losses = (self.last(x) - self.normalizer(y)).square().sum(1)
        losses = losses - (self.support(y) * logits.log_softmax(-1)).sum((1, 2))
        losses = losses + 0.01 * (self.support.mean(logits.softmax(-1)) - y).abs().sum(1)
        return (self.weighter(losses) * losses).mean()

    def train_dataloader(self):
        data = torch.utils.data.TensorDataset(self.x, self.x * torch.arange(24.0)[:, None])
        return torch.utils.data.DataLoader(data, 8)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@pytest.mark.parametrize("columns", [1, 2])
def test_a_fit_compiles_one_whole_graph_once_and_ends_as_an_eager_one(columns, counter):
    eager, module = AllThree(columns), AllThree(columns)
    for each in (eager, torch.compile(module, backend=counter, fullgraph=True)):
        callbacks = [RobustPopArt(), AtomWarmStart(), Curriculum(1)]
        quiet_trainer(max_epochs=4, callbacks=callbacks).fit(each)
    assert counter.frame_count == 1
    assert module.support.placed
    torch.testing.assert_close(module.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [Normalizer, Support, LossWeighter])
def test_a_module_compiled_alone_follows_its_callback_without_recompiling(kind, counter):
    torch.manual_seed(0)
    module = kind()
    compiled = torch.compile(module, backend=counter, fullgraph=True)
    for step in range(4):
        values = torch.randn(16).round(decimals=1) * 10**step
        values[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        torch.testing.assert_close(compiled(values), module(values), rtol=0, atol=0, equal_nan=True)
        if kind is LossWeighter:
            module.fraction.fill_(step / 4)
        else:
            compiled.observe(values)
            (RobustPopArt if kind is Normalizer else AtomWarmStart)().fit(module)
    assert counter.frame_count == 1


# Dynamo reads the `grad` of each input that it traces.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_compiled_code_feeds_each_copy_its_own_values_in_order(counter):
    @torch.compile(backend=counter, fullgraph=True)
    def feed(normalizer, values):
        normalizer.observe(values)
        normalizer.observe(-values)

    first = Normalizer(window=3)
    copies = [first, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    for index, normalizer in enumerate(copies):
        feed(normalizer, torch.tensor([1.0, 2.0], requires_grad=True) + index)
    held = [normalizer.pool.rows().flatten().tolist() for normalizer in copies]
    assert held == [[2, -1, -2], [3, -2, -3], [4, -3, -4]]
    assert counter.frame_count == 1
