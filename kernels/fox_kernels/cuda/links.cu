// Reads that follow links: from a row to its episode's next, and from a stack to its frames.

#include "types.cuh"

constexpr int THREADS = 128;

// Launch: one thread per chain.
// Memory: rows (capacity, width) bytes, with an int gap at `offset`; chains, real (count, length).
extern "C" __global__ void __launch_bounds__(THREADS)
follow(const byte* rows, i64 capacity, i64 width, i64 offset, const float* priority,
       const i64* ids, i64 count, i64 length, i64* chains, bool* real) {
    const i64 chain = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (chain >= count) return;
    i64 item = ids[chain];
    bool goes_on = true;
    for (i64 at = chain * length; at < (chain + 1) * length; ++at) {
        chains[at] = item;
        real[at] = goes_on;
        if (!goes_on) continue;
        const int gap = *(const int*)(rows + item % capacity * width + offset);
        goes_on = gap > 0 && priority[(item + gap) % capacity] > 0.0f;
        if (goes_on) item += gap;
    }
}

template <class Piece>
__device__ __forceinline__ void copy_frame(const byte* from, byte* to, i64 size) {
    for (i64 i = threadIdx.x; i < size / i64(sizeof(Piece)); i += THREADS)
        ((Piece*)to)[i] = from ? ((const Piece*)from)[i] : Piece{};
}

// Launch: one block per frame, which is copied in the widest pieces that its size allows.
// Memory: blocks (n_blocks,) addresses of (per_block, size) bytes, or 0; out (frames, size).
extern "C" __global__ void __launch_bounds__(THREADS)
frames(const i64* blocks, i64 n_blocks, i64 per_block, i64 size, const int* numbers, byte* out) {
    const i64 number = numbers[blockIdx.x];
    const i64 block = 0 <= number && number < n_blocks * per_block ? blocks[number / per_block] : 0;
    const byte* from = block ? (const byte*)block + number % per_block * size : nullptr;
    byte* to = out + blockIdx.x * size;
    const i64 alignment = block | i64(out) | size;
    if (alignment % 16 == 0)
        copy_frame<uint4>(from, to, size);
    else if (alignment % 4 == 0)
        copy_frame<u32>(from, to, size);
    else
        copy_frame<byte>(from, to, size);
}
