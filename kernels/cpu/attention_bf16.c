// Attention whose two matmuls multiply bf16 numbers and sum in float32. Both work on tiles of 16 by 16 words, where a
// word is a sum or a pair of factors. Scores are [key][query row], so the softmax needs no sum across lanes.
#include "amx.h"
#include "attention.h"

#if BF16_DOT
#define BLOCK 128  // The keys in one step of the running softmax.
#define SPAN 32    // The bf16 numbers in a vector, and so the products that one tile adds to each sum.

typedef struct { _Alignas(64) vec rows[LANES]; } Tile;

// One tile of sums or two side by side. Each is `left` times its own part of `right`, and all those are `spans` tiles
// long. A tile of `left` is [row][pair], and one of `right` is [pair][column].
typedef struct { Tile *sums[2]; const Tile *left, *right; i64 spans; int add; } Product;

// Walks through the cache rows of the next block, a few lines for each tile that is multiplied.
typedef struct { const char *const *row, *const *end; i64 at, bytes, pace; } Prefetch;

INLINE void prefetch(Prefetch *next) {
    for (i64 line = 0; line < next->pace && next->row < next->end; line++) {
        __builtin_prefetch(*next->row + next->at);
        if ((next->at += 64) >= next->bytes) next->at = 0, next->row++;
    }
}

