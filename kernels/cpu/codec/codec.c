// Matmuls for one quantized format. Activations are quantized to 8 bits, and each group's dot product is an integer.
#include "dot.h"
#include "pack.h"

// Inputs that share an activation's scale. 8-bit weights get shorter runs, to match their precision.
#define RUN (BLOCK % 128 == 0 && BITS < 8 ? 128 : CHUNK)
#define GROUPS (CHUNK / GROUP)    // The groups in a chunk.
#define ROWS (TILE == 8 ? 6 : 4)  // The rows of a tile. Each takes four registers.
#define CHUNK_LINES (int)CEIL(words_for(SLAB) * sizeof(uvec), SLAB / CHUNK * 64)  // With its share of the headers.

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

// The weights to prefetch: addresses `pace` bytes apart.
typedef struct { const char *next; i64 pace, locality; } Prefetch;

// Prefetch a quad's share of a chunk. Tiles that share a slab share its lines too. Memory is a tenth faster when the
// requests come in order and evenly, so the empty statement stops the compiler from gathering them.
INLINE void prefetch(Prefetch *ahead, const int unpacked, const int quad) {
    const int lines = CEIL(CHUNK_LINES, 1 + unpacked), count = (quad + 1) * lines / QUADS - quad * lines / QUADS;
#define FETCH(locality) UNROLL for (int line = 0; line < count; line++, ahead->next += unpacked ? ahead->pace : 64) { \
        __builtin_prefetch(ahead->next, 0, locality); \
        __asm__ volatile("" : "+r"(ahead->next) : : "memory"); \
    }
    if (unpacked || ahead->locality == 2) FETCH(2)
    else if (ahead->locality == 3) FETCH(3)
    else FETCH(0)
    if (!unpacked) __asm__ volatile("" : "+r"(ahead->locality));
}

// sums[row] += x[row] times one group. `codes` is a chunk of the panel or, if `unpacked`, its operands.
INLINE void multiply_group(const int rows, const int unpacked, const uvec *codes, const int group, const vec scales[2],
                           const vec offsets[2], const Rounded *const *x, i64 chunk, vec sums[ROWS][2], Prefetch *ahead) {
    const int end = (group + 1) * GROUP / 4;
    ivec dots[ROWS][2], partial[ROWS][2];
    UNROLL for (int row = 0; row < rows; row++) dots[row][0] = dots[row][1] = (BASE ? x[row][chunk].starts[group] : 0) - (ivec){0};
    UNROLL for (int quad = group * GROUP / 4; quad < end; quad++) {
        prefetch(ahead, unpacked, quad);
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

// One slab of a panel, whose first chunk is `first`.
typedef struct {
    const uvec *codes;
    i64 first, chunks;
    Prefetch ahead;
    _Alignas(64) Factors factors;
    _Alignas(64) uvec operands[SLAB / CHUNK][QUADS][2];
} Slab;

INLINE void multiply_tile(const int rows, const int unpacked, const Slab *slab, const void *const *rounded, vec (*sums)[2]) {
    const uvec *codes = unpacked ? slab->operands[0][0] : slab->codes;
    Prefetch ahead = slab->ahead;
    const Rounded *x[ROWS];
    UNROLL for (int row = 0; row < rows; row++) x[row] = (const Rounded *)rounded[row] + slab->first;
    for (i64 start = 0; start < slab->chunks; start += RUN / CHUNK) {
        vec run[ROWS][2] = {0};
        i64 chunk = start, end = MIN(slab->chunks, start + RUN / CHUNK);
        _Pragma("GCC unroll 1") do {
            UNROLL for (int group = 0; group < GROUPS; group++) {
                i64 place = chunk * GROUPS + group;
                multiply_group(rows, unpacked, codes + chunk * 2 * (unpacked ? QUADS : BITS), group,
                               slab->factors.scales[place], slab->factors.offsets[SHIFTED * place], x, chunk, run, &ahead);
            }
        } while (++chunk < end);
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int half = 0; half < 2; half++) sums[row][half] += run[row][half] * x[row][start].scale;
    }
}

// Each tile is a function of its own. In one large function, the compiler spills their sums to the stack.
#define DEFINE_TILE(name, rows, unpacked) \
    static __attribute__((noinline)) void name##rows(const Slab *slab, const void *const *x, vec (*sums)[2]) { \
        multiply_tile(MIN(rows, ROWS), unpacked, slab, x, sums); \
    }
#define DEFINE_TILES(rows) DEFINE_TILE(packed, rows, 0) DEFINE_TILE(unpacked, rows, 1)
DEFINE_TILE(packed, 1, 0) DEFINE_TILES(2) DEFINE_TILES(3) DEFINE_TILES(4) DEFINE_TILES(5) DEFINE_TILES(6)
typedef void (*Tile)(const Slab *slab, const void *const *x, vec (*sums)[2]);
static const Tile packed_tiles[] = {NULL, packed1, packed2, packed3, packed4, packed5, packed6};
static const Tile unpacked_tiles[] = {NULL, NULL, unpacked2, unpacked3, unpacked4, unpacked5, unpacked6};

#include "amx_tile.h"

// Several tiles share the work of unpacking, and of prefetching.
static void multiply_shared(Slab *slab, const void *const *x, i64 rows, vec (*sums)[2], const Tuning *tuning) {
    for (i64 chunk = 0; chunk < slab->chunks; chunk++)
        UNROLL for (int quad = 0; quad < QUADS; quad++)
            UNROLL for (int half = 0; half < 2; half++)
                slab->operands[chunk][quad][half] = operand(read_quad(slab->codes + (2 * chunk + half) * BITS, quad));
    if (multiply_amx(slab, x, rows, sums, tuning)) return;
    int most = MIN(ROWS, tuning->tile_rows), tiles = CEIL((int)rows, most), least = (int)rows / tiles, longer = (int)rows % tiles;
    slab->ahead.pace = CEIL(128, tiles);
    for (int tile = 0, row = 0, count; tile < tiles; tile++, row += count) {
        count = least + (tile < longer);
        unpacked_tiles[count](slab, x + row, sums + row);
        slab->ahead.next += CEIL((int)panel_bytes(SLAB), tiles);
    }
}

static void multiply(const void *panel, i64 inputs, const void *const *x, i64 rows, vec (*sums)[2], const Tuning *tuning) {
    Slab slab;
    memset(sums, 0, rows * sizeof(*sums));
    for (i64 first = 0; first < inputs; first += SLAB) {
        const uvec *start = (const uvec *)panel + words_for(first);
        slab.codes = read_headers(start, MIN(SLAB, inputs - first), &slab.factors);
        slab.first = first / CHUNK, slab.chunks = CEIL(MIN(SLAB, inputs - first), CHUNK);
        slab.ahead = (Prefetch){(const char *)start + tuning->lead, .locality = tuning->locality};
        if (rows <= ROWS) packed_tiles[rows](&slab, x, sums);
        else multiply_shared(&slab, x, rows, sums, tuning);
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
