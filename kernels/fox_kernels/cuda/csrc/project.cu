// Projects target distributions onto strictly increasing, unevenly spaced atoms.
//
// Launch: one block per (batch, branch) row.
// Memory: atoms (branches, n_atoms); targets and probs (rows, n_targets); result (rows, n_atoms).
//
// A thread finds one target's two neighbours, and then collects one atom's shares. Adding shares
// with atomics would be less work, but the order of the sum would change from run to run.

#include "types.cuh"

constexpr int THREADS = 64;

extern "C" __global__ void __launch_bounds__(THREADS)
project(const float* __restrict__ atoms, const float* __restrict__ targets,
        const float* __restrict__ probs, float* __restrict__ result, i64 branches, i64 n_atoms,
        i64 n_targets) {
    __shared__ int lower_atom[THREADS];
    __shared__ float lower_share[THREADS], upper_share[THREADS];
    const i64 row = blockIdx.x;
    const float* support = atoms + row % branches * n_atoms;
    float* sums = result + row * n_atoms;

    for (i64 first = 0; first == 0 || first < n_targets; first += THREADS) {
        const int count = lesser(n_targets - first, i64(THREADS));
        if (threadIdx.x < count) {
            const i64 at = row * n_targets + first + threadIdx.x;
            const float target = targets[at], prob = probs[at];
            int low = 0, high = n_atoms - 1;
            while (high - low > 1) {
                const int middle = (low + high) / 2;
                if (support[middle] <= target)
                    low = middle;
                else
                    high = middle;
            }
            // A NaN target fails both comparisons, and so reaches the result.
            const double left = support[low], right = support[high];
            const double way = target <= left    ? 0.0
                               : target >= right ? 1.0
                                                 : (target - left) / (right - left);
            lower_atom[threadIdx.x] = low;
            lower_share[threadIdx.x] = prob * (1.0 - way);
            upper_share[threadIdx.x] = prob * way;
        }
        __syncthreads();
        for (int atom = threadIdx.x; atom < n_atoms; atom += THREADS) {
            float sum = first == 0 ? 0.0f : sums[atom];
            for (int i = 0; i < count; ++i) {
                if (lower_atom[i] == atom) sum += lower_share[i];
                if (lower_atom[i] + 1 == atom) sum += upper_share[i];
            }
            sums[atom] = sum;
        }
        __syncthreads();
    }
}
