// The categorical loss and its gradient, from the last layer's outputs, in three launches.
//
// Launch: `cross_entropy` has a one-warp block per (row, branch), with lanes over the atoms.
// `weigh` is one block, and `gradient` has a thread per output.
// Memory: outputs (rows, branches, dueling + actions, atoms); points, next_probs and residuals
// (rows, branches, atoms); parts (3, rows, branches): cross-entropy, absolute error, and deviation.

#include "types.cuh"
#include "block.cuh"

struct Head {
    const float* atoms;
    const i64* sizes;
    i64 rows;
    i64 branches;
    i64 actions;
    i64 n_atoms;
    i64 dueling;
};

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
    for (int flipped = WARP / 2; flipped > 0; flipped /= 2)
        value += __shfl_xor_sync(WHOLE_WARP, value, flipped);
    return value;
}

// One row and branch of a network's outputs. A lane touches only its own entries of `base`.
struct Logits {
    const float* advantages;
    float* base;
    int count;

    __device__ __forceinline__ Logits(const Head& h, const float* outputs, int size, float* scratch)
        : base(scratch), count(h.n_atoms) {
        const float* value = outputs + blockIdx.x * (h.dueling + h.actions) * count;
        advantages = value + h.dueling * count;
        for (int i = threadIdx.x; i < count; i += WARP) {
            float sum = 0.0f;
            for (int action = 0; h.dueling && action < size; ++action)
                sum += advantages[i64(action) * count + i];
            base[i] = h.dueling ? value[i] - sum / size : 0.0f;
        }
    }

    __device__ __forceinline__ float at(i64 action, int i) const {
        return advantages[action * count + i] + base[i];
    }

    // The log-softmax's two terms, the largest logit and the log-sum-exp, kept apart for precision.
    __device__ __forceinline__ void shifts(i64 action, float& peak, float& log_sum) const {
        peak = -3.4e38f;
        for (int i = threadIdx.x; i < count; i += WARP) peak = greater(peak, at(action, i));
#pragma unroll
        for (int flipped = WARP / 2; flipped > 0; flipped /= 2)
            peak = greater(peak, __shfl_xor_sync(WHOLE_WARP, peak, flipped));
        float sum = 0.0f;
        for (int i = threadIdx.x; i < count; i += WARP) sum += expf(at(action, i) - peak);
        log_sum = logf(warp_sum(sum));
    }
};

// An action's expected utility: of `min(z - *threshold, 0) + mean_weight * z`, or of z if null.
__device__ __forceinline__ float score(const Logits& logits, int action, const float* z,
                                       const float* threshold, float mean_weight) {
    float peak, log_sum, value = 0.0f;
    logits.shifts(action, peak, log_sum);
    for (int i = threadIdx.x; i < logits.count; i += WARP) {
        const float utility =
            threshold ? lesser(z[i] - *threshold, 0.0f) + mean_weight * z[i] : z[i];
        value += expf(logits.at(action, i) - peak - log_sum) * utility;
    }
    return warp_sum(value);
}

// A NaN fails both comparisons, and so reaches the loss.
__device__ __forceinline__ float within_unit(float x) {
    return x < 0.0f ? 0.0f : x > 1.0f ? 1.0f : x;
}

