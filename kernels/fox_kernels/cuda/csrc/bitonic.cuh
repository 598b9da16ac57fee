// A bitonic network over unsigned words, for any number of tiles.
//
// Level k merges sorted runs of 2^(k-1) words into runs of 2^k. Its first step is a mirror (word i
// of a run meets word 2^k - 1 - i), and the rest are strides of 2^(k-2) down to 1. In this form
// every comparison puts the smaller word first. So the tiles past the end can be imagined full of
// the largest word there is: they never change, and need neither memory nor work.
//
// A thread holds 2^SPAN words whose indices differ in SPAN adjacent bits, and does the steps on
// those bits in registers. Between such groups of steps threads exchange words, through shared
// memory inside a tile and through global memory between tiles.

constexpr int THREADS = 256;
constexpr int THREAD_BITS = 8;
constexpr int NARROW_SPAN = 5;  // 32-bit words
constexpr int WIDE_SPAN = 4;    // 64-bit words
constexpr int FUSED_LEVELS = 2;

template <class Word>
struct Network {
    static constexpr int SPAN = sizeof(Word) == 4 ? NARROW_SPAN : WIDE_SPAN;
    static constexpr int HELD = 1 << SPAN;
    static constexpr int TILE_BITS = SPAN + THREAD_BITS;
    static constexpr u32 TILE = 1u << TILE_BITS;
    static constexpr u32 PADDED_TILE = TILE + THREADS;
    static constexpr Word LARGEST = ~Word(0);

    typedef Word Held[HELD];

    // Which words a thread holds when the register number fills the index bits from `low` up.
    //
    // Under a mirror the upper half of the registers comes from the reflected position, and is read
    // backwards. That turns the mirror into a plain stride, and leaves that half bitonic, so the
    // remaining steps sort it all the same.
    struct Layout {
        u32 lower, upper, backwards;
        int low;

        __device__ __forceinline__ Layout(u32 thread, int low, bool mirror) : low(low) {
            const u32 below = (1u << low) - 1;
            lower = (thread & ~below) << SPAN | (thread & below);
            upper = mirror ? lower ^ below : lower;
            backwards = mirror ? HELD / 2 - 1 : 0;
        }
        __device__ __forceinline__ u32 base(int r) const { return r < HELD / 2 ? lower : upper; }
        __device__ __forceinline__ u32 written(int r) const { return u32(r) << low; }
        __device__ __forceinline__ u32 read(int r) const {
            return written(r < HELD / 2 ? r : r ^ backwards);
        }
    };

    // One spare word after every 128 bytes keeps each layout free of bank conflicts.
    static __device__ __forceinline__ u32 padded(u32 i) { return i + (i >> SPAN); }

    // Word `r * THREADS + threadIdx.x` of the tile.
    static __device__ __forceinline__ Word coalesced(const Word* tile, int r) {
        return tile[padded(threadIdx.x) + padded(r * THREADS)];
    }

    // The block's tile in a row of `words`.
    static __device__ __forceinline__ u64 tile_start(i64 row, u32 block = blockIdx.x) {
        return u64(row * gridDim.x + block) * TILE;
    }

    static __device__ __forceinline__ void step(Held& w, int bit, int partner) {
#pragma unroll
        for (int r = 0; r < HELD; ++r) {
            if (r >> bit & 1) continue;
            const Word a = w[r], b = w[r ^ partner];
            w[r] = lesser(a, b);
            w[r ^ partner] = greater(a, b);
        }
    }

    // The strides on the lowest `count` bits of the register number.
    static __device__ __forceinline__ void strides(Held& w, int count) {
#pragma unroll
        for (int bit = SPAN - 1; bit >= 0; --bit)
            if (bit < count) step(w, bit, 1 << bit);
    }

    static __device__ __forceinline__ void put(Word* tile, const Held& w, const Layout& at) {
#pragma unroll
        for (int r = 0; r < HELD; ++r) tile[padded(at.base(r)) + padded(at.written(r))] = w[r];
        __syncthreads();
    }

