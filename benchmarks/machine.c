// What the cores can do at best: read memory, and multiply and add in float32.
#include "../kernels/cpu/vector.h"

float read_all(const vec *data, i64 bytes) {
    vec sums[4] = {0};
    for (i64 i = 0, quarter = bytes / sizeof(vec) / 4; i < quarter; i++)
        for (int stream = 0; stream < 4; stream++) {
            __builtin_prefetch((const char *)(data + stream * quarter + i) + 1024);
            sums[stream] += data[stream * quarter + i];
        }
    return (sums[0] + sums[1] + sums[2] + sums[3])[0];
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
