"""What only a real GPU has: streams, its own memory, and a driver."""

import threading

import pytest
import torch

from fox_agent.cli import doctor
from fox_agent.replay import PrioritizedReplay
from fox_kernels import replay_device, sort

pytestmark = pytest.mark.gpu


def filled(device):
    replay = PrioritizedReplay(5_000, device=device, seed=0)
    replay.add(x=torch.arange(5_000, device=device), priorities=torch.rand(5_000, device=device))
    return replay


def test_replay_lives_on_the_gpu_and_the_doctor_is_content(gpu):
    assert replay_device("cuda") == gpu
    assert filled(gpu).sample(8).data["x"].device == gpu
    assert doctor.run() == 0


def test_a_kernel_queues_behind_the_work_on_torchs_current_stream(gpu):
    keys, stream = torch.zeros(100_000, device=gpu), torch.cuda.Stream()
    sort(keys)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # Clock cycles. On another stream the sort would overtake.
        found = sort(keys.add_(1))
    stream.synchronize()
    assert (found == 1).all()


def test_a_new_thread_can_sample(gpu):
    replay, batches = filled(gpu), []
    thread = threading.Thread(target=lambda: batches.append(replay.sample(64)))
    thread.start()
    thread.join()
    assert torch.equal(batches[0].data["x"], batches[0].indices)


def test_a_gpu_that_is_not_the_current_one_works(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = torch.device("cuda", 1 - gpu.index % 2)
    batch = filled(other).sample(64)
    assert batch.indices.device == other
    assert torch.equal(batch.data["x"], batch.indices)


def test_a_buffer_moves_between_the_gpu_and_the_host(gpu):
    on_gpu, on_host = filled(gpu), PrioritizedReplay(5_000)
    on_gpu.sample(64)
    on_host.load_state_dict(on_gpu.state_dict())
    assert on_host.sample(64).indices.tolist() == on_gpu.sample(64).indices.tolist()


def test_rows_too_large_for_the_gpu_are_refused_before_they_are_allocated(gpu):
    replay = PrioritizedReplay(1_000_000, device=gpu)
    before = torch.cuda.memory_allocated(gpu)
    with pytest.raises(MemoryError, match=r"needs .* available on cuda"):
        replay.add(x=torch.zeros(1, 2**20))
    assert torch.cuda.memory_allocated(gpu) <= before
