// The sampler's memory. `state.py` describes the state, and `interface.py` what is done to it.

constexpr int FANOUT = 16;
constexpr int FANOUT_BITS = 4;
constexpr u32 CHILDREN = 0xffffu;
[[maybe_unused]] constexpr int LOOKAHEAD = 16;
[[maybe_unused]] constexpr int PADDING = -1;
constexpr int UNRANKED = 2147483647;
constexpr double SMALLEST = 1e-30;
constexpr double LARGEST = 1e30;

// `Counter` and `Gauge` of state.py. A test checks that they agree.
enum Counter {
    HEAD, DRAWABLE, SEED, BATCHES, STEPS, WINDOW, WINDOW_BATCHES, COOLING, RANKED, CURSOR, SCANNED,
    LAST_BATCHES, LAST_SCANNED, ADDED, PREVIOUS, FRONTIER, SAMPLES, UPDATES, STALE, NON_FINITE,
    FALLBACKS
};
enum Gauge { DRAW_RATE, LAST_DRAW_RATE, MIN_PROB, LAST_MIN_PROB, EFFECTIVE_SIZE };

struct Sampler {
    // SamplerState
    float* priority;
    float* mass;
    u64* cooling;
    int* ranking;
    int* place;
    int* previous;
    i64* counters;
    double* gauges;
    // The tree, one entry per node: see tree.cuh.
    double* total;
    double* live;
    i64* opened;
    float* highest;
    float* min_mass;
    u32* pending;
    i64 depth;
    i64 root;
    // One word each.
    u32* arrivals;  // for last_block
    i64* handoff;   // a value that one launch of an operation passes to the next
    // SamplerSettings
    i64 capacity;
    double alpha;
    double beta;
    double beta_max;
    i64 beta_annealing_steps;
    double min_priority;
    double max_priority;
    i64 cooldown;
    double window_share;
    double mass_share;
    i64 by_rank;
    i64 normalize_by_buffer;
};

// The bits of a cooling word that count in this window.
__device__ __forceinline__ u32 cooling_bits(u64 word, i64 window) {
    return i64(word >> FANOUT) == window ? u32(word) & CHILDREN : 0;
}
