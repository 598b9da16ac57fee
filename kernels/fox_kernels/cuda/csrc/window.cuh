// The diversity window and the top rows: steps 1 and 3 of `Sampler.sample` in interface.py.

constexpr int SCANNED_PER_THREAD = 4;

__device__ __forceinline__ bool is_cooling(const Sampler& s, int slot, i64 window) {
    return cooling_bits(s.cooling[slot / FANOUT], window) >> slot % FANOUT & 1;
}

// One thread calls this.
__device__ __forceinline__ void free_all(const Sampler& s) {
    s.counters[CURSOR] = s.counters[COOLING] = 0;
    ++s.counters[WINDOW];
}

// One thread calls this.
__device__ __forceinline__ void close_window(const Sampler& s) {
    i64* const c = s.counters;
    double* const g = s.gauges;
    c[LAST_BATCHES] = c[WINDOW_BATCHES];
    c[LAST_SCANNED] = c[SCANNED];
    g[LAST_DRAW_RATE] = g[DRAW_RATE];
    g[LAST_MIN_PROB] = g[MIN_PROB];
    c[WINDOW_BATCHES] = c[SCANNED] = 0;
    g[DRAW_RATE] = g[MIN_PROB] = 0.0;
    free_all(s);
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

// Step 1 with a mass share, in one block. The slots that go on cooling move to the front of
// `previous` and are marked. Returns how many; the caller must climb from each.
__device__ __forceinline__ int carry_over(const Sampler& s, i64 size) {
    i64* const c = s.counters;
    const i64 drawable = c[DRAWABLE], cooling = c[COOLING], batches = c[WINDOW_BATCHES];
    const i64 window = c[WINDOW];
    const bool over =
        batches > 1 &&
        (batches >= s.cooldown || (s.window_share > 0.0 && cooling >= s.window_share * drawable) ||
         drawable - cooling < size || live_mass(s) <= (1.0 - s.mass_share) * s.total[s.root]);
    const bool frees = over || batches == 1;
    const int count = frees ? c[PREVIOUS] : 0;
    int carried = 0;
    for (int first = 0; first < count; first += THREADS) {
        const int i = first + threadIdx.x, slot = i < count ? s.previous[i] : 0;
        const bool kept = i < count && is_cooling(s, slot, window);
        int total;
        const int row = carried + block_scan(kept, total);  // A barrier, so every slot is read.
        if (kept) s.previous[row] = slot;
        carried += total;
    }
    const bool fits = drawable - carried >= size;
    if (!fits) carried = 0;
    __syncthreads();  // Everyone has read the counters before they change.
    if (threadIdx.x == 0) {
        c[FALLBACKS] += !fits;
        if (frees) {
            if (over || !fits)
                close_window(s);
            else
                free_all(s);
            c[PREVIOUS] = 0;
            c[COOLING] = carried;
        }
        s.gauges[DRAW_RATE] = s.gauges[MIN_PROB] = 0.0;
    }
    for (int i = threadIdx.x; i < carried; i += THREADS) mark(s, s.previous[i]);
    return carried;
}

// The priority that an entry before the frontier must exceed, to be a top row again.
__device__ __forceinline__ float top_threshold(const Sampler& s, int top) {
    const i64 frontier = s.counters[FRONTIER], ranked = s.counters[RANKED];
    float threshold = 0.0f;
    if (s.counters[CURSOR] < frontier && ranked - frontier >= top + s.counters[COOLING])
        for (i64 i = frontier; i < lesser(frontier + LOOKAHEAD, ranked); ++i)
            threshold = greater(threshold, s.priority[s.ranking[i]]);
    return threshold;
}

// One thread calls this.
__device__ __forceinline__ void stop_scan_at(const Sampler& s, i64 cursor, i64 frontier) {
    s.counters[CURSOR] = s.counters[SCANNED] = cursor;
    if (s.mass_share > 0.0) s.counters[FRONTIER] = greater(frontier, cursor);
}

// One block calls this. Puts the slots of up to `top` rows in `slots`, and returns how many.
__device__ __forceinline__ int take_top(const Sampler& s, int top, i64* slots) {
    const i64 window = s.counters[WINDOW], ranked = s.counters[RANKED];
    i64 cursor = s.counters[CURSOR];
    const i64 frontier = s.counters[FRONTIER];
    const float threshold = top_threshold(s, top);
    int found = 0;
    __syncthreads();  // Everyone has read CURSOR and FRONTIER before they move.
    for (; found < top && cursor < ranked; cursor += THREADS * SCANNED_PER_THREAD) {
        const i64 first = cursor + threadIdx.x * SCANNED_PER_THREAD;
        int seen[SCANNED_PER_THREAD], count = 0, total;
#pragma unroll
        for (int i = 0; i < SCANNED_PER_THREAD; ++i) {
            // Past the end this reads the last entry again, whose place then does not match.
            const int slot = s.ranking[lesser(first + i, ranked - 1)];
            const bool cools = is_cooling(s, slot, window);
            const bool fallen = first + i < frontier && s.priority[slot] <= threshold;
            const bool usable = s.place[slot] == first + i && !cools && !fallen;
            seen[i] = usable ? slot : -1;
            count += usable;
        }
        int row = found + block_scan(count, total);
#pragma unroll
        for (int i = 0; i < SCANNED_PER_THREAD; ++i) {
            if (seen[i] < 0 || row >= top) continue;
            slots[row++] = seen[i];
            if (row == top) stop_scan_at(s, first + i + 1, frontier);
        }
        found += total;
    }
    if (found < top && threadIdx.x == 0) stop_scan_at(s, ranked, frontier);
    return lesser(found, top);
}