// With one tile of sums, each pair is used once. Compilers do not fold its broadcast into the instruction.
INLINE vec add_pair(const int wide, vec sum, const float *pair, vec pairs) {
    if (wide == 2) return dot_pairs(sum, (uvec)pairs, (uvec)_mm512_set1_ps(*pair));
    __asm__("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(pairs), "m"(*pair));
    return sum;
}

INLINE void multiply_by(const int wide, Product product, Prefetch *next) {
    const int tall = LANES / wide;
    for (int top = 0; top < LANES; top += tall) {
        vec sums[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) sums[i] = product.add ? product.sums[i % wide]->rows[top + i / wide] : splat(0);
        for (i64 span = 0; span < product.spans; span++) {
            const float *left = (const float *)(product.left[span].rows + top);
            const vec *right[2] = {product.right[span].rows, product.right[product.spans + span].rows};
            prefetch(next);
#pragma GCC unroll 16
            for (int pair = 0; pair < LANES; pair++)
#pragma GCC unroll 16
                for (int i = 0; i < LANES; i++)
                    sums[i] = add_pair(wide, sums[i], left + i / wide * LANES + pair, right[i % wide][pair]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) product.sums[i % wide]->rows[top + i / wide] = sums[i];
    }
}

#if AMX
static void multiply_tiles(Product product, Prefetch *restrict next) {
    Tile *first = product.sums[0], *second = product.sums[1];
    if (product.add) AMX_LOAD(0, first, sizeof(vec));
    else AMX_ZERO(0);
    if (product.add && second) AMX_LOAD(1, second, sizeof(vec));
    else AMX_ZERO(1);
    for (i64 span = 0; span < product.spans; span++) {
        prefetch(next);
        AMX_LOAD(4, product.left + span, sizeof(vec));
        AMX_LOAD(6, product.right + span, sizeof(vec));
        AMX_DOT_PAIRS(0, 4, 6);
        if (!second) continue;
        prefetch(next);
        AMX_LOAD(7, product.right + product.spans + span, sizeof(vec));
        AMX_DOT_PAIRS(1, 4, 7);
    }
    AMX_STORE(0, first, sizeof(vec));
    if (second) AMX_STORE(1, second, sizeof(vec));
}
#endif

// Each sum takes its products in the same order, whether there is one tile of sums or two.
static void multiply(Product product, Prefetch *restrict next) {
#if AMX
    if (amx_permitted()) return multiply_tiles(product, next);
#endif
    if (product.sums[1]) multiply_by(2, product, next);
    else multiply_by(1, product, next);
}

INLINE void transpose(const vec from[LANES], vec to[LANES]) {
    const __m512i zip = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    vec rows[5][LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) rows[0][i] = from[i];
#pragma GCC unroll 64
    for (int step = 0; step < 4 * LANES; step++) {
        int round = step / LANES, i = step % LANES;
        __m512i lanes = _mm512_add_epi32(zip, _mm512_set1_epi32(i % 2 * 8));
        rows[round + 1][i] = _mm512_permutex2var_ps(rows[round][i / 2], lanes, rows[round][i / 2 + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) to[i] = rows[4][i];
}

// 2^x to about one part in 10^7. It takes half the instructions of `exponential`.
INLINE vec power_of_two(vec x) {
    vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(1 + f * (0.69315136f + f * (0.24016415f + f * (0.05580045f + f * (0.00901669f + f * 0.00186718f)))), x);
}

// Return the nearest bf16 numbers as pairs, and leave behind what they miss.
INLINE vec take_pairs(vec *even, vec *odd) {
    vec low = rounded(*even), high = rounded(*odd);
    *even -= low, *odd -= high;
    return (vec)((uvec)low >> 16 | (uvec)high);
}

// Load the bf16 numbers from `at` on, with zeros from `end` on.
INLINE __m512i load_span(const char *row, i64 at, i64 end) {
    if (__builtin_expect(end - at >= SPAN, 1)) return _mm512_loadu_si512(row + 2 * at);
    return _mm512_maskz_loadu_epi16((1u << (end - at)) - 1, row + 2 * at);
}

// The running softmax of 16 query rows, in base 2.
typedef struct { ivec visible; vec peak, mass; } Softmax;

// One task's state. A panel is 16 query rows.
typedef struct {
    const Job *job;
    i64 panels, key_spans, value_spans;
    Tile *queries;  // [term][panel][key span]
    Tile *scores;   // [panel][BLOCK / LANES]
    Tile *shares;   // The probabilities: [panel][term][BLOCK / SPAN]
    Tile *values;   // [panel][2 * value span]
    Softmax *softmax;
} State;

// A block's rows in bf16, and the panels that see any of it. The last row is repeated to fill the last span.
typedef struct { const char *const *rows; i64 first, count, spans, first_panel, end_panel; Prefetch next; } Block;

static void pack_queries(const State *state, Rows rows) {
    const Job *job = state->job;
    _Alignas(64) float query[LANES][state->key_spans * SPAN];
    memset(query, 0, sizeof(query));
    for (i64 p = 0; p < state->panels; p++) {
        state->softmax[p].peak = splat(LOW), state->softmax[p].mass = splat(0);
        for (int lane = 0; lane < LANES; lane++) {
            Query own = query_of(job, rows, MIN(p * LANES + lane, rows.rows - 1), 0);
            gather(job->parts, 2, own.token, own.head, job->scale * M_LOG2E, query[lane]);
            state->softmax[p].visible[lane] = own.visible;
        }
        for (i64 span = 0; span < state->key_spans; span++) {
            vec elements[SPAN];
            for (int half = 0; half < 2; half++) {
                vec *own = elements + half * LANES;
                for (int lane = 0; lane < LANES; lane++) own[lane] = ((vec *)query[lane])[2 * span + half];
                transpose(own, own);
            }
            for (i64 term = 0; term < job->terms; term++) {
                Tile *tile = state->queries + (term * state->panels + p) * state->key_spans + span;
                for (int pair = 0; pair < LANES; pair++) tile->rows[pair] = take_pairs(elements + 2 * pair, elements + 2 * pair + 1);
            }
        }
    }
}

static void score(const State *state, Block *block) {
    const Job *job = state->job;
    i64 spans = state->key_spans, end = job->width, start = end - job->parts[0].width - job->parts[1].width;
    Tile keys[spans];
    for (i64 group = 0; group < 2 * block->spans; group++) {
        for (int key = 0; key < LANES; key++) {
            const char *row = block->rows[group * LANES + key];
            for (i64 span = 0; span < spans; span++) keys[span].rows[key] = (vec)load_span(row, start + span * SPAN, end);
        }
        for (i64 p = block->first_panel; p < block->end_panel; p += 2)
            for (i64 term = 0; term < job->terms; term++) {
                const Tile *queries = state->queries + (term * state->panels + p) * spans;
                Tile *own = state->scores + p * (BLOCK / LANES) + group;
                Tile *second = p + 1 < block->end_panel ? own + BLOCK / LANES : NULL;
                multiply((Product){{own, second}, keys, queries, spans, term}, &block->next);
            }
    }
}

// Turn one panel's scores into probabilities, and rescale the values of the rows whose peak has risen.
INLINE void weigh(const int terms, const State *state, const Block *block, i64 p) {
    Softmax *softmax = state->softmax + p;
    vec *scores = (vec *)(state->scores + p * (BLOCK / LANES));
    uint32_t window = state->job->window;
    i64 keys = block->spans * SPAN;
    ivec left = softmax->visible - (int)block->first;
    if (block->count < keys || left[0] < keys || left[LANES - 1] > window)
        for (int key = 0; key < keys; key++) {
            uvec age = (uvec)(left - (key + 1));  // A key from the future wraps round.
            scores[key] = choose(age < (key < block->count ? window : 0), scores[key], splat(-INFINITY));
        }

    vec top = softmax->peak, mass = splat(0);
    for (i64 key = 0; key < keys; key += 2) top = _mm512_max_ps(top, _mm512_max_ps(scores[key], scores[key + 1]));
    for (i64 span = 0; span < block->spans; span++) {
        vec pairs[2][LANES];
        for (int pair = 0; pair < LANES; pair++, scores += 2) {
            vec even = power_of_two(scores[0] - top), odd = power_of_two(scores[1] - top);
            mass += terms == 1 ? rounded(even) + rounded(odd) : even + odd;  // The shares that are used add up to one.
            for (int term = 0; term < terms; term++) pairs[term][pair] = take_pairs(&even, &odd);
        }
        for (int term = 0; term < terms; term++) transpose(pairs[term], state->shares[(p * terms + term) * (BLOCK / SPAN) + span].rows);
    }
    vec shrink = power_of_two(softmax->peak - top);
    softmax->peak = top, softmax->mass = softmax->mass * shrink + mass;

    i64 tiles = 2 * state->value_spans;
    Tile *values = state->values + p * tiles;
    for (unsigned risen = _mm512_cmpneq_ps_mask(shrink, splat(1)); risen; risen &= risen - 1)
        for (i64 tile = 0, row = __builtin_ctz(risen); tile < tiles; tile++) values[tile].rows[row] *= shrink[row];
}

static void mix(const State *state, Block *block) {
    const Job *job = state->job;
    const __m512i zip = (__m512i)((ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (SPAN << 16));
    const char *const *rows = block->rows;
    i64 spans = block->spans, end = job->value_width;
    Tile values[2 * BLOCK / SPAN];  // Each word has one column of two keys.
    for (i64 column = 0; column < state->value_spans; column++) {
        for (i64 pair = 0; pair < spans * LANES; pair++) {
            __m512i even = load_span(rows[2 * pair], column * SPAN, end), odd = load_span(rows[2 * pair + 1], column * SPAN, end);
            for (int half = 0; half < 2; half++) {
                __m512i lanes = _mm512_add_epi16(zip, _mm512_set1_epi16(half * LANES));
                ((vec *)(values + half * spans))[pair] = (vec)_mm512_permutex2var_epi16(even, lanes, odd);
            }
        }
        for (i64 p = block->first_panel; p < block->end_panel; p++)
            for (i64 term = 0; term < job->terms; term++) {
                const Tile *shares = state->shares + (p * job->terms + term) * (BLOCK / SPAN);
                Tile *own = state->values + 2 * (p * state->value_spans + column);
                multiply((Product){{own, own + 1}, shares, values, spans, 1}, &block->next);
            }
    }
}

// Round float32 numbers to bf16, and return the end of the result.
INLINE char *narrow(const float *values, i64 count, char *row) {
    for (i64 at = 0; at < count; at += LANES) {
        __mmask16 inside = (1 << MIN(LANES, count - at)) - 1;
        _mm256_mask_storeu_epi16(row + 2 * at, inside, (__m256i)_mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(inside, values + at)));
    }
    return row + 2 * count;
}

// Write a key's row in bf16, where it is expanded or in FP8.
INLINE void convert_row(const Job *job, Rows rows, i64 key, char *row) {
    if (job->cache) {
        float wide[job->width];
        widen_row(job, rows, key, wide);
        narrow(wide, job->width, row);
        return;
    }
    for (const Part *part = job->expanded; part < job->expanded + 3; part++)
        row = narrow(head_of(part, job->page_starts[rows.sequence] + key, rows.group), part->width, row);
}

// Prepare to fetch the keys from `first` up to `end`, in the time that so many tiles take. `rows` has room for two each.
static Prefetch plan_prefetch(const Job *job, Rows own, i64 first, i64 end, i64 tiles, const char **rows) {
    i64 count = 0, bytes = job->cache ? job->group_bytes : job->value_width * sizeof(float);
    for (i64 key = first; key < end; key++) {
        if (job->cache) rows[count++] = row_of(job, own.sequence, key) + own.group * job->group_bytes;
        else for (int part = 0; part < 2; part++)
            rows[count++] = (const char *)head_of(job->expanded + part, job->page_starts[own.sequence] + key, own.group);
    }
    return (Prefetch){rows, rows + count, 0, bytes, CEIL(count * CEIL(bytes, 64), tiles)};
}

static void attend_to_block(const State *state, Rows rows, i64 first, i64 end) {
    const Job *job = state->job;
    const char *addresses[BLOCK], *upcoming[2 * BLOCK];
    i64 count = MIN(BLOCK, end - first);
    Block block = {addresses, first, count, CEIL(count, SPAN), 0, state->panels};
    while (state->softmax[block.first_panel].visible[LANES - 1] <= first) block.first_panel++;
    while (block.end_panel && state->softmax[block.end_panel - 1].visible[0] - job->window >= first + count) block.end_panel--;
    if (block.first_panel >= block.end_panel) return;

    _Alignas(64) char converted[job->type == BF16 ? 1 : count][2 * job->width];
    for (i64 key = 0; key < count; key++) {
        if (job->type == BF16) addresses[key] = row_of(job, rows.sequence, first + key) + rows.group * job->group_bytes;
        else convert_row(job, rows, first + key, converted[key]), addresses[key] = converted[key];
    }
    for (i64 key = count; key % SPAN; key++) addresses[key] = addresses[count - 1];
    i64 tiles = (block.end_panel - block.first_panel) * job->terms * (state->key_spans + state->value_spans) * BLOCK / LANES;
    block.next = plan_prefetch(job, rows, first + BLOCK, MIN(first + 2 * BLOCK, end), tiles, upcoming);

    score(state, &block);
    for (i64 p = block.first_panel; p < block.end_panel; p++) job->terms == 1 ? weigh(1, state, &block, p) : weigh(2, state, &block, p);
    mix(state, &block);
}

void attend_bf16(const Job *job, Rows rows, i64 split, i64 first, i64 end) {
    i64 panels = CEIL(rows.rows, LANES), value_spans = CEIL(job->value_width, SPAN);
    i64 key_spans = CEIL(job->parts[0].width + job->parts[1].width, SPAN);
    Tile queries[job->terms * panels * key_spans], values[panels][2 * value_spans];
    Tile scores[BLOCK / LANES * panels], shares[panels * job->terms * BLOCK / SPAN];
    Softmax softmax[panels];
    State state = {job, panels, key_spans, value_spans, queries, scores, shares, values[0], softmax};
    memset(values, 0, sizeof(values));
    pack_queries(&state, rows);

    first += MAX(0, softmax[0].visible[0] - job->window - first) / BLOCK * BLOCK;
#if AMX
    if (amx_permitted()) amx_configure(sizeof(vec));
#endif
    for (; first < end; first += BLOCK) attend_to_block(&state, rows, first, end);
#if AMX
    if (amx_permitted()) amx_release();
#endif

    for (i64 row = 0; row < rows.rows; row++) {
        i64 p = row / LANES, lane = row % LANES, target = query_of(job, rows, row, split).target;
        float sum = softmax[p].mass[lane], inverse = sum == 0 ? 0 : 1 / sum;
        job->lse[target] = softmax[p].peak[lane] * M_LN2 + logf(sum);
        for (i64 at = 0; at < job->value_width; at += LANES) {
            __mmask16 inside = (1 << MIN(LANES, job->value_width - at)) - 1;
            _mm512_mask_storeu_ps(job->out + target * job->value_width + at, inside, values[p][at / LANES].rows[lane] * inverse);
        }
    }
}
#endif