extern "C" __global__ void __launch_bounds__(WARP)
cross_entropy(Head h, const float* taken, const float* chooser, const float* target,
              const i64* action, OPTIONAL const bool* legal, OPTIONAL const float* thresholds,
              double mean_weight, const float* reward, const float* discount, const float* center,
              const float* scale, double horizon, float* points, float* next_probs,
              float* residuals, float* parts) {
    const i64 cell = blockIdx.x, row = cell / h.branches, branch = cell % h.branches;
    const int count = h.n_atoms, size = h.sizes[branch];
    const float* z = h.atoms + branch * count;
    points += cell * count, next_probs += cell * count, residuals += cell * count;

    const float* threshold = thresholds ? thresholds + row : nullptr;
    int best = -1;
    float highest = 0.0f;
    const Logits choices(h, chooser, size, residuals);
    for (int each = 0; each < size; ++each) {
        if (legal && !legal[cell * h.actions + each]) continue;
        const float value = score(choices, each, z, threshold, mean_weight);
        if (best < 0 || value > highest || value != value) best = each, highest = value;
    }
    best = greater(best, 0);

    float peak, log_sum;
    const Logits next(h, target, size, residuals);
    next.shifts(best, peak, log_sum);
    const float factor = discount[row];
    const float origin = (reward[row] - (1.0f - factor) * (*center * float(horizon))) / *scale;
    for (int i = threadIdx.x; i < count; i += WARP) {
        next_probs[i] = expf(next.at(best, i) - peak - log_sum);
        points[i] = origin + factor * z[i];
    }
    __syncthreads();

    const Logits own(h, taken, size, residuals);
    own.shifts(action[cell], peak, log_sum);
    float mean = 0.0f, squares = 0.0f, entropy = 0.0f, error = 0.0f;
    for (int i = threadIdx.x; i < count; i += WARP)
        mean += expf(own.at(action[cell], i) - peak - log_sum) * z[i];
    mean = warp_sum(mean);
    for (int i = threadIdx.x; i < count; i += WARP) {
        // The projection: each atom's share of a target point is a hat function of that point.
        const bool is_first = i == 0, is_last = i == count - 1;
        const float below = is_first ? 0.0f : z[i - 1], here = z[i];
        const float up = is_first ? 0.0f : 1.0f / (here - below);
        const float on = is_last ? 0.0f : 1.0f / (z[i + 1] - here);
        float projected = 0.0f;
        for (int j = 0; j < count; ++j) {
            const float point = points[j];
            const bool is_past = is_first || point >= here;
            const float reached = is_past ? 1.0f : within_unit((point - below) * up);
            const float gone = is_last ? 0.0f : within_unit((point - here) * on);
            projected += next_probs[j] * (reached - gone);
        }
        const float log_prob = own.at(action[cell], i) - peak - log_sum, prob = expf(log_prob);
        entropy -= projected * log_prob;
        error += (projected - prob) * here;
        squares += prob * (here - mean) * (here - mean);
        residuals[i] = prob - projected;  // overwrites `own.base[i]`, which is no longer needed
    }
    entropy = warp_sum(entropy), error = warp_sum(error), squares = warp_sum(squares);
    if (threadIdx.x == 0) {
        const i64 cells = h.rows * h.branches;
        parts[cell] = entropy;
        parts[cells + cell] = fabsf(error);
        parts[2 * cells + cell] = sqrtf(squares) + 1e-3f * (z[count - 1] - z[0]);
    }
}

__device__ __forceinline__ float over_branches(const Head& h, const float* parts, int part,
                                               i64 row) {
    float sum = 0.0f;
    for (i64 branch = 0; branch < h.branches; ++branch)
        sum += parts[(part * h.rows + row) * h.branches + branch];
    return sum / h.branches;
}

// A sort key: absolute errors order as their bits do, and ties go by row.
__device__ __forceinline__ u64 key_of(const float* errors, i64 row, int row_bits) {
    return u64(__float_as_uint(errors[row]) & 0x7fffffffu) << row_bits | row;
}

// The curriculum needs only the median error, found by radix selection. A thread reads only the
// errors that it wrote.
extern "C" __global__ void __launch_bounds__(THREADS)
weigh(Head h, const float* parts, const float* importance, const bool* keep, const float* fraction,
      float* errors, float* surprises, float* weights, float* loss) {
    int own = 0, row_bits = 0;
    for (i64 row = threadIdx.x; row < h.rows; row += THREADS) {
        errors[row] = over_branches(h, parts, 1, row);
        const float deviations = errors[row] / (2.0f * over_branches(h, parts, 2, row));
        surprises[row] = greater(deviations * deviations, 1.0f);
        own += !keep[row];
    }
    const i64 others = block_sum(own);
    while (h.rows >> row_bits) ++row_bits;
    const float hard = *fraction;
    u64 middle = 0;
    for (int bit = hard == 0.5f ? -1 : 30 + row_bits; bit >= 0; --bit) {
        const u64 trial = middle | 1ull << bit;
        own = 0;
        for (i64 row = threadIdx.x; row < h.rows; row += THREADS)
            own += !keep[row] && key_of(errors, row, row_bits) < trial;
        if (block_sum(own) <= others / 2) middle = trial;
    }
    double sum = 0.0;
    for (i64 row = threadIdx.x; row < h.rows; row += THREADS) {
        const u64 key = key_of(errors, row, row_bits);
        const bool is_even = keep[row] || (key == middle && others % 2);
        weights[row] = importance[row] * (is_even ? 1.0f : 2 * (key < middle ? 1 - hard : hard));
        sum += weights[row] * over_branches(h, parts, 0, row);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) *loss = sum / h.rows;
}

extern "C" __global__ void __launch_bounds__(THREADS)
gradient(Head h, const float* residuals, const float* weights, const i64* action, float* out) {
    const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x, lines = h.dueling + h.actions;
    const i64 line = at / h.n_atoms, cell = line / lines, own = line % lines - h.dueling;
    if (cell >= h.rows * h.branches) return;
    const i64 size = h.sizes[cell % h.branches];
    float share = own < 0 || own == action[cell] ? 1.0f : 0.0f;
    if (h.dueling && 0 <= own && own < size) share -= 1.0f / size;
    const float residual = residuals[cell * h.n_atoms + at % h.n_atoms];
    out[at] = share * residual * weights[cell / h.branches] / (h.rows * h.branches);
}
