// The part of CUDA C++ that the kernels use, for a host compiler. Anything else fails to compile.
#pragma once

#include <math.h>

#include <cstring>
#include <utility>

#include "runtime.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

// A block runs on one host thread. Only ThreadSanitizer runs several at once, and AddressSanitizer
// guards static arrays but not thread-local ones.
#ifdef __SANITIZE_THREAD__
#define __shared__ static thread_local
#else
#define __shared__ static
#endif

#define __syncthreads() (void)emulator::barrier(__LINE__, false)
#define __syncthreads_count(predicate) emulator::barrier(__LINE__, predicate)
#define __syncthreads_or(predicate) (emulator::barrier(__LINE__, predicate) > 0)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) double2 {
    double x, y;
};

inline void __threadfence() { emulator::fence(true); }
inline void __threadfence_block() { emulator::fence(false); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
    unsigned long long bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    bits = emulator::exchange(mask, bits, lane & 31);
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped) {
    return __shfl_sync(mask, value, (threadIdx.x & 31) ^ flipped);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    const unsigned lane = threadIdx.x & 31;
    return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

namespace emulator {

// Atomics are relaxed, as they are on a GPU. One that changes nothing only reads.
template <class T, class Change>
T atomically(T* address, Change change) {
    before_atomic(address);
    T seen = __atomic_load_n(address, __ATOMIC_RELAXED);
    while (change(seen) != seen &&
           !__atomic_compare_exchange_n(address, &seen, change(seen), false, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED)) {
    }
    return seen;
}

// Calls a kernel as the driver does: from an array of pointers to its arguments.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** args) {
    // A worker first calls without arguments. That allocates this library's thread-local memory,
    // which ThreadSanitizer would otherwise count as a write by the first fibre to use it.
    [[maybe_unused]] static thread_local volatile char touched;
    if (!args) return void(touched = 1);
    [&]<std::size_t... I>(std::index_sequence<I...>) {
        kernel(*static_cast<Parameters*>(args[I])...);
    }(std::index_sequence_for<Parameters...>{});
}

// The size of each parameter as the compiler sees it, then 0.
template <class... Parameters>
const int* sizes(void (*)(Parameters...)) {
    static const int each[] = {sizeof(Parameters)..., 0};
    return each;
}

}  // namespace emulator

template <class T>
T atomicAdd(T* address, T value) {
    return emulator::atomically(address, [=](T old) { return T(old + value); });
}

template <class T>
T atomicAnd(T* address, T value) {
    return emulator::atomically(address, [=](T old) { return old & value; });
}

template <class T>
T atomicOr(T* address, T value) {
    return emulator::atomically(address, [=](T old) { return old | value; });
}

template <class T>
T atomicMax(T* address, T value) {
    return emulator::atomically(address, [=](T old) { return value > old ? value : old; });
}

template <class T>
T atomicExch(T* address, T value) {
    return emulator::atomically(address, [=](T) { return value; });
}

template <class T>
T atomicCAS(T* address, T expected, T value) {
    return emulator::atomically(address, [=](T old) { return old == expected ? value : old; });
}

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define EXPORT_KERNEL(name)                                                \
    EXPORTED void call_##name(void** args) { emulator::call(name, args); } \
    EXPORTED const int* sizes_##name() { return emulator::sizes(name); }
