// What every kernel shares: the vector type, the register tile and the thread pool.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

// A tile is TILE rows by PANEL columns: as many sums as the vector registers hold.
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE 8
#else
#define TILE 6
#endif
#define PANEL (2 * LANES)

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t svec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

// How weights are stored; the first three serve the cache too. WIDENED and ROUNDED are quantized: the first
// dequantizes the weights, and the second quantizes the activations. FP8_AS_BF16 is FP8 that is multiplied as BF16 is.
enum { FLOAT32, BF16, FP8, NARROW, WIDENED, ROUNDED, FP8_AS_BF16 };
#define FP8_BLOCK 128

typedef struct Pool Pool;
typedef void (*Task)(const void *job, i64 index);
void pool_run(Pool *pool, Task task, const void *job, i64 count);
i64 pool_threads(const Pool *pool);

INLINE double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

INLINE float across(vec lanes) {
    union { vec whole; four parts[LANES / 4]; } split = {lanes};
    for (int i = 1; i < LANES / 4; i++) split.parts[0] += split.parts[i];
    return (split.parts[0][0] + split.parts[0][2]) + (split.parts[0][1] + split.parts[0][3]);
}

// e^x to about one part in 10^7, and exactly zero below -87.
INLINE vec exponential(vec x) {
    const float round = 12582912.0f;  // Adding 1.5 * 2^23 leaves a whole number in the low bits.
    vec bounded = choose(x > 88.0f, splat(88.0f), x);
    vec shifted = bounded * 1.44269504f + round, n = shifted - round;
    vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return choose(x < -87.0f, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

// What to prefetch meanwhile: `pace` bytes for each input.
typedef struct { const char *start; i64 pace; } Ahead;

INLINE void prefetch_next(Ahead *ahead) { __builtin_prefetch(ahead->start), ahead->start += ahead->pace; }

// sums[row] += x[row][k * step] * panel[k], over k.
INLINE void tile(const int rows, const float *const *x, i64 step, const void *panel, i64 depth, vec sums[TILE][2], Ahead ahead) {
    const vec *weights = panel;
#pragma GCC unroll 2
    for (i64 k = 0; k < depth; k++, weights += 2) {
        __builtin_prefetch(ahead.start + k * ahead.pace);
        vec first = weights[0], second = weights[1];
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
            vec value = splat(x[row][k * step]);
            sums[row][0] += value * first;
            sums[row][1] += value * second;
        }
    }
}
