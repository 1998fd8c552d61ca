// The tile of a large batch on AMX, which codec.c includes after its own. AMX gives each group's integer dot products,
// and vectors then scale them just as `multiply_tile` does, so the results have the same bits.
#pragma once
#include "../amx.h"

// AMX takes the operands as unsigned bytes, as VNNI does.
#if AMX && VNNI
#define SPAN (128 / CHUNK)  // The chunks whose dot products wait in the L1 cache to be scaled. They are whole runs.

typedef ivec Dots[AMX_ROWS][2];

// Tiles are not renamed as other registers are, so groups alternate between two sets of them.
#define DOT_GROUP(even, odd, left, values, stride, operands, dots) do { \
        AMX_ZERO(even); \
        AMX_ZERO(odd); \
        AMX_LOAD(left, values, stride); \
        AMX_LOAD(6, (operands), 2 * sizeof(uvec)); \
        AMX_DOT_BYTES(even, left, 6); \
        AMX_LOAD(7, (operands) + 1, 2 * sizeof(uvec)); \
        AMX_DOT_BYTES(odd, left, 7); \
        AMX_STORE(even, &dots[0][0], sizeof(dots[0])); \
        AMX_STORE(odd, &dots[0][1], sizeof(dots[0])); \
    } while (0)

// sums += one row's dot products for the run that starts at chunk `start`, scaled.
INLINE void scale_run(const Slab *slab, i64 start, const Rounded *x, const Dots *dots, i64 row, vec sums[2]) {
    vec run[2] = {0};
    for (i64 chunk = start; chunk < MIN(slab->chunks, start + RUN / CHUNK); chunk++)
        UNROLL for (int group = 0; group < GROUPS; group++)
            UNROLL for (int half = 0; half < 2; half++) {
                i64 place = chunk * GROUPS + group;
                ivec whole = dots[place % (SPAN * GROUPS)][row][half] + (BASE ? x[chunk].starts[group] : 0);
                run[half] += to_float((uvec)whole) * slab->factors.scales[place][half];
                if (SHIFTED) run[half] -= slab->factors.offsets[place][half] * x[chunk].sums[group];
            }
    UNROLL for (int half = 0; half < 2; half++) sums[half] += run[half] * x[start].scale;
}

// Multiply an unpacked slab by up to 16 rows, and prefetch `lines` for each group.
static void multiply_tile_amx(Slab *slab, const void *const *x, i64 rows, vec (*sums)[2], i64 lines) {
    _Alignas(64) Rounded spare[AMX_ROWS][SLAB / CHUNK];
    _Alignas(64) Dots dots[SPAN * GROUPS];
    Strided left = amx_rows(x, rows, slab->first * sizeof(Rounded), slab->chunks * sizeof(Rounded), spare);
    for (i64 first = 0; first < slab->chunks; first += SPAN) {
        i64 end = MIN(slab->chunks, first + SPAN);
        for (i64 place = first * GROUPS; place < end * GROUPS; place++) {
            const int8_t *values = ((const Rounded *)left.start)[place / GROUPS].values + place % GROUPS * GROUP;
            const uvec *operands = slab->operands[place / GROUPS][place % GROUPS * GROUP / 4];
            for (i64 line = 0; line < lines; line++, slab->ahead.next += 64) __builtin_prefetch(slab->ahead.next, 0, 2);
            if (place % 2) DOT_GROUP(2, 3, 5, values, left.stride, operands, dots[place - first * GROUPS]);
            else DOT_GROUP(0, 1, 4, values, left.stride, operands, dots[place - first * GROUPS]);
        }
        for (i64 row = 0; row < rows; row++)
            for (i64 start = first; start < end; start += RUN / CHUNK)
                scale_run(slab, start, (const Rounded *)x[row] + slab->first, dots, row, sums[row]);
    }
}

// Multiply an unpacked slab by all the rows, or return 0 if AMX is not to be used.
static int multiply_amx(Slab *slab, const void *const *x, i64 rows, vec (*sums)[2], const Tuning *tuning) {
    if (!tuning->amx || rows < AMX_ROWS || !amx_permitted()) return 0;
    i64 lines = CEIL(CHUNK_LINES, GROUPS * CEIL(rows, AMX_ROWS));
    const char *end = slab->ahead.next + panel_bytes(SLAB);
    amx_configure(GROUP);
    for (i64 row = 0; row < rows; row += AMX_ROWS)
        multiply_tile_amx(slab, x + row, MIN(AMX_ROWS, rows - row), sums + row, slab->ahead.next < end ? lines : 0);
    amx_release();
    return 1;
}
#else
INLINE int multiply_amx(Slab *slab, const void *const *x, i64 rows, vec (*sums)[2], const Tuning *tuning) { return 0; }
#endif
