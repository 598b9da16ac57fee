// Reads replay's storage: packed rows, sequences of ids, and stacked frames.

#include "types.cuh"

constexpr int THREADS = 256;
constexpr int LINK_THREADS = 128;  // for `follow` and `frames`
constexpr int COLUMNS = 8;

struct Table {
    const byte* rows;
    i64 capacity;
    i64 width;
    i64 pieces;                // per row, over all columns
    i64 offset[COLUMNS];       // of the column in a row, in bytes
    i64 piece_bytes[COLUMNS];
    i64 piece_count[COLUMNS];  // 0 for an unused column
};

// Copies up to COLUMNS fields of the chosen rows into one contiguous array each.
// Launch: one thread per piece, `pieces` for each id. A piece is 16, 4 or 1 bytes: the widest that
// its column's alignment allows. Neighbouring threads read neighbouring pieces of a row.
// Memory: rows (capacity, width) bytes.
extern "C" __global__ void __launch_bounds__(THREADS)
gather(Table table, const i64* ids, i64 size, OPTIONAL void* out0, OPTIONAL void* out1,
       OPTIONAL void* out2, OPTIONAL void* out3, OPTIONAL void* out4, OPTIONAL void* out5,
       OPTIONAL void* out6, OPTIONAL void* out7) {
    const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;
    const i64 item = thread / table.pieces;
    if (item >= size) return;
    const byte* row = table.rows + u64(ids[item]) % table.capacity * table.width;

    void* const outs[COLUMNS] = {out0, out1, out2, out3, out4, out5, out6, out7};
    const byte* from = nullptr;
    byte* to = nullptr;
    i64 piece = thread - item * table.pieces, bytes = 0;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
        if (0 <= piece && piece < table.piece_count[c]) {
            bytes = table.piece_bytes[c];
            from = row + table.offset[c] + piece * bytes;
            to = (byte*)outs[c] + (item * table.piece_count[c] + piece) * bytes;
        }
        piece -= table.piece_count[c];
    }
    if (bytes == 16)
        *(uint4*)to = *(const uint4*)from;
    else if (bytes == 4)
        *(u32*)to = *(const u32*)from;
    else
        *to = *from;
}

// Launch: one thread per chain.
// Memory: rows (capacity, width) bytes, with an int gap at `offset`; chains, real (count, length).
extern "C" __global__ void __launch_bounds__(LINK_THREADS)
follow(const byte* rows, i64 capacity, i64 width, i64 offset, const float* priority,
       const i64* ids, i64 count, i64 length, i64* chains, bool* real) {
    const i64 chain = i64(blockIdx.x) * LINK_THREADS + threadIdx.x;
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
    for (i64 i = threadIdx.x; i < size / i64(sizeof(Piece)); i += LINK_THREADS)
        ((Piece*)to)[i] = from ? ((const Piece*)from)[i] : Piece{};
}

// Launch: one block per frame, which is copied in the widest pieces that its size allows.
// Memory: blocks (n_blocks,) addresses of (per_block, size) bytes, or 0; out (frames, size).
extern "C" __global__ void __launch_bounds__(LINK_THREADS)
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
