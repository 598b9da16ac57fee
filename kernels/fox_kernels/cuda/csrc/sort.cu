// Sorts float32 keys, alone (`keys_*`) or with values (`pairs_*`).
//
// A key becomes an unsigned word of the same order. With values, the key's position fills the low
// half of a 64-bit word, which makes the sort stable; the values (4 or 8 bytes each) move once, at
// the end.
//
// Launch: `*_sort` and `*_merge` take one block per tile (8,192 keys or 4,096 pairs). `*_stride`
// takes one thread per 32 keys or 16 pairs, counted over the runs that hold any data.
// Memory: `words` is two rows of whole tiles; `from` and `to` name a row. The last launch is given
// `sorted`, and writes the result there instead.

#include "types.cuh"
#include "bitonic.cuh"

typedef Network<u32> Keys;
typedef Network<u64> Pairs;

constexpr u32 SIGN = 0x80000000u;
constexpr u32 INFINITE = 0x7f800000u;
constexpr u32 NEGATIVE_NANS = 0x007fffffu;

// -inf, ..., -0.0, 0.0, ..., inf, NaN. The subtraction wraps the negative NaNs round to the top.
// Only integer instructions touch a key, so denormals are not flushed and no bit is lost.
__device__ __forceinline__ u32 encode(u32 bits) {
    return (bits & SIGN ? ~bits : bits | SIGN) - NEGATIVE_NANS;
}

__device__ __forceinline__ u32 decode(u32 word) {
    word += NEGATIVE_NANS;
    return word & SIGN ? word ^ SIGN : ~word;
}

// As `encode`, except that the two zeros tie and so do all NaNs.
__device__ __forceinline__ u32 encode_tied(u32 bits) {
    const u32 magnitude = bits & ~SIGN;
    return magnitude > INFINITE ? ~0u : encode(magnitude ? bits : 0);
}

// Of the words `r * THREADS + threadIdx.x` of the block's tile, those with `r * THREADS` below the
// result are real. The rest are padding.
__device__ __forceinline__ int real_words(i64 n, u32 tile_size) {
    return lesser(n - blockIdx.x * tile_size - threadIdx.x, i64(tile_size));
}

__device__ __forceinline__ void write_keys(const u32* tile, i64 n, float* sorted) {
    u32* own = (u32*)sorted + Keys::tile_start(0) + threadIdx.x;
    const int real = real_words(n, Keys::TILE);
#pragma unroll
    for (int r = 0; r < Keys::HELD; ++r)
        if (r * THREADS < real) own[r * THREADS] = decode(Keys::coalesced(tile, r));
}

extern "C" __global__ void __launch_bounds__(THREADS)
keys_sort(const float* keys, i64 n, OPTIONAL u32* words, OPTIONAL float* sorted) {
    __shared__ u32 tile[Keys::PADDED_TILE];
    const u32* own = (const u32*)keys + Keys::tile_start(0) + threadIdx.x;
    const int real = real_words(n, Keys::TILE);
    Keys::Held w;
#pragma unroll
    for (int r = 0; r < Keys::HELD; ++r)
        w[r] = encode(r * THREADS < real ? own[r * THREADS] : decode(Keys::LARGEST));
    Keys::sort_tile(tile, w);
    if (sorted)
        write_keys(tile, n, sorted);
    else
        Keys::write_tile(tile, words, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
keys_merge(u32* words, i64 n, i64 from, i64 to, i64 fused, OPTIONAL float* sorted) {
    __shared__ u32 tile[Keys::PADDED_TILE];
    Keys::merge_tile(tile, words, from, fused);
    if (sorted)
        write_keys(tile, n, sorted);
    else
        Keys::write_tile(tile, words, to);
}

extern "C" __global__ void __launch_bounds__(THREADS)
keys_stride(u32* words, i64 length, i64 row, i64 low, i64 mirror) {
    Keys::stride(words + row * length, length, low, mirror);
}

// Moves items into the order of the tile. All the loads are issued before the first store.
template <class Item>
__device__ __forceinline__ void permute(const u64* tile, i64 n, const void* items, void* moved) {
    Item* own = (Item*)moved + Pairs::tile_start(0) + threadIdx.x;
    const int real = real_words(n, Pairs::TILE);
    Item held[Pairs::HELD];
#pragma unroll
    for (int r = 0; r < Pairs::HELD; ++r)
        held[r] = ((const Item*)items)[lesser(u32(Pairs::coalesced(tile, r)), u32(n - 1))];
#pragma unroll
    for (int r = 0; r < Pairs::HELD; ++r)
        if (r * THREADS < real) own[r * THREADS] = held[r];
}

__device__ __forceinline__ void write_pairs(const u64* tile, i64 n, const float* keys,
                                            const void* values, int value_bytes, float* sorted,
                                            void* moved) {
    permute<u32>(tile, n, keys, sorted);
    if (value_bytes == 8)
        permute<u64>(tile, n, values, moved);
    else
        permute<u32>(tile, n, values, moved);
}

extern "C" __global__ void __launch_bounds__(THREADS)
pairs_sort(const float* keys, i64 n, OPTIONAL u64* words, const void* values, i64 value_bytes,
           OPTIONAL float* sorted, OPTIONAL void* moved) {
    __shared__ u64 tile[Pairs::PADDED_TILE];
    const u32 first = Pairs::tile_start(0) + threadIdx.x;
    const u32* own = (const u32*)keys + first;
    const int real = real_words(n, Pairs::TILE);
    Pairs::Held w;
#pragma unroll
    for (int r = 0; r < Pairs::HELD; ++r) {
        const u32 key = encode_tied(r * THREADS < real ? own[r * THREADS] : 0);
        w[r] = r * THREADS < real ? u64(key) << 32 | (first + r * THREADS) : Pairs::LARGEST;
    }
    Pairs::sort_tile(tile, w);
    if (sorted)
        write_pairs(tile, n, keys, values, value_bytes, sorted, moved);
    else
        Pairs::write_tile(tile, words, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
pairs_merge(u64* words, i64 from, i64 to, i64 fused) {
    __shared__ u64 tile[Pairs::PADDED_TILE];
    Pairs::merge_tile(tile, words, from, fused);
    Pairs::write_tile(tile, words, to);
}

extern "C" __global__ void __launch_bounds__(THREADS)
pairs_last_merge(const u64* words, i64 n, i64 from, i64 fused, const float* keys,
                 const void* values, i64 value_bytes, float* sorted, void* moved) {
    __shared__ u64 tile[Pairs::PADDED_TILE];
    Pairs::merge_tile(tile, words, from, fused);
    write_pairs(tile, n, keys, values, value_bytes, sorted, moved);
}

extern "C" __global__ void __launch_bounds__(THREADS)
pairs_stride(u64* words, i64 length, i64 row, i64 low, i64 mirror) {
    Pairs::stride(words + row * length, length, low, mirror);
}
