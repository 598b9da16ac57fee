// What the CUDA shim needs from the scheduler in runtime.cpp.
#pragma once

struct Index {
    unsigned x;
};

extern thread_local Index threadIdx, blockIdx;
extern Index blockDim, gridDim;

namespace emulator {

// Waits for the whole block, and returns how many of its threads passed a true `predicate`.
int barrier(int line, bool predicate);

// Waits for the whole warp, and returns the value that `lane` passed.
unsigned long long exchange(unsigned mask, unsigned long long value, int lane);

// Tell ThreadSanitizer what a fence and an atomic order together. Neither orders anything alone.
void fence(bool whole_grid);
void before_atomic(void* address);

}  // namespace emulator
