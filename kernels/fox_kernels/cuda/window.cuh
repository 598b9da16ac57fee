// The diversity window and the top rows: steps 1 and 3 of `Sampler.sample` in interface.py.

constexpr int SCANNED_PER_THREAD = 4;

// One thread calls this.
__device__ __forceinline__ void close_window(const Sampler& s) {
    i64* const c = s.counters;
    double* const g = s.gauges;
    c[LAST_BATCHES] = c[WINDOW_BATCHES];
    c[LAST_REACH] = c[REACH];
    g[LAST_PRESSURE] = g[PRESSURE];
    g[LAST_RAREST] = g[RAREST];
    c[WINDOW_BATCHES] = c[REACH] = c[CURSOR] = c[COOLING] = 0;
    g[PRESSURE] = g[RAREST] = 0.0;
    ++c[WINDOW];
}

// One thread calls this.
__device__ __forceinline__ void close_window_if_over(const Sampler& s, i64 size) {
    if (s.cooldown == 0) return;
    i64* const c = s.counters;
    const i64 drawable = c[DRAWABLE], cooling = c[COOLING], batches = c[WINDOW_BATCHES];
    const bool due =
        batches >= s.cooldown || (s.window_share > 0.0 && cooling >= s.window_share * drawable);
    const bool is_short = drawable - cooling < size;
    if ((is_short && !due) || drawable < size) ++c[FALLBACKS];
    if ((due || is_short) && batches > 0) close_window(s);
}

// One block calls this. Puts the slots of up to `top` rows in `slots`, and returns how many.
__device__ __forceinline__ int take_top(const Sampler& s, int top, i64* slots) {
    const i64 window = s.counters[WINDOW], ranked = s.counters[RANKED];
    i64 cursor = s.counters[CURSOR];
    int found = 0;
    __syncthreads();  // Everyone has read CURSOR before it moves.
    for (; found < top && cursor < ranked; cursor += THREADS * SCANNED_PER_THREAD) {
        const i64 first = cursor + threadIdx.x * SCANNED_PER_THREAD;
        int seen[SCANNED_PER_THREAD], count = 0, total;
#pragma unroll
        for (int i = 0; i < SCANNED_PER_THREAD; ++i) {
            // Past the end this reads the last entry again, whose place then does not match.
            const int slot = s.ranking[lesser(first + i, ranked - 1)];
            const bool cools = cooling_bits(s.cooling[slot / FAN], window) >> slot % FAN & 1;
            const bool usable = s.place[slot] == first + i && !cools;
            seen[i] = usable ? slot : -1;
            count += usable;
        }
        int row = found + block_scan(count, total);
#pragma unroll
        for (int i = 0; i < SCANNED_PER_THREAD; ++i) {
            if (seen[i] < 0 || row >= top) continue;
            slots[row++] = seen[i];
            if (row == top) s.counters[CURSOR] = s.counters[REACH] = first + i + 1;
        }
        found += total;
    }
    if (found < top && threadIdx.x == 0) s.counters[CURSOR] = s.counters[REACH] = ranked;
    return lesser(found, top);
}
