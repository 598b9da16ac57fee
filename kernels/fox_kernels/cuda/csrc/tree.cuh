// A 16-way tree over the slots, repaired along the changed paths only.
//
// Level 1 has a node per 16 slots. Levels are stored one after another from the bottom, each padded
// to 16 nodes, so a node's children fill one 128-byte line. A node holds the `total` mass below it,
// the `live` mass (not cooling), the `highest` priority and the `min_mass` above 0.
//
// A node is open if `opened` is the current window. Under a closed node nothing is cooling, so its
// children's totals are read as their live masses. Closing a window is therefore one increment.
//
// A change takes two stages, with a barrier or a launch between them:
//   1. `mark` sets a bit in `pending` for each changed child, all the way up. Nothing else reads
//      `pending`, so this is safe beside draws.
//   2. `climb` clears them. The thread that clears a node's last bit recomputes that node, and goes
//      on upwards. So each node has one writer, whose inputs are final, and nobody waits.

enum Change { MASSES, COOLED };  // New priorities and masses, or only slots that start cooling.

// What a climb's fences must reach: the threads of one block, or of all.
enum Scope { BLOCK, GRID };

__device__ __forceinline__ int level_size(const Sampler& s, int level) {
    return int(((s.capacity - 1) >> (FANOUT_BITS * (level + 1))) + 1) * FANOUT;
}

__device__ __forceinline__ void load_children(const double* from, double (&to)[FANOUT]) {
#pragma unroll
    for (int i = 0; i < FANOUT; i += 2) {
        const double2 two = *(const double2*)(from + i);
        to[i] = two.x, to[i + 1] = two.y;
    }
}

template <class T>
__device__ __forceinline__ void load_children(const float* from, T (&to)[FANOUT]) {
#pragma unroll
    for (int i = 0; i < FANOUT; i += 4) {
        const float4 four = *(const float4*)(from + i);
        to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
}

__device__ __forceinline__ double sum(const double (&masses)[FANOUT], u32 skipped = 0) {
    double result = 0.0;
#pragma unroll
    for (int i = 0; i < FANOUT; ++i) result += skipped >> i & 1 ? 0.0 : masses[i];
    return result;
}

__device__ __forceinline__ void store_extremes(const Sampler& s, int node, const float* priorities,
                                               const float* masses) {
    float values[FANOUT], high = 0.0f, light = 0.0f;
    load_children(priorities, values);
#pragma unroll
    for (int i = 0; i < FANOUT; ++i) high = greater(high, values[i]);
    if (s.normalize_by_buffer) {
        load_children(masses, values);
#pragma unroll
        for (int i = 0; i < FANOUT; ++i)
            if (values[i] > 0.0f && (light == 0.0f || values[i] < light)) light = values[i];
        s.min_mass[node] = light;
    }
    s.highest[node] = high;
}

// Recomputes a node of level 1 from its slots. With COOLED, the `changed` slots start cooling.
template <Change CHANGE>
__device__ __forceinline__ void repair_group(const Sampler& s, int node, u32 changed, i64 window) {
    double masses[FANOUT];
    load_children(s.mass + node * FANOUT, masses);
    u32 cooling = cooling_bits(s.cooling[node], window);
    if (CHANGE == COOLED) {
        cooling |= changed;
        s.cooling[node] = u64(window) << FANOUT | cooling;
        s.opened[node] = window;
    } else {
        store_extremes(s, node, s.priority + node * FANOUT, s.mass + node * FANOUT);
        s.total[node] = sum(masses);
    }
    s.live[node] = sum(masses, cooling);
}

// Recomputes a higher node from the 16 that start at `child`.
template <Change CHANGE>
__device__ __forceinline__ void repair_node(const Sampler& s, int node, int child, u32 changed,
                                            i64 window) {
    const bool open = s.opened[node] == window;
    double masses[FANOUT];
    if (CHANGE == MASSES) {
        load_children(s.total + child, masses);
        store_extremes(s, node, s.highest + child, s.min_mass + child);
        s.total[node] = sum(masses);
        if (open) load_children(s.live + child, masses);
    } else {
        load_children(s.live + child, masses);
        if (!open) {
            double totals[FANOUT];
            load_children(s.total + child, totals);
#pragma unroll
            for (int i = 0; i < FANOUT; ++i)
                if (!(changed >> i & 1)) s.live[child + i] = masses[i] = totals[i];
            s.opened[node] = window;
        }
    }
    s.live[node] = sum(masses);
}

// A pending word has a bit per changed child in each half. The upper half stays until the repair.
__device__ __forceinline__ void mark(const Sampler& s, int slot) {
    for (int level = 1, first = 0, index = slot; level <= s.depth; ++level, index /= FANOUT) {
        const u32 both_halves = 0x10001u << index % FANOUT;
        if (atomicOr(s.pending + first + index / FANOUT, both_halves)) return;  // Already marked.
        first += level_size(s, level);
    }
}

__device__ __forceinline__ void fence(Scope scope) {
    if (scope == BLOCK)
        __threadfence_block();
    else
        __threadfence();
}

// Call exactly once for each marked slot, after writing to it.
template <Change CHANGE>
__device__ __forceinline__ void climb(const Sampler& s, int slot, Scope scope) {
    const i64 window = s.counters[WINDOW];
    int first = 0, first_below = 0;
    for (int level = 1, index = slot; level <= s.depth; ++level, index /= FANOUT) {
        const int node = first + index / FANOUT;
        const u32 own = 1u << index % FANOUT;
        fence(scope);  // What this thread wrote is out before its bit clears,
        const u32 word = atomicAnd(s.pending + node, ~own);
        if ((word & CHILDREN) != own) return;
        fence(scope);  // and what the others wrote is in before the last one reads it.
        atomicExch(s.pending + node, 0u);
        if (level == 1)
            repair_group<CHANGE>(s, node, word >> FANOUT, window);
        else
            repair_node<CHANGE>(s, node, first_below + index / FANOUT * FANOUT, word >> FANOUT,
                                window);
        first_below = first;
        first += level_size(s, level);
    }
}

__device__ __forceinline__ double live_mass(const Sampler& s) {
    return s.opened[s.root] == s.counters[WINDOW] ? s.live[s.root] : s.total[s.root];
}

// The last child with mass that starts at or before `point`, which becomes relative to that child.
// A point that rounding has pushed past the end thus lands on mass too.
__device__ __forceinline__ int choose(const double (&masses)[FANOUT], u32 skipped, double& point) {
    int chosen = 0;
    double before = 0.0, start = 0.0;
#pragma unroll
    for (int i = 0; i < FANOUT; ++i) {
        const double mass = skipped >> i & 1 ? 0.0 : masses[i];
        if (mass > 0.0 && before <= point) chosen = i, start = before;
        before += mass;
    }
    point -= start;
    return chosen;
}

// The slot at `point` along the live mass. It never falls as the point rises.
__device__ __forceinline__ int descend(const Sampler& s, double point) {
    const i64 window = s.counters[WINDOW];
    double masses[FANOUT];
    int index = 0;
    bool open = true;
    for (int level = s.depth, first = s.root; level > 1; --level) {
        open = open && s.opened[first + index] == window;
        first -= level_size(s, level - 1);
        load_children((open ? s.live : s.total) + first + index * FANOUT, masses);
        index = index * FANOUT + choose(masses, 0, point);
    }
    load_children(s.mass + index * FANOUT, masses);
    return index * FANOUT + choose(masses, cooling_bits(s.cooling[index], window), point);
}
