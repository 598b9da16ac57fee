// Inclusion probabilities and weights: steps 5 and 6 of `Sampler.sample` in interface.py.

__device__ __forceinline__ double current_beta(const Sampler& s) {
    const i64 steps = s.counters[STEPS];
    if (steps >= s.beta_annealing_steps) return s.beta_max;
    return s.beta + (s.beta_max - s.beta) * steps / s.beta_annealing_steps;
}

// With a mass share: how many batches the open window is estimated to last.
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

// `inclusion_prob` with a mass share.
__device__ __forceinline__ double prob_by_mass(const Sampler& s, i64 size, i64 top, float mass,
                                                 int place) {
    const i64 batches = length_by_mass(s, size), cursor = s.counters[CURSOR];
    const double draw_rate = s.gauges[DRAW_RATE];
    const double hit = lesser((draw_rate > 0.0 ? draw_rate : 1.0) * mass / s.total[s.root], 1.0);
    double prob = hit * batches;
    if (batches > 1 && hit >= 1e-7) {
        const double missed = greater(1.0 - hit, SMALLEST);
        const double between = exp((batches - 2) * log(missed));
        prob = 1.0 - between * missed * (missed + hit * hit * between / (1.0 + hit));
    }
    const i64 top_rows_left = top * (batches - 1 - s.counters[WINDOW_BATCHES]);
    const bool ahead = top_rows_left > 0 && cursor <= place && place < s.counters[RANKED];
    return ahead && (place - cursor) * (1.0 - prob) < top_rows_left ? 1.0 : greater(prob, SMALLEST);
}

// The probability that a window includes a slot, for a row that is not a top row.
__device__ __forceinline__ double inclusion_prob(const Sampler& s, i64 size, i64 top, float mass,
                                                   int place) {
    if (s.mass_share > 0.0) return prob_by_mass(s, size, top, mass, place);
    i64 batches = 1, scanned = 0;
    double draw_rate = s.gauges[DRAW_RATE];
    if (s.cooldown > 1 && s.counters[LAST_BATCHES] > 0) {
        batches = s.counters[LAST_BATCHES];
        scanned = s.counters[LAST_SCANNED];
        draw_rate = s.gauges[LAST_DRAW_RATE];
    } else if (s.cooldown > 1) {
        const i64 drawable = s.counters[DRAWABLE];
        batches = lesser(s.cooldown, drawable / size);
        if (s.window_share > 0.0)
            batches = lesser(batches, i64(ceil(s.window_share * drawable / size)));
        scanned = top * batches;
        draw_rate = -drawable * log1p(-lesser(double(batches * size) / drawable, 0.999));
    }
    if (place < scanned) return 1.0;
    double prob = (draw_rate > 0.0 ? draw_rate : 1.0) * mass / s.total[s.root];
    if (s.cooldown == 1) prob = lesser(prob, 1.0);
    if (s.cooldown > 1) prob = -expm1(batches * log1p(-lesser(prob / batches, 1.0)));
    return greater(prob, SMALLEST);
}

// The probability that gets a weight of 1. `min_prob` is the window's, or a plain batch's.
__device__ __forceinline__ double reference_prob(const Sampler& s, i64 size, i64 top, bool plain,
                                                   double min_prob) {
    if (s.normalize_by_buffer) {
        const float min_mass = s.min_mass[s.root];
        return plain ? min_mass : lesser(inclusion_prob(s, size, top, min_mass, UNRANKED), 1.0);
    }
    const bool has_previous = !plain && s.cooldown > 1 && s.counters[LAST_BATCHES] > 0;
    return has_previous && s.mass_share == 0.0 ? s.gauges[LAST_MIN_PROB] : min_prob;
}
