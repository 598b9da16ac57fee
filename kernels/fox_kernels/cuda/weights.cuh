// Chances and weights: steps 5 and 6 of `Sampler.sample` in interface.py.

__device__ __forceinline__ double current_beta(const Sampler& s) {
    const i64 steps = s.counters[STEPS];
    if (steps >= s.beta_annealing_steps) return s.beta_max;
    return s.beta + (s.beta_max - s.beta) * steps / s.beta_annealing_steps;
}

// The chance that a window includes a slot, for a row that was drawn and not taken from the top.
__device__ __forceinline__ double inclusion_chance(const Sampler& s, i64 size, i64 top, float mass,
                                                   int place) {
    i64 batches = 1, reach = 0;
    double pressure = s.gauges[PRESSURE];
    if (s.cooldown > 1 && s.counters[LAST_BATCHES] > 0) {
        batches = s.counters[LAST_BATCHES];
        reach = s.counters[LAST_REACH];
        pressure = s.gauges[LAST_PRESSURE];
    } else if (s.cooldown > 1) {
        const i64 drawable = s.counters[DRAWABLE];
        batches = lesser(s.cooldown, drawable / size);
        if (s.window_share > 0.0)
            batches = lesser(batches, i64(ceil(s.window_share * drawable / size)));
        reach = top * batches;
        pressure = -drawable * log1p(-lesser(double(batches * size) / drawable, 0.999));
    }
    if (place < reach) return 1.0;
    double chance = (pressure > 0.0 ? pressure : 1.0) * mass / s.total[s.root];
    if (s.cooldown == 1) chance = lesser(chance, 1.0);
    if (s.cooldown > 1) chance = -expm1(batches * log1p(-lesser(chance / batches, 1.0)));
    return greater(chance, SMALLEST);
}

// The chance that gets a weight of 1. `rarest` is the smallest of the window, or of a plain batch.
__device__ __forceinline__ double reference_chance(const Sampler& s, i64 size, i64 top, bool plain,
                                                   double rarest) {
    if (s.normalize_by_buffer) {
        const float lightest = s.lightest[s.root];
        return plain ? lightest : lesser(inclusion_chance(s, size, top, lightest, UNRANKED), 1.0);
    }
    const bool settled = !plain && s.cooldown > 1 && s.counters[LAST_BATCHES] > 0;
    return settled ? s.gauges[LAST_RAREST] : rarest;
}
