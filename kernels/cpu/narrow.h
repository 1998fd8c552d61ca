// Reads the panels that narrow.py writes.
#pragma once
#include "vector.h"

INLINE i64 narrow_bytes(i64 inputs) { return (2 + inputs / 4 * 3 + inputs / 128 + 2) * sizeof(svec); }

INLINE const uint32_t *narrow_outliers(const svec *panel, i64 inputs) { return (const uint32_t *)(panel + 2 + inputs / 4 * 3); }

// Restore `depth` inputs to bf16, starting at `first`. Returns the outliers that come after them.
INLINE const uint32_t *unpack_narrow(const svec *panel, i64 first, i64 depth, const uint32_t *outliers,
                                     svec *restrict wide, Ahead *ahead) {
    const svec bases[2] = {panel[0], panel[1]}, *words = panel + 2 + first / 4 * 3;
    for (i64 k = 0; k < depth; k += 4, words += 3) {
        prefetch_next(ahead), prefetch_next(ahead);
        svec codes[4] = {words[0], words[1], words[2], words[0] << 12 | (words[1] & 15) << 8 | (words[2] & 15) << 4};
        for (int i = 0; i < 4; i++) wide[k + i] = (codes[i] >> 4 & (int16_t)0x87ff) + bases[i % 2];
    }
    for (; outliers[0] < (first + depth) * PANEL; outliers += 2) ((int16_t *)wide)[outliers[0] - first * PANEL] = outliers[1];
    return outliers;
}
