// Draws a batch. The numbered steps are those of `Sampler.sample` in interface.py.
//
// Launch, in one of three ways:
//   sample_plain      without diversity and top rows: one launch, one thread per row.
//   sample_one_block  a small batch: one block does every step, with barriers between them.
//   sample_open, sample_cool_top, sample_draw, sample_keep, sample_weigh
//                     a large batch: the same steps with launches between them. The first is one
//                     block, the second a thread per top row, and the rest a thread per row.
//                     With a mass share, sample_carry (one block) and sample_cool_carried (any
//                     number of threads) come before them.
// Memory: `ids` holds slots until a row is weighed. `handoff` holds the number of carried slots,
// and then that of top rows.

#include "types.cuh"
#include "block.cuh"
#include "state.cuh"
#include "tree.cuh"
#include "window.cuh"
#include "weights.cuh"

constexpr int WEIGHED_AT_ONCE = 8;

struct Scratch {
    int* drawn;        // per draw of a round: its slot
    double* powered;   // per row: prob ** beta
    int* kept;         // per block: draws kept, not counting its first
    double* min_prob;  // per block: the smallest probability
};

// A launch's arguments.
struct Batch {
    const Sampler& s;
    const Scratch& scratch;
    const int size, top;
    i64* const ids;
    float* const weights;
    bool* const from_top;

    __device__ __forceinline__ bool plain() const {
        return s.counters[DRAWABLE] < size || (s.cooldown == 0 && top == 0);
    }

    // Whether draws start cooling, and repeats are dropped.
    __device__ __forceinline__ bool distinct() const { return s.cooldown > 0 && !plain(); }
};

__device__ __forceinline__ u64 mix(u64 z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ z >> 27) * 0x94D049BB133111EBull;
    return z ^ z >> 31;
}

// Draw j of the `missing` in a round: one point in each of that many equal strata of live mass.
__device__ __forceinline__ int draw(const Sampler& s, int round, int j, int missing) {
    constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;
    const u64 key = mix(mix(s.counters[SEED]) + GOLDEN * (s.counters[BATCHES] + 1));
    const double uniform = (mix(key + GOLDEN * ((u64(round) << 32) + j + 1)) >> 11) * 0x1p-53;
    return descend(s, (j + uniform) / missing * live_mass(s));
}

// Steps 1 to 3, in one block, up to the marking of the top rows. Returns their number. With a mass
// share, step 1 has been done.
__device__ __forceinline__ int open_batch(const Batch& b) {
    if (threadIdx.x == 0 && b.s.mass_share == 0.0) close_window_if_over(b.s, b.size);
    __syncthreads();
    if (b.plain() || b.top == 0) return 0;
    const int taken = take_top(b.s, b.top, b.ids);
    __syncthreads();
    for (int row = threadIdx.x; row < taken; row += THREADS) mark(b.s, b.ids[row]);
    return taken;
}

// Step 4, first half: one draw against the tree as it stood when the round began.
__device__ __forceinline__ void draw_and_mark(const Batch& b, int round, int j, int missing) {
    const Sampler& s = b.s;
    if (j == 0 && !b.plain()) s.gauges[DRAW_RATE] += missing * s.total[s.root] / live_mass(s);
    const int slot = draw(s, round, j, missing);
    b.scratch.drawn[j] = slot;
    if (b.distinct()) mark(s, slot);
}

__device__ __forceinline__ bool is_kept(const Batch& b, int j, int missing) {
    if (j >= missing) return false;
    return j == 0 || !b.distinct() || b.scratch.drawn[j] != b.scratch.drawn[j - 1];
}

// Step 4, second half, for a block's worth of draws: appends those that are kept after the first
// `filled` rows, and cools them. Returns how many.
__device__ __forceinline__ int keep(const Batch& b, int j, int missing, int filled, Scope scope) {
    const bool kept = is_kept(b, j, missing);
    int total;
    const int row = filled + block_scan(kept, total);
    if (kept) {
        b.ids[row] = b.scratch.drawn[j];
        if (b.distinct()) climb<COOLED>(b.s, b.scratch.drawn[j], scope);
    }
    return total;
}

