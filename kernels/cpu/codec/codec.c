// Matmuls for one quantized format. Activations are quantized to 8 bits, and each group's dot product is an integer.
#include "dot.h"
#include "pack.h"

// Inputs that share an activation's scale. 8-bit weights get shorter runs, to match their precision.
#define RUN (BLOCK % 128 == 0 && BITS < 8 ? 128 : CHUNK)
#define GROUPS (CHUNK / GROUP)    // The groups in a chunk.
#define ROWS (TILE == 8 ? 6 : 4)  // The rows of a tile. Each takes four registers.
#define LEAD 4096                 // How far ahead one tile prefetches weights, in bytes.
#define CHUNK_LINES CEIL(words_for(SLAB) * sizeof(uvec), SLAB / CHUNK * 64)

// A chunk of activations. `starts` is BASE times each group's sum, which restores the BASE taken off the operands.
typedef struct {
    int8_t values[CHUNK];
    int32_t starts[BASE ? GROUPS : 0];
    float sums[SHIFTED ? GROUPS : 0], scale;
} Rounded;

static i64 panel_bytes(i64 inputs) { return words_for(inputs) * sizeof(uvec); }
static i64 rounded_bytes(i64 inputs) { return CEIL(inputs, CHUNK) * sizeof(Rounded); }

INLINE void round_run(const float *restrict x, i64 chunks, Rounded *restrict out) {
    uint32_t top = 0;  // Magnitudes sort as their bits do, and a NaN is the largest.
    for (int i = 0; i < RUN; i++) top = MAX(top, (uint32_t)((const Quad *)x)[i] & 0x7fffffff);
    float largest;
    memcpy(&largest, &top, sizeof(top));
    float inverse = largest > 1e-30f ? 127 / largest : 0;
    for (i64 chunk = 0; chunk < chunks; chunk++, x += CHUNK, out++) {
        int32_t whole[CHUNK];
        for (int i = 0; i < CHUNK; i += LANES) *(ivec *)(whole + i) = (ivec)(*(const vec *)(x + i) * inverse + 0x1.8p23f) - 0x4b400000;
        for (int i = 0; i < CHUNK; i++) out->values[i] = whole[i];
        for (int group = 0; group < GROUPS; group++) {
            int32_t sum = 0;
            _Pragma("GCC unroll 1") for (int i = 0; i < GROUP; i++) sum += whole[group * GROUP + i];
            if (BASE) out->starts[group] = BASE * sum;
            if (SHIFTED) out->sums[group] = sum;
        }
        out->scale = largest / 127;
    }
}

static void round_row(const float *x, i64 inputs, void *rounded) {
    Rounded *out = rounded;
    for (; inputs >= RUN; inputs -= RUN, x += RUN, out += RUN / CHUNK) round_run(x, RUN / CHUNK, out);
    if (!inputs) return;
    float rest[RUN] = {0};
    round_run(memcpy(rest, x, inputs * sizeof(float)), CEIL(inputs, CHUNK), out);
}

// sums[row] += x[row] times one group. `codes` is a chunk of the panel or, if `unpacked`, its operands.
INLINE void multiply_group(const int rows, const int unpacked, const uvec *codes, const int group, const vec scales[2],
                           const vec offsets[2], const Rounded *const *x, i64 chunk, vec sums[ROWS][2]) {
    const int end = (group + 1) * GROUP / 4;
    ivec dots[ROWS][2], partial[ROWS][2];
    UNROLL for (int row = 0; row < rows; row++) dots[row][0] = dots[row][1] = (BASE ? x[row][chunk].starts[group] : 0) - (ivec){0};
    UNROLL for (int quad = group * GROUP / 4; quad < end; quad++) {
        uvec weights[2];
        UNROLL for (int half = 0; half < 2; half++)
            weights[half] = unpacked ? codes[2 * quad + half] : operand(read_quad(codes + half * BITS, quad));
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int half = 0; half < 2; half++) {
                if (quad % MIN(QUADS_AT_ONCE, GROUP / 4) == 0) partial[row][half] = begin(dots[row][half]);
                partial[row][half] = dot(partial[row][half], weights[half], x[row][chunk].values, quad);
                if ((quad + 1) % MIN(QUADS_AT_ONCE, GROUP / 4) == 0) dots[row][half] = settle(dots[row][half], partial[row][half]);
            }
    }
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int half = 0; half < 2; half++) {
            sums[row][half] += to_float((uvec)dots[row][half]) * scales[half];
            if (SHIFTED) sums[row][half] -= offsets[half] * x[row][chunk].sums[group];
        }
}

