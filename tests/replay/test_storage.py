import numpy as np
import pytest
import torch

from fox_agent.replay import PrioritizedReplay, memory
from fox_agent.replay.storage import Storage, layout_of
from tests.replay.contract import OFF


def fields(count):
    rng = np.random.default_rng(count)
    return {
        "image": rng.integers(0, 256, (count, 3, 5), np.uint8),
        "double": rng.random((count, 2)),
        "flag": rng.random(count) < 0.5,
        "half": torch.tensor(rng.random((count, 3))).bfloat16(),
        "graded": torch.tensor(rng.random((2, count)), dtype=torch.float32, requires_grad=True).T,
        "reversed": np.arange(count)[::-1],
        "nothing": np.zeros((count, 0), np.float32),
        "self": rng.random(count).tolist(),
    }


def test_every_kind_of_field_comes_back_unchanged_across_the_wrap():
    replay = PrioritizedReplay(7, **OFF)
    replay.add(**fields(4))
    replay.add(**fields(7))
    batch = replay.sample(7)
    assert list(batch.data) == list(fields(7))
    for name, value in fields(7).items():
        expected = torch.as_tensor(value.copy() if name == "reversed" else value)
        torch.testing.assert_close(batch.data[name], expected[batch.indices - 4], rtol=0, atol=0)


def test_the_path_for_a_gpu_writes_the_same_bytes():
    direct, staged = (Storage(7, layout_of(fields(1)), torch.device("cpu")) for _ in range(2))
    staged._host = None
    for storage in (direct, staged):
        values, count = storage.conform(fields(5))
        if storage is staged:
            values["graded"], values["half"] = fields(5)["graded"].detach(), fields(5)["half"]
        storage.write(4, count, values)
        storage.scatter("double", np.array([6, 0]), np.array([[1.0, 2.0], [3.0, 4.0]]))
    assert direct.rows.any()
    assert torch.equal(direct.rows, staged.rows)


def test_later_values_are_cast_only_if_they_fit():
    replay = PrioritizedReplay(1)
    replay.add(real=np.float32([0]), small=np.uint8([0]))
    replay.add(real=[3], small=[255])
    assert [value.item() for value in replay.sample(1).data.values()] == [3, 255]
    with pytest.raises(TypeError, match=r"'small' was first added as torch\.uint8"):
        replay.add(real=[3], small=[256])


def test_neither_inputs_nor_batches_share_memory_with_the_buffer():
    replay, obs = PrioritizedReplay(1), np.ones((1, 3))
    replay.add(obs=obs)
    obs[:] = 2
    replay.sample(1).data["obs"].fill_(3)
    assert replay.sample(1).data["obs"].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(("cooldown", "reserved"), [(50, 0), ("auto", 4)])
def test_an_item_costs_at_most_24_bytes_beyond_its_fields(cooldown, reserved):
    """Of what "auto" reserves, it writes only one batch's worth."""
    capacity = 100_000
    replay = PrioritizedReplay(capacity, cooldown=cooldown, normalize="buffer")
    replay.add(obs=np.zeros((1, 4), np.float32), action=[0], done=[False])  # the worst padding
    held = [*replay._sampler.state.tensors().values(), *replay._sampler.kernels._memory.values()]
    assert sum(tensor.nbytes for tensor in held) / capacity <= memory.SAMPLER_BYTES + reserved
    assert memory.SAMPLER_BYTES + replay._storage.width - 25 <= 24


def test_a_capacity_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"10,000,000,000,000 items needs 181\.9 TiB"):
        PrioritizedReplay(10**13)
    replay = PrioritizedReplay(2**20)
    with pytest.raises(MemoryError, match=r"needs 16\.0 TiB \(16,777,216 bytes of fields"):
        replay.add(obs=np.zeros((1, 2**24), np.uint8))
    assert len(replay) == 0


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [limit])
    limit.write_text("max\n")
    assert PrioritizedReplay(10).capacity == 10
    limit.write_text("1000\n")
    with pytest.raises(MemoryError, match="available on cpu"):
        PrioritizedReplay(10)
