"""The emulator must itself notice what a GPU would."""

from unittest import mock

import pytest
import torch

from fox_kernels.cuda import source
from fox_kernels.cuda.launch import Kernel

CODE = """
typedef long long i64;
constexpr int THREADS = 64;
extern "C" __global__ void __launch_bounds__(THREADS) arrive(int* count, int* order) {
    order[atomicAdd(count, 1)] = blockIdx.x * THREADS + threadIdx.x;
}
extern "C" __global__ void __launch_bounds__(THREADS) exchange(int* out) {
    __shared__ int tile[THREADS];
    tile[threadIdx.x] = __shfl_xor_sync(~0u, threadIdx.x, 1) + __shfl_up_sync(~0u, threadIdx.x, 2);
    const int odd = __syncthreads_count(threadIdx.x % 2);
    out[threadIdx.x] = tile[THREADS - 1 - threadIdx.x] + 1000 * odd;
}
extern "C" __global__ void __launch_bounds__(THREADS) diverge(int* out, i64 leave) {
    if (threadIdx.x == 5 && leave) return;
    if (threadIdx.x == 5)
        __syncthreads();
    else
        __syncthreads();
}
"""
FILE = "emulator_example.cu"


@pytest.fixture(autouse=True)
def example(gpu):
    with mock.patch.object(source, "text", return_value=CODE):
        yield


def test_blocks_and_threads_each_run_once_in_a_new_order_at_every_launch():
    orders = torch.zeros(2, 20 * 64, dtype=torch.int32)
    for order in orders:
        Kernel(FILE, "arrive")(20, torch.zeros(1, dtype=torch.int32), order)
        assert sorted(order.tolist()) == list(range(20 * 64))
    blocks, threads = orders[:, ::64] // 64, orders[:, :64] % 64
    for first, second in (blocks.tolist(), threads.tolist()):
        assert sorted(first) != first != second


def test_shuffles_shared_memory_and_barriers_mean_what_they_do_in_cuda():
    out, thread = torch.zeros(64, dtype=torch.int32), torch.arange(64)
    Kernel(FILE, "exchange")(1, out)
    tile = (thread ^ 1) + torch.where(thread % 32 < 2, thread, thread - 2)
    assert out.tolist() == (tile.flip(0) + 32_000).tolist()


@pytest.mark.parametrize(("leave", "message"), [(1, "never reach"), (0, "different barriers")])
def test_a_barrier_that_not_every_thread_reaches_is_an_error(leave, message):
    with pytest.raises(RuntimeError, match=message):
        Kernel(FILE, "diverge")(1, torch.zeros(1, dtype=torch.int32), leave)