// Multiply one slab, whose first chunk is `first`. Meanwhile, prefetch addresses `ahead.pace` bytes apart.
INLINE void multiply_tile(const int rows, const int unpacked, const uvec *codes, const Factors *factors, i64 first,
                          i64 chunks, const void *const *rounded, vec (*restrict sums)[2], Ahead *ahead) {
    const Rounded *x[ROWS];
    UNROLL for (int row = 0; row < rows; row++) x[row] = (const Rounded *)rounded[row] + first;
    for (i64 start = 0; start < chunks; start += RUN / CHUNK) {
        vec run[ROWS][2] = {0};
        for (i64 chunk = start, end = MIN(chunks, start + RUN / CHUNK); chunk < end; chunk++) {
            UNROLL for (int line = 0; line < CEIL(CHUNK_LINES, 1 + unpacked); line++, ahead->start += ahead->pace)
                __builtin_prefetch(ahead->start, 0, 2);  // L2 can have more lines in flight than L1.
            UNROLL for (int group = 0; group < GROUPS; group++) {
                i64 place = chunk * GROUPS + group;
                multiply_group(rows, unpacked, codes + chunk * 2 * (unpacked ? QUADS : BITS), group,
                               factors->scales[place], factors->offsets[SHIFTED * place], x, chunk, run);
            }
        }
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int half = 0; half < 2; half++) sums[row][half] += run[row][half] * x[row][start].scale;
    }
}

#define FOR_ROWS(count, unpacked, ...) \
    UNROLL for (int n = unpacked ? ROWS / 2 : 1; n <= ROWS; n++) if (count == n) multiply_tile(n, unpacked, __VA_ARGS__)

static void multiply(const void *panel, i64 inputs, const void *const *x, i64 rows, vec (*sums)[2]) {
    _Alignas(64) Factors factors;
    _Alignas(64) uvec operands[SLAB / CHUNK][QUADS][2];
    i64 tiles = CEIL(rows, ROWS), pace = tiles == 1 ? 64 : 128 / tiles + 1;
    memset(sums, 0, rows * sizeof(*sums));
    for (i64 first = 0; first < inputs; first += SLAB) {
        const uvec *slab = (const uvec *)panel + words_for(first);
        const uvec *codes = read_headers(slab, MIN(SLAB, inputs - first), &factors);
        i64 chunks = CEIL(MIN(SLAB, inputs - first), CHUNK);
        Ahead ahead = {(const char *)slab + (tiles == 1 ? LEAD : 2 * panel_bytes(SLAB)), pace};
        if (tiles == 1) {
            FOR_ROWS(rows, 0, codes, &factors, first / CHUNK, chunks, x, sums, &ahead);
            continue;
        }
        // Several tiles share the work of unpacking.
        for (i64 chunk = 0; chunk < chunks; chunk++)
            UNROLL for (int quad = 0; quad < QUADS; quad++)
                UNROLL for (int half = 0; half < 2; half++)
                    operands[chunk][quad][half] = operand(read_quad(codes + (2 * chunk + half) * BITS, quad));
        for (i64 row = 0, left = tiles, count; left; left--, row += count) {
            count = CEIL(rows - row, left);
            FOR_ROWS(count, 1, operands[0][0], &factors, first / CHUNK, chunks, x + row, sums + row, &ahead);
        }
    }
}

static void widen(const void *panel, i64 inputs, vec (*wide)[2]) {
    Factors factors;
    for (i64 first = 0; first < inputs; first += SLAB) {
        const uvec *codes = read_headers((const uvec *)panel + words_for(first), MIN(SLAB, inputs - first), &factors);
        for (i64 start = 0; start < MIN(SLAB, inputs - first); start += CHUNK)
            for (int half = 0; half < 2; half++, codes += BITS)
                UNROLL for (int quad = 0; quad < QUADS; quad++) {
                    uvec levels = operand(read_quad(codes, quad)) ^ SIGNED * 0x80808080u;
                    i64 k = start + 4 * quad;
                    vec offset = SHIFTED ? factors.offsets[k / GROUP][half] : splat(0);
                    for (int i = 0; i < 4; i++, levels >>= 8)
                        wide[first + k + i][half] = to_float((levels & 255) + LEAST) * factors.scales[k / GROUP][half] - offset;
                }
    }
}

const Codec codec = {panel_bytes, pack, widen, rounded_bytes, round_row, multiply};
