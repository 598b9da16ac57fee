// Names shared by every kernel. NVRTC has no standard headers.

typedef unsigned char byte;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// Marks a pointer that may be null. The launcher accepts None only for these.
#undef OPTIONAL
#define OPTIONAL

template <class T>
__device__ __forceinline__ T lesser(T a, T b) {
    return b < a ? b : a;
}

template <class T>
__device__ __forceinline__ T greater(T a, T b) {
    return b < a ? a : b;
}
