// Everything that writes priorities: add, release, update, rank and rebuild.
//
// Launch: one thread per item. `add`, `release` and `update` have the two stages of tree.cuh. One
// block runs BOTH in a launch; several blocks run MARK in one launch and CLIMB in the next.

#include "types.cuh"
#include "block.cuh"
#include "state.cuh"
#include "tree.cuh"

constexpr int MARK = 1;
constexpr int CLIMB = 2;
constexpr int BOTH = 3;

// Above the bits of every priority, since those are not negative.
constexpr u32 CLAIM = 0x80000000u;

__device__ __forceinline__ float clamped(double value) {
    return lesser(greater(value, SMALLEST), LARGEST);
}

__device__ __forceinline__ bool is_finite(float value) {
    return (__float_as_uint(value) & 0x7f800000u) != 0x7f800000u;
}

__device__ __forceinline__ float priority_of(const Sampler& s, float error) {
    return clamped(lesser(fabs(double(error)) + s.min_priority, s.max_priority));
}

__device__ __forceinline__ float default_priority(const Sampler& s) {
    const float highest = s.highest[s.root];
    return highest > 0.0f ? highest : clamped(lesser(greater(1.0, s.min_priority), s.max_priority));
}

// `rank` counts from 1, and matters only with `by_rank`.
__device__ __forceinline__ float mass_of(const Sampler& s, float priority, i64 rank) {
    const double base = s.by_rank ? double(rank) : double(priority);
    return clamped(pow(base, s.by_rank ? -s.alpha : s.alpha));
}

// Adds `step` to a counter for each thread of the block whose `happened` is true. It is a barrier.
__device__ __forceinline__ void count_events(const Sampler& s, Counter counter, bool happened,
                                      i64 step = 1) {
    const int count = __syncthreads_count(happened);
    if (threadIdx.x == 0 && count) atomicAdd((u64*)s.counters + counter, u64(count * step));
}

__device__ __forceinline__ Scope scope_of(i64 stages) { return stages == BOTH ? BLOCK : GRID; }

extern "C" __global__ void __launch_bounds__(THREADS)
add(Sampler s, i64 stages, i64 count, OPTIONAL const float* errors, i64 held) {
    const int item = grid_thread();
    const bool active = item < count;
    // HEAD moves during the climb, so a climb launched on its own reads the old one from `handoff`.
    const i64 head = stages & MARK ? s.counters[HEAD] : *s.handoff;
    const int slot = (head + item) % s.capacity;
    if (stages & MARK) {
        bool was_drawable = false, was_cooling = false, non_finite = false;
        if (active) {
            const u32 own = 1u << slot % FANOUT;
            const u64 word = atomicAnd(s.cooling + slot / FANOUT, ~u64(own));
            was_cooling = cooling_bits(word, s.counters[WINDOW]) & own;
            was_drawable = s.priority[slot] > 0.0f;
            non_finite = !held && errors && !is_finite(errors[item]);
            const float priority =
                errors && !non_finite ? priority_of(s, errors[item]) : default_priority(s);
            s.priority[slot] = held ? 0.0f : priority;
            s.mass[slot] = held ? 0.0f : mass_of(s, priority, s.counters[ADDED] + item + 1);
            s.place[slot] = UNRANKED;
            mark(s, slot);
        }
        if (item == 0) *s.handoff = head;
        count_events(s, DRAWABLE, active && was_drawable == bool(held), held ? -1 : 1);
        count_events(s, COOLING, was_cooling, -1);
        count_events(s, NON_FINITE, non_finite);
    }
    if (stages & CLIMB) {
        if (active) climb<MASSES>(s, slot, scope_of(stages));
        if (item == 0) {
            s.counters[HEAD] = head + count;
            if (!held) s.counters[ADDED] += count;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
release(Sampler s, i64 stages, i64 count, const i64* ids) {
    const int item = grid_thread();
    const bool active = item < count;
    const int slot = active ? u64(ids[item]) % s.capacity : 0;
    if ((stages & MARK) && active) {
        const float priority = default_priority(s);
        s.priority[slot] = priority;
        s.mass[slot] = mass_of(s, priority, s.counters[ADDED] + item + 1);
        mark(s, slot);
    }
    __syncthreads();
    if (stages & CLIMB) {
        if (active) climb<MASSES>(s, slot, scope_of(stages));
        if (item == 0) {
            s.counters[DRAWABLE] += count;
            s.counters[ADDED] += count;
        }
    }
}

// The last row that names a slot must win. Each row claims the slot's priority, which is about to
// be replaced anyway, with its own number; the highest claim stays, and that row writes.
extern "C" __global__ void __launch_bounds__(THREADS)
update(Sampler s, i64 stages, i64 count, const i64* ids, const float* errors) {
    const int row = grid_thread();
    const bool active = row < count;
    const i64 id = active ? ids[row] : PADDING, head = s.counters[HEAD];
    const float error = active ? errors[row] : 0.0f;
    const bool current = greater(head - s.capacity, i64(0)) <= id && id < head;
    const int slot = current ? id % s.capacity : 0;
    u32* const cell = (u32*)s.priority + slot;
    if (stages & MARK) {
        const bool stored = current && s.mass[slot] > 0.0f;  // The priority may hold a claim.
        if (stored && is_finite(error)) {
            atomicMax(cell, CLAIM | row);
            mark(s, slot);
        }
        count_events(s, STALE, id != PADDING && !stored);
        count_events(s, NON_FINITE, stored && !is_finite(error));
        count_events(s, UPDATES, stored && is_finite(error));
    }
    if ((stages & CLIMB) && current) {
        const float priority = priority_of(s, error);
        if (atomicCAS(cell, CLAIM | row, __float_as_uint(priority)) != (CLAIM | row)) return;
        if (!s.by_rank) s.mass[slot] = mass_of(s, priority, 0);
        climb<MASSES>(s, slot, scope_of(stages));
    }
}

// `order` is every slot, by falling priority. One thread per slot.
extern "C" __global__ void __launch_bounds__(THREADS)
assign_ranks(Sampler s, i64 count, const int* order) {
    const int place = grid_thread();
    if (place >= s.capacity) return;
    const i64 ranked = lesser(count, s.counters[DRAWABLE]);
    const int slot = order[place];
    s.place[slot] = place < ranked ? place : UNRANKED;
    if (place < ranked) {
        s.ranking[place] = slot;
        if (s.by_rank) s.mass[slot] = mass_of(s, 0.0f, place + 1);
    }
    if (place == 0) {
        s.counters[RANKED] = ranked;
        s.counters[CURSOR] = s.counters[ADDED] = s.counters[FRONTIER] = 0;
    }
}

// Recomputes the `count` nodes of a level, which start at `first`, and leaves them open. Launched
// for each level from the bottom, with one thread per node.
extern "C" __global__ void __launch_bounds__(THREADS)
rebuild(Sampler s, i64 level, i64 first, i64 count) {
    const int index = grid_thread(), node = first + index;
    if (index >= count) return;
    const i64 window = s.counters[WINDOW];
    s.opened[node] = window;
    s.pending[node] = 0;
    if (level == 1)
        repair_group<MASSES>(s, node, 0, window);
    else
        repair_node<MASSES>(s, node, first - level_size(s, level - 1) + index * FANOUT, 0, window);
}
