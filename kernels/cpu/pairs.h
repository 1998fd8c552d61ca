// Matmuls over a slab of bf16 weights. A lane holds one column's weights for a pair of neighbouring inputs, and each
// pair of inputs has a vector for the even columns and one for the odd columns. Inputs are padded to whole chunks.
#pragma once
#include "amx.h"
#include "codec.h"

#define SLAB 512  // The most inputs in a slab, which stays in the L1 cache while every row passes over it.

#define EACH_SUM(rows) \
    _Pragma("GCC unroll 8") for (int row = 0; row < rows; row++) _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++)

// `scales`, unless it is NULL, has a factor for each column.
typedef struct { const uvec *pairs; const vec *scales; i64 first, depth; } Slab;

// Activations are rounded to bf16 only where that makes the matmul faster.
#if BF16_DOT
typedef uint16_t Activation;
INLINE void round_chunk(const vec *x, Activation *rounded) { *(uvec *)rounded = to_bf16(x[0], x[1]); }
INLINE vec add_pair(vec sums, uvec weights, const Activation *x) {
    uint32_t pair;
    memcpy(&pair, x, sizeof(pair));
    return dot_pairs(sums, weights, pair - (uvec){0});
}
#else
typedef float Activation;
INLINE void round_chunk(const vec *x, Activation *rounded) { memcpy(rounded, x, CHUNK * sizeof(float)); }
INLINE vec add_pair(vec sums, uvec weights, const Activation *x) {
    sums += (vec)(weights << 16) * x[0];
    return sums + (vec)(weights & 0xffff0000u) * x[1];
}
#endif

INLINE i64 padded(i64 inputs) { return CEIL(inputs, CHUNK) * CHUNK; }

// An odd number of cache lines keeps the rows of a tile in different sets of the cache.
static i64 activation_bytes(i64 inputs) { return padded(inputs) * sizeof(Activation) | 64; }

static void round_activations(const float *x, i64 inputs, void *rounded) {
    Activation *out = rounded;
    for (; inputs >= CHUNK; inputs -= CHUNK, x += CHUNK, out += CHUNK) round_chunk((const vec *)x, out);
    float rest[CHUNK] = {0};
    if (inputs) round_chunk(memcpy(rest, x, inputs * sizeof(float)), out);
}

// sums[row] += x[row] times the slab. Without scales, where the slabs end makes no difference to the result.
INLINE void tile_pairs(const int rows, Slab slab, const void *const *x, vec (*restrict sums)[2], Ahead ahead) {
    vec dots[TILE][2];
    if (slab.scales) EACH_SUM(rows) dots[row][half] = splat(0);
    else EACH_SUM(rows) dots[row][half] = sums[row][half];
    for (i64 k = slab.first; k < slab.first + slab.depth; k += 2, slab.pairs += 2) {
        prefetch_next(&ahead), prefetch_next(&ahead);
        EACH_SUM(rows) dots[row][half] = add_pair(dots[row][half], slab.pairs[half], (const Activation *)x[row] + k);
    }
    if (slab.scales) EACH_SUM(rows) sums[row][half] += dots[row][half] * slab.scales[half];
    else EACH_SUM(rows) sums[row][half] = dots[row][half];
}

#if AMX
// Like `tile_pairs`, for up to two tiles of rows. Here the result does depend on where the slabs end.
static void tile_pairs_amx(i64 rows, Slab slab, const void *const *x, vec (*restrict sums)[2], Ahead ahead) {
    _Alignas(64) Activation spare[2][AMX_ROWS][SLAB];
    _Alignas(64) vec dots[2 * AMX_ROWS][2];
    int both = rows > AMX_ROWS;
    i64 offset = slab.first * sizeof(Activation), bytes = slab.depth * sizeof(Activation);
    Strided upper = amx_rows(x, rows, offset, bytes, spare[0]);
    Strided lower = both ? amx_rows(x + AMX_ROWS, rows - AMX_ROWS, offset, bytes, spare[1]) : upper;
    AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3);
    for (i64 k = 0; k < slab.depth; k += CHUNK) {
        for (i64 done = 0; done < CHUNK * ahead.pace; done += 64) __builtin_prefetch(ahead.start + k * ahead.pace + done, 0, 2);
        AMX_LOAD(4, upper.start + k * sizeof(Activation), upper.stride);
        AMX_LOAD(6, slab.pairs + k, 2 * sizeof(uvec));
        AMX_DOT_PAIRS(0, 4, 6);
        AMX_LOAD(7, slab.pairs + k + 1, 2 * sizeof(uvec));
        AMX_DOT_PAIRS(1, 4, 7);
        if (!both) continue;
        AMX_LOAD(5, lower.start + k * sizeof(Activation), lower.stride);
        AMX_DOT_PAIRS(2, 5, 6);
        AMX_DOT_PAIRS(3, 5, 7);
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