    // Up to SPAN steps inside the tile, from index bit `bits - 1` down. Returns how many are left.
    // Each thread writes back to the places that it read, so one barrier is enough.
    static __device__ __forceinline__ int tile_steps(Word* tile, int bits, bool mirror) {
        const Layout at(threadIdx.x, greater(bits - SPAN, 0), mirror);
        Held w;
#pragma unroll
        for (int r = 0; r < HELD; ++r) w[r] = tile[padded(at.base(r)) + padded(at.read(r))];
        strides(w, bits);
        put(tile, w, at);
        return at.low;
    }

    // Sorts the block's registers into `tile`. It does not matter which thread holds which word.
    static __device__ __forceinline__ void sort_tile(Word* tile, Held& w) {
#pragma unroll
        for (int level = 1; level <= SPAN; ++level) {
            step(w, level - 1, (1 << level) - 1);
            strides(w, level - 1);
        }
        put(tile, w, Layout(threadIdx.x, 0, false));
#pragma unroll 1
        for (int level = SPAN + 1; level <= TILE_BITS; ++level)
#pragma unroll 1
            for (int bits = level; bits > 0;) bits = tile_steps(tile, bits, bits == level);
    }

    // A tile as it would stand after meeting tile `block ^ flipped` in a mirror, if there is one.
    static __device__ __forceinline__ void read_tile(Held& w, const Word* words, i64 row, u32 block,
                                                     u32 flipped) {
        const Word* own = words + tile_start(row, block) + threadIdx.x;
#pragma unroll
        for (int r = 0; r < HELD; ++r) w[r] = own[r * THREADS];
        const u32 partner = block ^ flipped;
        if (partner == block || partner >= gridDim.x) return;
        const Word* other = words + tile_start(row, partner) + (TILE - 1 - threadIdx.x);
#pragma unroll
        for (int r = 0; r < HELD; ++r) keep_one(w[r], other[-r * THREADS], partner < block);
    }

    static __device__ __forceinline__ void keep_one(Word& own, Word other, bool larger) {
        if ((own < other) == larger) own = other;
    }

    // Reads the block's tile and does the steps of a level that lie inside it. The first two levels
    // above a tile (`fused` 1 and 2) have so few longer steps that reading the partner tiles too is
    // cheaper than a launch of their own; the result must then go to the other row.
    static __device__ __forceinline__ void merge_tile(Word* tile, const Word* words, i64 row,
                                                      int fused) {
        const u32 flipped = (1u << fused) - 1, neighbour = blockIdx.x ^ 1;
        Held w;
        read_tile(w, words, row, blockIdx.x, flipped);
        if (fused == FUSED_LEVELS && neighbour < gridDim.x) {
            Held other;
            read_tile(other, words, row, neighbour, flipped);
#pragma unroll
            for (int r = 0; r < HELD; ++r) keep_one(w[r], other[r], neighbour < blockIdx.x);
        }
        strides(w, SPAN);
        put(tile, w, Layout(threadIdx.x, THREAD_BITS, false));
        static_assert(2 * SPAN >= THREAD_BITS, "two groups must finish the level");
        tile_steps(tile, tile_steps(tile, THREAD_BITS, false), false);
    }

    static __device__ __forceinline__ void write_tile(const Word* tile, Word* words, i64 row) {
        Word* own = words + tile_start(row) + threadIdx.x;
#pragma unroll
        for (int r = 0; r < HELD; ++r) own[r * THREADS] = coalesced(tile, r);
    }

    // SPAN steps in one pass through `length` words of global memory, in place.
    static __device__ __forceinline__ void stride(Word* words, u32 length, int low, bool mirror) {
        const Layout at(blockIdx.x * THREADS + threadIdx.x, low, mirror);
        Held w;
#pragma unroll
        for (int r = 0; r < HELD; ++r) {
            const u32 i = at.base(r) + at.read(r);
            w[r] = i < length ? words[i] : LARGEST;
        }
        strides(w, SPAN);
#pragma unroll
        for (int r = 0; r < HELD; ++r) {
            const u32 i = at.base(r) + at.written(r);
            if (i < length) words[i] = w[r];
        }
    }
};
