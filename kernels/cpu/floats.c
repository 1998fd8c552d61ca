// The codecs of float32, bf16 and FP8 weights. A panel's first vector of sums holds its even columns, and the second
// its odd ones.
#include "floats.h"
#include "narrow.h"

static i64 float32_bytes(i64 inputs) { return inputs * PANEL * 4; }
static i64 bf16_bytes(i64 inputs) { return inputs * PANEL * 2; }
static i64 fp8_bytes(i64 inputs) { return CEIL(inputs, FP8_BLOCK) * (FP8_BLOCK + 4) * PANEL; }

INLINE void multiply_tile(const int count, int format, const void *panel, i64 inputs, const void *const *rows,
                          vec (*out)[2], svec *wide, int keep, Ahead ahead) {
    const float *x[TILE];
    vec sums[TILE][2];
    for (int row = 0; row < count; row++) x[row] = rows[row], sums[row][0] = sums[row][1] = splat(0);
    if (format == FP8) tile_fp8(count, x, panel, inputs, sums);
    else if (format == NARROW) tile_narrow(count, x, panel, inputs, sums, wide, keep, ahead);
    else if (format == BF16) tile(count, 1, x, 1, panel, inputs, sums, ahead);
    else tile(count, 0, x, 1, panel, inputs, sums, ahead);
#pragma GCC unroll 8
    for (int row = 0; row < count; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

static void multiply(int format, const void *panel, i64 inputs, const void *const *x, i64 rows, vec (*sums)[2]) {
    svec wide[format == NARROW && rows > TILE ? inputs : RUN] __attribute__((aligned(64)));
    // With several tiles, each prefetches its share of the next panel, so that memory never waits for arithmetic.
    i64 bytes = float_codecs[format].panel_bytes(inputs), share = bytes / CEIL(rows, TILE);
    Ahead ahead = {(const char *)panel + (rows > TILE ? bytes : 4096), CEIL(share, MAX(1, inputs))};
    // Tiles are balanced: 7 rows as 4 and 3 keep the multipliers busier than 6 and 1.
    for (i64 row = 0, tiles = CEIL(rows, TILE); tiles; tiles--) {
        i64 count = CEIL(rows - row, tiles);
#define CASE(n) case n: multiply_tile(MIN(n, TILE), format, panel, inputs, x + row, sums + row, wide, tiles > 1, ahead); break;
        switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
        row += count, ahead.start += share;
        if (format == NARROW) format = BF16, panel = wide;
    }
}

#define MULTIPLY(name, format) \
    static void name(const void *panel, i64 inputs, const void *const *x, i64 rows, vec (*sums)[2]) { \
        multiply(format, panel, inputs, x, rows, sums); \
    }
MULTIPLY(multiply_float32, FLOAT32)
MULTIPLY(multiply_bf16, BF16)
MULTIPLY(multiply_fp8, FP8)
MULTIPLY(multiply_narrow, NARROW)

const Codec float_codecs[] = {
    [FLOAT32] = {.panel_bytes = float32_bytes, .multiply = multiply_float32},
    [BF16] = {.panel_bytes = bf16_bytes, .multiply = multiply_bf16},
    [FP8] = {.panel_bytes = fp8_bytes, .multiply = multiply_fp8},
    [NARROW] = {.panel_bytes = narrow_bytes, .multiply = multiply_narrow},
};
