// Block-wide reductions and scans. Every thread of the block must make each call.

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int WARPS = THREADS / WARP;
constexpr u32 WHOLE_WARP = 0xffffffffu;

__device__ __forceinline__ int grid_thread() { return blockIdx.x * THREADS + threadIdx.x; }

// Combines the threads' values in a fixed order, and gives every thread the result.
template <class Combine>
__device__ __forceinline__ double block_reduce(double value, Combine combine) {
    __shared__ double of_warp[WARPS];
#pragma unroll
    for (int flipped = WARP / 2; flipped > 0; flipped /= 2)
        value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, flipped));
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) value = combine(value, of_warp[warp]);
    __syncthreads();
    return value;
}

__device__ __forceinline__ double block_sum(double value) {
    return block_reduce(value, [](double a, double b) { return a + b; });
}

__device__ __forceinline__ double block_min(double value) {
    return block_reduce(value, [](double a, double b) { return lesser(a, b); });
}

// Returns the sum of `count` over the threads before this one. `total` gets the sum over all.
__device__ __forceinline__ int block_scan(int count, int& total) {
    __shared__ int of_warp[WARPS];
    const int lane = threadIdx.x % WARP, own_warp = threadIdx.x / WARP;
    int through = count;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = __shfl_up_sync(WHOLE_WARP, through, distance);
        if (lane >= distance) through += earlier;
    }
    if (lane == WARP - 1) of_warp[own_warp] = through;
    __syncthreads();
    total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
        if (warp < own_warp) through += of_warp[warp];
        total += of_warp[warp];
    }
    __syncthreads();
    return through - count;
}

// True in the one block that gets here last, which then sees all that the others wrote. This lets
// a launch end with a serial step, and no block ever waits for another. `arrivals` is left at 0.
__device__ __forceinline__ bool last_block(u32* arrivals) {
    __syncthreads();
    if (gridDim.x == 1) return true;
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicAdd(arrivals, 1u) == gridDim.x - 1;
        __threadfence();
        if (last) atomicExch(arrivals, 0u);
    }
    return __syncthreads_or(last);
}
