// Reads FP8 panels. For each block of inputs a panel has two vectors of scales, and then a vector for every two inputs.
#pragma once
#include "bf16.h"

INLINE i64 fp8_bytes(i64 inputs) { return CEIL(inputs, FP8_BLOCK) * (FP8_BLOCK + 4) * PANEL; }

// The e4m3 number in each word's top byte, times 2^-120: its bits, moved to where a float keeps them.
INLINE vec top_byte(uvec words) { return (vec)((uvec)((ivec)words >> 4) & 0x87f00000u); }

// Like `tile`, for an FP8 panel and sums that start at zero. `top_byte` leaves out a factor of 2^120, which
// would overflow a large scale. So the scales hold 2^80 of it, and the sums get the rest.
INLINE void tile_fp8(const int rows, const float *const *x, const void *panel, i64 depth, vec sums[TILE][2]) {
    const vec *scales = panel;
    for (i64 start = 0; start < depth; start += FP8_BLOCK, scales += 2 + FP8_BLOCK / 2) {
        const uvec *words = (const uvec *)scales + 2;
        for (i64 k = start, end = MIN(depth, start + FP8_BLOCK); k < end; k += 2, words++) {
            __builtin_prefetch((const char *)words + 2048);
#pragma GCC unroll 2
            for (int odd = 0; odd < 2; odd++) {
                if (k + odd == end) break;
                vec first = top_byte(*words << (24 - 16 * odd)) * scales[0];
                vec second = top_byte(*words << (16 - 16 * odd)) * scales[1];
#pragma GCC unroll 8
                for (int row = 0; row < rows; row++) {
                    vec value = splat(x[row][k + odd]);
                    sums[row][0] += value * first;
                    sums[row][1] += value * second;
                }
            }
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) sums[row][0] *= 0x1p40f, sums[row][1] *= 0x1p40f;
}

#if BF16_DOT
// The e4m3 number in the top byte of each 16 bits, as bf16. Its subnormals are normal in bf16, and come from a table.
INLINE svec top_bytes(svec words) {
    const svec subnormals = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
    __mmask32 small = _mm512_testn_epi16_mask((__m512i)words, _mm512_set1_epi16(0x7800));
    svec size = (words >> 4 & 0x7f0) + (120 << 7);
    size = (svec)_mm512_mask_permutexvar_epi16((__m512i)size, small, (__m512i)(words >> 8), (__m512i)subnormals);
    return size | (words & (int16_t)0x8000);
}

// Convert a block to bf16 pairs, which loses nothing, and give its true scales.
INLINE void unpack_fp8(const svec *block, i64 depth, svec *restrict pairs, vec scales[2], Ahead *ahead) {
    for (int half = 0; half < 2; half++) scales[half] = (vec)block[half] * 0x1p-80f;
    for (i64 k = 0; k < depth; k += 2) {
        prefetch_next(ahead);
        pairs[k] = top_bytes(block[2 + k / 2] << 8), pairs[k + 1] = top_bytes(block[2 + k / 2]);
    }
}
#endif