// Step 4 from `round` on, in one block. A round always keeps its first draw, so this ends.
__device__ __forceinline__ void draw_rounds(const Batch& b, int round, int filled) {
    for (; filled < b.size; ++round) {
        const int missing = b.size - filled;
        for (int j = threadIdx.x; j < missing; j += THREADS) draw_and_mark(b, round, j, missing);
        __syncthreads();
        for (int first = 0; first < missing; first += THREADS)
            filled += keep(b, first + threadIdx.x, missing, filled, BLOCK);
        __syncthreads();
    }
}

// Step 5 for one row, whose slot becomes an id. Returns its inclusion probability.
__device__ __forceinline__ double finish_row(const Batch& b, int row, int slot, bool from_top) {
    const Sampler& s = b.s;
    double prob = 1.0;
    if (b.plain())
        prob = s.mass[slot];
    else if (!from_top)
        prob = inclusion_prob(s, b.size, b.top, s.mass[slot], s.place[slot]);
    const i64 head = s.counters[HEAD], next_slot = head % s.capacity;
    b.scratch.powered[row] = pow(prob, current_beta(s));
    b.ids[row] = head - next_slot + slot - (slot < next_slot ? 0 : s.capacity);
    b.from_top[row] = from_top;
    if (s.mass_share > 0.0 && !b.plain()) s.previous[row] = slot;
    return prob;
}

// Steps 6 and 7. `min_prob` is the smallest among the thread's rows. The last block finishes.
__device__ __forceinline__ void finish_batch(const Batch& b, double min_prob, int taken) {
    const Sampler& s = b.s;
    min_prob = block_min(min_prob);
    if (gridDim.x > 1) {
        if (threadIdx.x == 0) b.scratch.min_prob[blockIdx.x] = min_prob;
        if (!last_block(s.arrivals)) return;
        for (u32 i = threadIdx.x; i < gridDim.x; i += THREADS)
            min_prob = lesser(min_prob, b.scratch.min_prob[i]);
        min_prob = block_min(min_prob);
    }
    const bool plain = b.plain();
    if (!plain && s.gauges[MIN_PROB] > 0.0) min_prob = lesser(min_prob, s.gauges[MIN_PROB]);
    const double unit = pow(reference_prob(s, b.size, b.top, plain, min_prob), current_beta(s));

    double sum = 0.0, squares = 0.0;
    for (int first = threadIdx.x; first < b.size; first += THREADS * WEIGHED_AT_ONCE) {
        double powers[WEIGHED_AT_ONCE];  // Loaded together, so that their latencies overlap.
#pragma unroll
        for (int i = 0; i < WEIGHED_AT_ONCE; ++i)
            powers[i] = b.scratch.powered[lesser(first + i * THREADS, b.size - 1)];
#pragma unroll
        for (int i = 0; i < WEIGHED_AT_ONCE; ++i) {
            if (first + i * THREADS >= b.size) break;
            const double weight = greater(lesser(unit / powers[i], 1.0), SMALLEST);
            b.weights[first + i * THREADS] = weight;
            sum += weight;
            squares += weight * weight;
        }
    }
    sum = block_sum(sum);
    squares = block_sum(squares);

    if (threadIdx.x != 0) return;
    s.gauges[EFFECTIVE_SIZE] = sum * sum / squares;
    s.counters[BATCHES] += 1;
    s.counters[SAMPLES] += b.size;
    if (plain) return;
    s.gauges[MIN_PROB] = min_prob;
    s.counters[COOLING] += s.cooldown > 0 ? b.size : taken;
    s.counters[WINDOW_BATCHES] += 1;
    if (s.mass_share > 0.0) s.counters[PREVIOUS] = b.size;
    if (s.cooldown == 0) close_window(s);
}

