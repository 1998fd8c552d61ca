// Transposes a matrix's rows into panels. A lane has 32 bits, so in bf16 it holds two neighbouring inputs.
#include "vector.h"

typedef struct {
    const int32_t *halves[2];
    i64 stride, lanes;
    int32_t *panels;
} Filling;

#define EACH_LANE _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++)

// Interleaves the low or the high halves of two vectors.
INLINE ivec interleave(ivec first, ivec second, const int high) {
    ivec picks;
    EACH_LANE picks[i] = i % 2 * LANES + high * LANES / 2 + i / 2;
#ifdef __clang__  // It makes a shuffle of this loop.
    EACH_LANE picks[i] = (i % 2 ? second : first)[picks[i] % LANES];
    return picks;
#else
    return __builtin_shuffle(first, second, picks);
#endif
}

// Interleaving the first half of the vectors with the second, log2(LANES) times, transposes them.
INLINE void transpose(ivec square[LANES]) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        ivec next[LANES];
        EACH_LANE next[i] = interleave(square[i / 2], square[i / 2 + LANES / 2], i % 2);
        EACH_LANE square[i] = next[i];
    }
}

static void fill_task(const void *argument, i64 panel) {
    const Filling *job = argument;
    const i64 stride = job->stride, lanes = job->lanes, whole = lanes / LANES * LANES;
    for (int half = 0; half < 2; half++) {
        const int32_t *rows = job->halves[half] + panel * LANES * stride;
        int32_t *out = job->panels + panel * PANEL * lanes + half * LANES;
        for (i64 k = 0; k < whole; k += LANES) {
            ivec square[LANES];
            EACH_LANE square[i] = *(const ivec *)(rows + i * stride + k);
            transpose(square);
            EACH_LANE *(ivec *)(out + (k + i) * PANEL) = square[i];
        }
        for (i64 k = whole; k < lanes; k++) EACH_LANE out[k * PANEL + i] = rows[i * stride + k];
    }
}

// evens, odds: [count * LANES][lanes]. panels: [count][lanes][PANEL], with the even rows' vector before the odd rows'.
void fill_panels(Pool *pool, const int32_t *evens, const int32_t *odds, i64 stride, i64 count, i64 lanes, int32_t *panels) {
    if (count) pool_run(pool, fill_task, &(Filling){{evens, odds}, stride, lanes, panels}, count);
}
