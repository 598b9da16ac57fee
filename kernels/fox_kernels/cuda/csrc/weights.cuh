// Chances and weights: steps 5 and 6 of `Sampler.sample` in interface.py.

__device__ __forceinline__ double current_beta(const Sampler& s) {
    const i64 steps = s.counters[STEPS];
    if (steps >= s.beta_annealing_steps) return s.beta_max;
    return s.beta + (s.beta_max - s.beta) * steps / s.beta_annealing_steps;
}

// With a mass share: how many batches the open window is taken to last.
__device__ __forceinline__ i64 length_by_mass(const Sampler& s, i64 size) {
    const i64 drawable = s.counters[DRAWABLE], done = s.counters[WINDOW_BATCHES] + 1;
    if (drawable < 2 * size) return 1;
    i64 length = s.counters[LAST_BATCHES];
    if (length == 0) {
        const double drawn = greater(1.0 - live_mass(s) / s.total[s.root], SMALLEST);
        i64 most = lesser(s.cooldown, drawable / size);
        if (s.window_share > 0.0) most = lesser(most, i64(ceil(s.window_share * drawable / size)));
        length = ceil(lesser(s.mass_share * done / drawn, double(most)));
    }
    return greater(greater(length, done), i64(2));
}

// `inclusion_chance` with a mass share.
__device__ __forceinline__ double chance_by_mass(const Sampler& s, i64 size, i64 top, float mass,
                                                 int place) {
    const i64 batches = length_by_mass(s, size), cursor = s.counters[CURSOR];
    const double pressure = s.gauges[PRESSURE];
    const double hit = lesser((pressure > 0.0 ? pressure : 1.0) * mass / s.total[s.root], 1.0);
    double chance = hit * batches;
    if (batches > 1 && hit >= 1e-7) {
        const double missed = greater(1.0 - hit, SMALLEST);
        const double between = exp((batches - 2) * log(missed));
        chance = 1.0 - between * missed * (missed + hit * hit * between / (1.0 + hit));
    }
    const i64 to_come = top * (batches - 1 - s.counters[WINDOW_BATCHES]);
    const bool ahead = to_come > 0 && cursor <= place && place < s.counters[RANKED];
    return ahead && (place - cursor) * (1.0 - chance) < to_come ? 1.0 : greater(chance, SMALLEST);
}

// The chance that a window includes a slot, for a row that was drawn and not taken from the top.
__device__ __forceinline__ double inclusion_chance(const Sampler& s, i64 size, i64 top, float mass,
                                                   int place) {
    if (s.mass_share > 0.0) return chance_by_mass(s, size, top, mass, place);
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
    return settled && s.mass_share == 0.0 ? s.gauges[LAST_RAREST] : rarest;
}