// Steps 5 to 7, for the rows of this block.
__device__ __forceinline__ void weigh(const Batch& b, int taken) {
    double min_prob = 2 * LARGEST;
    for (int row = grid_thread(); row < b.size; row += gridDim.x * THREADS)
        min_prob = lesser(min_prob, finish_row(b, row, b.ids[row], row < taken));
    finish_batch(b, min_prob, taken);
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_plain(Sampler s, Scratch scratch, i64 size, i64* ids, float* weights, bool* from_top) {
    const Batch b{s, scratch, int(size), 0, ids, weights, from_top};
    const int row = grid_thread();
    if (row < size) ids[row] = draw(s, 0, row, size);
    weigh(b, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_one_block(Sampler s, Scratch scratch, i64 size, i64 top, i64* ids, float* weights,
                 bool* from_top) {
    const Batch b{s, scratch, int(size), int(top), ids, weights, from_top};
    if (s.mass_share > 0.0) {
        const int carried = carry_over(s, size);
        __syncthreads();
        for (int i = threadIdx.x; i < carried; i += THREADS) climb<COOLED>(s, s.previous[i], BLOCK);
    }
    const int taken = open_batch(b);
    __syncthreads();
    for (int row = threadIdx.x; row < taken; row += THREADS) climb<COOLED>(s, ids[row], BLOCK);
    __syncthreads();
    draw_rounds(b, 0, taken);
    weigh(b, taken);
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_carry(Sampler s, i64 size) {
    const int carried = carry_over(s, size);
    if (threadIdx.x == 0) *s.handoff = carried;
}

// The batch before may have been larger than this launch.
extern "C" __global__ void __launch_bounds__(THREADS)
sample_cool_carried(Sampler s) {
    for (i64 i = grid_thread(); i < *s.handoff; i += gridDim.x * THREADS)
        climb<COOLED>(s, s.previous[i], GRID);
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_open(Sampler s, Scratch scratch, i64 size, i64 top, i64* ids) {
    const int taken = open_batch({s, scratch, int(size), int(top), ids});
    if (threadIdx.x == 0) *s.handoff = taken;
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_cool_top(Sampler s, const i64* ids) {
    const int row = grid_thread();
    if (row < *s.handoff) climb<COOLED>(s, ids[row], GRID);
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_draw(Sampler s, Scratch scratch, i64 size, i64 top) {
    const Batch b{s, scratch, int(size), int(top)};
    const int j = grid_thread(), missing = size - *s.handoff;
    if (j < missing) draw_and_mark(b, 0, j, missing);
    __syncthreads();
    // Whether the block's first draw is a repeat depends on another block, so it must wait.
    const int kept = __syncthreads_count(threadIdx.x > 0 && is_kept(b, j, missing));
    if (threadIdx.x == 0) scratch.kept[blockIdx.x] = kept;
}

// The draws of round 0 that the first `blocks` blocks keep.
__device__ __forceinline__ int kept_by(const Batch& b, int blocks, int missing) {
    int count = 0, total;
    for (int i = threadIdx.x; i < blocks; i += THREADS)
        count += b.scratch.kept[i] + is_kept(b, i * THREADS, missing);
    block_scan(count, total);
    return total;
}

// The later rounds are a few rows as a rule, and the last block does them alone.
extern "C" __global__ void __launch_bounds__(THREADS)
sample_keep(Sampler s, Scratch scratch, i64 size, i64 top, i64* ids) {
    const Batch b{s, scratch, int(size), int(top), ids};
    const int taken = *s.handoff, missing = size - taken;
    keep(b, grid_thread(), missing, taken + kept_by(b, blockIdx.x, missing), GRID);
    if (last_block(s.arrivals)) draw_rounds(b, 1, taken + kept_by(b, gridDim.x, missing));
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_weigh(Sampler s, Scratch scratch, i64 size, i64 top, i64* ids, float* weights,
             bool* from_top) {
    weigh({s, scratch, int(size), int(top), ids, weights, from_top}, *s.handoff);
}
