// The codecs of float32, bf16 and FP8 weights. A panel's first vector of sums holds its even columns, and the second
// its odd ones. A row's result never depends on the other rows, nor on how many they are.
#include "floats.h"
#include "fp8.h"
#include "narrow.h"
#include "pairs.h"

#define RUN 16  // The inputs of a narrow panel that a decode unpacks at a time.

static i64 float32_bytes(i64 inputs) { return inputs * PANEL * 4; }
static i64 bf16_bytes(i64 inputs) { return padded(inputs) * PANEL * 2; }

// Make `call` with `count` as a constant that equals `rows`, so that a tile's sums stay in registers.
#define WITH_COUNT(rows, call) _Pragma("GCC unroll 8") for (int count = 1; count <= TILE; count++) if (rows == count) call

// Tiles are balanced: 7 rows as 4 and 3 keep the multipliers busier than 6 and 1.
#define EACH_TILE(rows) \
    for (i64 row = 0, left = CEIL(rows, TILE), size; left && (size = CEIL(rows - row, left)); left--, row += size)

INLINE void tile_exact(const int rows, const int format, const void *panel, i64 inputs, const void *const *x,
                       vec (*out)[2], Ahead ahead) {
    vec sums[TILE][2];
    EACH_SUM(rows) sums[row][half] = splat(0);
    if (format == FP8) tile_fp8(rows, (const float *const *)x, panel, inputs, sums);
    else tile(rows, (const float *const *)x, 1, panel, inputs, sums, ahead);
    EACH_SUM(rows) out[row][half] = sums[row][half];
}

// With several tiles, each prefetches its share of the next panel, so that memory never waits for arithmetic.
static void multiply_float32(const void *panel, i64 inputs, const void *const *x, i64 rows, vec (*sums)[2], const Tuning *tuning) {
    i64 lead = rows > TILE ? float32_bytes(inputs) : tuning->lead;
    Ahead ahead = {(const char *)panel + lead, CEIL(float32_bytes(1), CEIL(rows, TILE))};
    EACH_TILE(rows) {
        WITH_COUNT(size, tile_exact(count, FLOAT32, panel, inputs, x + row, sums + row, ahead));
        ahead.start += inputs * ahead.pace;
    }
}

static void multiply_fp8(const void *panel, i64 inputs, const void *const *x, i64 rows, vec (*sums)[2], const Tuning *tuning) {
    EACH_TILE(rows) WITH_COUNT(size, tile_exact(count, FP8, panel, inputs, x + row, sums + row, (Ahead){0}));
}

// Inlined, this would leave too few registers for the rows' addresses.
__attribute__((noinline)) static void multiply_tile(const Slab *slab, const void *const *x, i64 rows, vec (*sums)[2], Ahead ahead) {
#if BF16_DOT
    if (slab->scales) {
        WITH_COUNT(rows, tile_scaled_pairs(count, *slab, x, sums, ahead));
        return;
    }
#endif
    WITH_COUNT(rows, tile_pairs(count, *slab, x, sums, ahead));
}

// Each pass over the slab prefetches its share of what lies ahead.
static void multiply_slab(const Slab *slab, const void *const *x, i64 rows, vec (*sums)[2], Ahead ahead) {
#if AMX
    if (amx_permitted()) {
        for (i64 row = 0; row < rows; row += 2 * AMX_ROWS, ahead.start += slab->depth * ahead.pace)
            tile_pairs_amx(MIN(rows - row, 2 * AMX_ROWS), *slab, x + row, sums + row, ahead);
        return;
    }
#endif
    EACH_TILE(rows) multiply_tile(slab, x + row, size, sums + row, ahead), ahead.start += slab->depth * ahead.pace;
}

// A decode unpacks a run at a time, so that the processor can do that while it multiplies the last one.
INLINE void tile_narrow(const int rows, const void *panel, i64 inputs, const void *const *x, vec (*out)[2], i64 lead) {
    _Alignas(64) svec unpacked[RUN];
    vec sums[TILE][2];
    EACH_SUM(rows) sums[row][half] = splat(0);
    const uint32_t *outliers = narrow_outliers(panel, inputs);
    for (i64 first = 0; first < inputs; first += RUN) {
        Ahead ahead = {(const char *)panel + first * PANEL * 3 / 2 + lead, PANEL};
        outliers = unpack_narrow(panel, first, RUN, outliers, unpacked, &ahead);
        tile_pairs(rows, (Slab){(const uvec *)unpacked, NULL, first, RUN}, x, sums, ahead);
    }
    EACH_SUM(rows) out[row][half] = sums[row][half];
}

