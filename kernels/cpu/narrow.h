// Reads the panels that narrow.py writes.
#pragma once
#include "vector.h"

#define RUN 16  // The inputs that are unpacked at a time.

typedef int16_t svec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE i64 narrow_bytes(i64 depth) { return (1 + depth / 4 * 3 + depth / 128 + 2) * sizeof(svec); }

// Run `tile` over a narrow panel, unpacking it to bf16 a run at a time. With `keep`, the whole panel stays in `wide`.
INLINE void tile_narrow(const int rows, const float *const *x, const void *panel, i64 depth, vec sums[TILE][2],
                        svec *wide, int keep, Ahead ahead) {
    const svec base = *(const svec *)panel, *words = (const svec *)panel + 1;
    const uint32_t *listed = (const uint32_t *)(words + depth / 4 * 3);
    __builtin_prefetch((const char *)listed + narrow_bytes(depth));
    for (i64 start = 0; start < depth; start += RUN, wide += keep * RUN) {
        for (int k = 0; k < RUN; k += 4, words += 3) {
            // Half of the run's share of prefetching is done here, and half while multiplying.
            for (int i = 0; i < 2; i++) __builtin_prefetch(ahead.start + (start + k / 2 + i) * ahead.pace);
            svec codes[4] = {words[0], words[1], words[2], words[0] << 12 | (words[1] & 15) << 8 | (words[2] & 15) << 4};
            for (int i = 0; i < 4; i++) wide[k + i] = (codes[i] >> 4 & (int16_t)0x87ff) + base;
        }
        for (; listed[0] < (start + RUN) * PANEL; listed += 2) ((int16_t *)wide)[listed[0] - start * PANEL] = listed[1];
        const float *run[TILE];
        for (int row = 0; row < rows; row++) run[row] = x[row] + start;
        tile(rows, 1, run, 1, wide, RUN, sums, (Ahead){ahead.start + (start + RUN / 2) * ahead.pace, ahead.pace / 2});
    }
}
