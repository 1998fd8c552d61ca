// Matmuls over a slab of bf16 weights. A lane holds one column's weights for a pair of neighbouring inputs, and each
// pair of inputs has a vector for the even columns and one for the odd columns. Inputs are padded to whole chunks.
#pragma once
#include "amx.h"
#include "codec.h"

#define SLAB 512  // The most inputs in a slab, which stays in the L1 cache while every row passes over it.

#define EACH_SUM(rows) \
    _Pragma("GCC unroll 8") for (int row = 0; row < rows; row++) _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++)

// `scales` has a factor for each column of FP8 weights, and is NULL for bf16 weights.
typedef struct { const uvec *pairs; const vec *scales; i64 first, depth; } Slab;

// Each activation is the sum of so many bf16 terms, which follow each other a chunk at a time. With none, it stays a
// float32. One term loses far less than FP8 weights have. Unquantized weights need two, which only AMX gains from.
INLINE int terms_for(const int format) { return format == FP8 ? 1 : 2 * amx_permitted(); }

INLINE i64 padded(i64 inputs) { return CEIL(inputs, CHUNK) * CHUNK; }
INLINE i64 bytes_of(const int terms, i64 inputs) { return inputs * (terms == 1 ? 2 : 4); }

// An odd number of cache lines keeps the rows of a tile in different sets of the cache.
INLINE i64 activation_bytes(const int terms, i64 inputs) { return bytes_of(terms, padded(inputs)) | 64; }

INLINE void round_chunk(const int terms, const vec *x, uvec *out) {
    if (!terms) memcpy(out, x, CHUNK * sizeof(float));
#if BF16_DOT
    if (terms == 1) out[0] = to_bf16(x[0], x[1]);
    if (terms == 2) {
        vec first = rounded(x[0]), second = rounded(x[1]);
        out[0] = to_bf16(first, second), out[1] = to_bf16(x[0] - first, x[1] - second);
    }
#endif
}

INLINE void round_activations(const int terms, const float *x, i64 inputs, char *out) {
    for (; inputs >= CHUNK; inputs -= CHUNK, x += CHUNK, out += bytes_of(terms, CHUNK)) round_chunk(terms, (const vec *)x, (uvec *)out);
    float rest[CHUNK] = {0};
    if (inputs) round_chunk(terms, memcpy(rest, x, inputs * sizeof(float)), (uvec *)out);
}

// sums[row] += x[row] times a slab of bf16 weights, in float32. Where the slabs end makes no difference to the result.
INLINE void tile_pairs(const int rows, Slab slab, const void *const *x, vec (*restrict sums)[2], Ahead ahead) {
    vec dots[TILE][2];
    EACH_SUM(rows) dots[row][half] = sums[row][half];
#pragma GCC unroll 1
    for (i64 k = slab.first; k < slab.first + slab.depth; k += 2, slab.pairs += 2) {
        prefetch_next(&ahead);
        EACH_SUM(rows) dots[row][half] += (vec)(slab.pairs[half] << 16) * ((const float *)x[row])[k];
        prefetch_next(&ahead);
        EACH_SUM(rows) dots[row][half] += (vec)(slab.pairs[half] & 0xffff0000u) * ((const float *)x[row])[k + 1];
    }
    EACH_SUM(rows) sums[row][half] = dots[row][half];
}

#if BF16_DOT
// The same for a block of FP8 weights, and activations of one term.
INLINE void tile_scaled_pairs(const int rows, Slab slab, const void *const *x, vec (*restrict sums)[2], Ahead ahead) {
    vec dots[TILE][2];
    EACH_SUM(rows) dots[row][half] = splat(0);
    for (i64 pair = slab.first / 2; pair < (slab.first + slab.depth) / 2; pair++, slab.pairs += 2) {
        prefetch_next(&ahead), prefetch_next(&ahead);
        EACH_SUM(rows) dots[row][half] = dot_pairs(dots[row][half], slab.pairs[half], ((const uint32_t *)x[row])[pair] - (uvec){0});
    }
    EACH_SUM(rows) sums[row][half] += dots[row][half] * slab.scales[half];
}
#endif

#if AMX
// Either of those, for up to two tiles of rows. Here the result does depend on where the slabs end.
static void tile_pairs_amx(i64 rows, Slab slab, const void *const *x, vec (*restrict sums)[2], Ahead ahead) {
    _Alignas(64) float spare[2][AMX_ROWS][SLAB];
    _Alignas(64) vec dots[2 * AMX_ROWS][2];
    int both = rows > AMX_ROWS, terms = terms_for(slab.scales ? FP8 : BF16);
    i64 offset = bytes_of(terms, slab.first), bytes = bytes_of(terms, slab.depth);
    Strided upper = amx_rows(x, rows, offset, bytes, spare[0]);
    Strided lower = both ? amx_rows(x + AMX_ROWS, rows - AMX_ROWS, offset, bytes, spare[1]) : upper;
    AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3);
    for (i64 k = 0; k < slab.depth; k += CHUNK) {
        for (i64 done = 0; done < CHUNK * ahead.pace; done += 64) __builtin_prefetch(ahead.start + k * ahead.pace + done, 0, 2);
        AMX_LOAD(6, slab.pairs + k, 2 * sizeof(uvec));
        AMX_LOAD(7, slab.pairs + k + 1, 2 * sizeof(uvec));
        for (i64 term = bytes_of(terms, k); term < bytes_of(terms, k + CHUNK); term += sizeof(uvec)) {
            AMX_LOAD(4, upper.start + term, upper.stride);
            AMX_DOT_PAIRS(0, 4, 6);
            AMX_DOT_PAIRS(1, 4, 7);
            if (!both) continue;
            AMX_LOAD(5, lower.start + term, lower.stride);
            AMX_DOT_PAIRS(2, 5, 6);
            AMX_DOT_PAIRS(3, 5, 7);
        }
    }
    AMX_STORE(0, &dots[0][0], sizeof(dots[0]));
    AMX_STORE(1, &dots[0][1], sizeof(dots[0]));
    if (both) {
        AMX_STORE(2, &dots[AMX_ROWS][0], sizeof(dots[0]));
        AMX_STORE(3, &dots[AMX_ROWS][1], sizeof(dots[0]));
    }
    const vec ones[2] = {splat(1), splat(1)}, *scales = slab.scales ?: ones;
    EACH_SUM(rows) sums[row][half] += dots[row][half] * scales[half];
}
#endif
