// What the cores can do at best: read memory, and multiply and add in float32.
#include "../kernels/cpu/vector.h"

// Reads several equal parts side by side, and prefetches `ahead` bytes ahead in each.
float read_all(const vec *data, i64 bytes, i64 streams, i64 ahead) {
    vec sum = {0};
    for (i64 i = 0, part = bytes / sizeof(vec) / streams; i < part; i += 4)
        for (const vec *at = data + i; at < data + streams * part; at += part) {
            for (int line = 0; line < 4 * sizeof(vec); line += 64) __builtin_prefetch((const char *)at + ahead + line);
            sum += (at[0] + at[1]) + (at[2] + at[3]);
        }
    return sum[0];
}

// Returns the number of operations.
i64 multiply(i64 rounds, vec *out) {
    vec sums[12], factor = out[0];
    for (int i = 0; i < 12; i++) sums[i] = splat(i);
    for (i64 round = 0; round < rounds; round++)
#pragma GCC unroll 12
        for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + factor;
    for (int i = 0; i < 12; i++) *out += sums[i];
    return rounds * 12 * LANES * 2;
}
