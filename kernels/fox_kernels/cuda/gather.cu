// Copies up to COLUMNS fields of the chosen rows into one contiguous array each.
//
// Launch: one thread per piece, `pieces` for each id. A piece is 16, 4 or 1 bytes: the widest that
// its column's alignment allows. Neighbouring threads read neighbouring pieces of a row.
// Memory: rows (capacity, width) bytes.

#include "types.cuh"

constexpr int THREADS = 256;
constexpr int COLUMNS = 8;

struct Table {
    const byte* rows;
    i64 capacity;
    i64 width;
    i64 pieces;                // per row, over all columns
    i64 offset[COLUMNS];       // of the column in a row, in bytes
    i64 piece_bytes[COLUMNS];
    i64 piece_count[COLUMNS];  // 0 for an unused column
};

extern "C" __global__ void __launch_bounds__(THREADS)
gather(Table table, const i64* ids, i64 size, OPTIONAL void* out0, OPTIONAL void* out1,
       OPTIONAL void* out2, OPTIONAL void* out3, OPTIONAL void* out4, OPTIONAL void* out5,
       OPTIONAL void* out6, OPTIONAL void* out7) {
    const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;
    const i64 item = thread / table.pieces;
    if (item >= size) return;
    const byte* row = table.rows + u64(ids[item]) % table.capacity * table.width;

    void* const outs[COLUMNS] = {out0, out1, out2, out3, out4, out5, out6, out7};
    const byte* from = nullptr;
    byte* to = nullptr;
    i64 piece = thread - item * table.pieces, bytes = 0;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
        if (0 <= piece && piece < table.piece_count[c]) {
            bytes = table.piece_bytes[c];
            from = row + table.offset[c] + piece * bytes;
            to = (byte*)outs[c] + (item * table.piece_count[c] + piece) * bytes;
        }
        piece -= table.piece_count[c];
    }
    if (bytes == 16)
        *(uint4*)to = *(const uint4*)from;
    else if (bytes == 4)
        *(u32*)to = *(const u32*)from;
    else
        *to = *from;
}
