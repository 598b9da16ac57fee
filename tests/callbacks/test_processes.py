"""Two gloo processes that each feed their own half of the rows."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fox_callbacks import AtomWarmStart, Normalizer, RobustPopArt, Support


def rows():
    """The last column is NaN in one process, and the first is 0 in the other."""
    values = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    values[:20, 2], values[20:, 0] = torch.nan, 0
    return values * torch.tensor([1e-4, 1, 1e6])


def fit(values, kind):
    torch.manual_seed(0)
    layer = nn.Linear(1, 3)
    normalizer = Normalizer(layer, columns=3)
    support = Support(5, 3, normalizer=normalizer)
    for growth in (1, 10):
        normalizer.observe(growth * values)
        support.observe(growth * values)
        RobustPopArt(kind).fit(normalizer)
        AtomWarmStart().fit(support)
    return [*normalizer.buffers(), support.atoms, layer.weight.detach(), layer.bias.detach()]


def work(rank, folder, kind):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(fit(rows().chunk(2)[rank], kind), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["robust", "welford"])
def test_each_process_gets_the_columns_statistics_of_all_the_rows(kind, tmp_path):
    expected = fit(rows(), kind)
    torch.multiprocessing.start_processes(work, (tmp_path, kind), nprocs=2, start_method="fork")
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=0, atol=0)