// Where there is AMX, even one row goes through it, because its sums differ from AVX-512's in their last bits.
INLINE void multiply_pairs(const int format, const void *panel, i64 inputs, const void *const *x, i64 rows, vec (*sums)[2],
                           const Tuning *tuning) {
    _Alignas(64) svec unpacked[format == BF16 ? 1 : SLAB];
    _Alignas(64) vec scales[2];
    const uint32_t *outliers = format == NARROW ? narrow_outliers(panel, inputs) : NULL;
    if (outliers) __builtin_prefetch((const char *)outliers + narrow_bytes(inputs));
    int amx = amx_permitted();
    i64 passes = CEIL(rows, amx ? 2 * AMX_ROWS : TILE);
    if (format == NARROW && passes == 1 && !amx) {
        WITH_COUNT(rows, tile_narrow(count, panel, inputs, x, sums, tuning->lead));
        return;
    }
    i64 depth = format == FP8 ? FP8_BLOCK : SLAB;
    i64 input_bytes = format == FP8 ? fp8_bytes(FP8_BLOCK) / FP8_BLOCK : format == NARROW ? PANEL * 3 / 2 : PANEL * 2;
    i64 lead = passes == 1 && !amx ? tuning->lead : SLAB * input_bytes;
    i64 pace = CEIL(2 * input_bytes, 2 * passes + (format != BF16));  // Unpacking prefetches half as much as a pass.
    memset(sums, 0, rows * sizeof(*sums));
    if (amx) amx_configure(64);
    for (i64 first = 0; first < inputs; first += depth) {
        const char *stored = (const char *)panel + first * input_bytes;
        Ahead ahead = {stored + lead, pace};
        Slab slab = {format == BF16 ? (const uvec *)stored : (const uvec *)unpacked, NULL, first, MIN(depth, padded(inputs) - first)};
        if (format == NARROW) outliers = unpack_narrow(panel, first, slab.depth, outliers, unpacked, &ahead);
#if BF16_DOT
        if (format == FP8) unpack_fp8((const svec *)stored, slab.depth, unpacked, scales, &ahead), slab.scales = scales;
#endif
        multiply_slab(&slab, x, rows, sums, ahead);
    }
    if (amx) amx_release();
}

#define DEFINE_PAIRS(name, format) \
    static i64 rounded_bytes_##name(i64 inputs) { return activation_bytes(terms_for(format), inputs); } \
    static void round_##name(const float *x, i64 inputs, void *out) { round_activations(terms_for(format), x, inputs, out); } \
    static void multiply_##name(const void *panel, i64 inputs, const void *const *x, i64 rows, vec (*sums)[2], const Tuning *tuning) { \
        multiply_pairs(format, panel, inputs, x, rows, sums, tuning); \
    }
#define PAIRS_CODEC(bytes, name) {.panel_bytes = bytes, .rounded_bytes = rounded_bytes_##name, .round = round_##name, .multiply = multiply_##name}

DEFINE_PAIRS(bf16, BF16)
DEFINE_PAIRS(narrow, NARROW)
#if BF16_DOT
DEFINE_PAIRS(fp8_as_bf16, FP8)
#endif

const Codec float_codecs[] = {
    [FLOAT32] = {.panel_bytes = float32_bytes, .multiply = multiply_float32},
    [FP8] = {.panel_bytes = fp8_bytes, .multiply = multiply_fp8},
    [BF16] = PAIRS_CODEC(bf16_bytes, bf16),
    [NARROW] = PAIRS_CODEC(narrow_bytes, narrow),
#if BF16_DOT
    [FP8_AS_BF16] = PAIRS_CODEC(fp8_bytes, fp8_as_bf16),
#else
    [FP8_AS_BF16] = {.panel_bytes = fp8_bytes, .multiply = multiply_fp8},
#endif
};
