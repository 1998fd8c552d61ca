// Attention whose two matmuls multiply bf16 numbers and sum in float32. Both work on tiles of 16 by 16 words, where a
// word is a sum or a pair of factors. Scores are [query row][key], so a decode with few rows does little work, and
// still sums as a prefill does.
#include "amx.h"
#include "attention.h"

#if BF16_DOT
#define BLOCK 128  // The keys in one step of the running softmax.
#define ABREAST 4  // The cache rows that are prefetched side by side.
#define SPAN 32    // The bf16 numbers in a vector, and so the products that one tile adds to each sum.

typedef struct { _Alignas(64) vec rows[LANES]; } Tile;

// Two tiles of sums side by side, of which the first `rows` rows are wanted. Each is `left` times its own part of `right`,
// and all those are `spans` tiles long. A tile of `left` is [row][pair], and one of `right` is [pair][column].
typedef struct { Tile *sums; const Tile *left, *right; i64 spans, rows; int add; } Product;

// Walks through the cache rows of the next block, a few lines for each tile that is multiplied.
typedef struct { const char *const *row, *const *end; i64 at, bytes, pace; } Prefetch;

INLINE void prefetch(Prefetch *next) {
    for (i64 line = 0; line < next->pace && next->row < next->end; line += ABREAST) {
        for (int row = 0; row < ABREAST; row++) __builtin_prefetch(next->row[row] + next->at);
        if ((next->at += 64) >= next->bytes) next->at = 0, next->row += ABREAST;
    }
}

INLINE void multiply_rows(const int tall, int top, Product product, Prefetch *next) {
    vec sums[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < 2 * tall; i++) sums[i] = product.add ? product.sums[i % 2].rows[top + i / 2] : splat(0);
    for (i64 span = 0; span < product.spans; span++) {
        const float *left = (const float *)(product.left[span].rows + top);
        const vec *right[2] = {product.right[span].rows, product.right[product.spans + span].rows};
        prefetch(next);
#pragma GCC unroll 16
        for (int pair = 0; pair < LANES; pair++)
#pragma GCC unroll 16
            for (int i = 0; i < 2 * tall; i++)
                sums[i] = dot_pairs(sums[i], (uvec)right[i % 2][pair], (uvec)_mm512_set1_ps(left[i / 2 * LANES + pair]));
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * tall; i++) product.sums[i % 2].rows[top + i / 2] = sums[i];
}

#if AMX
static void multiply_tiles(Product product, Prefetch *restrict next) {
    if (product.add) {
        AMX_LOAD(0, product.sums, sizeof(vec));
        AMX_LOAD(1, product.sums + 1, sizeof(vec));
    } else {
        AMX_ZERO(0);
        AMX_ZERO(1);
    }
    for (i64 span = 0; span < product.spans; span++) {
        prefetch(next);
        AMX_LOAD(4, product.left + span, sizeof(vec));
        AMX_LOAD(6, product.right + span, sizeof(vec));
        AMX_DOT_PAIRS(0, 4, 6);
        if (product.rows > LANES / 2) prefetch(next);
        AMX_LOAD(7, product.right + product.spans + span, sizeof(vec));
        AMX_DOT_PAIRS(1, 4, 7);
    }
    AMX_STORE(0, product.sums, sizeof(vec));
    AMX_STORE(1, product.sums + 1, sizeof(vec));
}
#endif

// Each sum takes its products in the same order, however many rows there are.
static void multiply(Product product, Prefetch *restrict next) {
#if AMX
    if (amx_permitted()) return multiply_tiles(product, next);
#endif
    for (int top = 0; top < product.rows; top += 8) {
        if (product.rows - top > 4) multiply_rows(8, top, product, next);
        else if (product.rows - top > 2) multiply_rows(4, top, product, next);
        else if (product.rows - top > 1) multiply_rows(2, top, product, next);
        else multiply_rows(1, top, product, next);
    }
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

// Return the nearest bf16 numbers to a span's two halves, and leave behind what they miss.
INLINE vec take_span(vec halves[2]) {
    vec low = rounded(halves[0]), high = rounded(halves[1]);
    halves[0] -= low, halves[1] -= high;
    return (vec)_mm512_cvtne2ps_pbh(high, low);
}

// Load the bf16 numbers from `at` on, with zeros from `end` on.
INLINE __m512i load_span(const char *row, i64 at, i64 end) {
    if (__builtin_expect(end - at >= SPAN, 1)) return _mm512_loadu_si512(row + 2 * at);
    return _mm512_maskz_loadu_epi16((1u << (end - at)) - 1, row + 2 * at);
}

// One query row's running softmax, in base 2. Each lane has the mass of every 16th key.
typedef struct { vec mass; float peak; Query query; } Softmax;

// One group's state in a task. A panel is 16 query rows.
typedef struct {
    const Job *job;
    i64 rows, panels, key_spans, value_spans;
    Tile *queries;  // [term][panel][key span]
    Tile *scores;   // [panel][BLOCK / LANES]
    Tile *shares;   // The probabilities: [panel][term][BLOCK / SPAN]
    Tile *values;   // [panel][2 * value span]
    Softmax *softmax;
} State;

// A block's rows in bf16, and the panels that see any of it. The last row is repeated to fill the last span.
typedef struct { const char *const *rows; i64 first, spans, first_panel, end_panel; Prefetch next; } Block;

INLINE i64 rows_in(const State *state, i64 panel) { return MIN(LANES, state->rows - panel * LANES); }

static void pack_queries(const State *state, Rows rows) {
    const Job *job = state->job;
    vec query[state->key_spans][2];
    memset(query, 0, sizeof(query));
    for (i64 row = 0; row < rows.rows; row++) {
        Query own = state->softmax[row].query = query_of(job, rows, row);
        gather(job->parts, 2, own.token, own.head, job->scale * M_LOG2E, (float *)query);
        for (i64 term = 0; term < job->terms; term++)
            for (i64 span = 0; span < state->key_spans; span++)
                state->queries[(term * state->panels + row / LANES) * state->key_spans + span].rows[row % LANES] = take_span(query[span]);
    }
}

static void score(const State *state, Block *block) {
    const Job *job = state->job;
    i64 spans = state->key_spans, end = job->width, start = end - job->parts[0].width - job->parts[1].width;
    Tile keys[2][spans];
    for (i64 group = 0; group < 2 * block->spans; group += 2) {
        for (int half = 0; half < 2; half++)
            for (i64 span = 0; span < spans; span++) {
                vec own[LANES];
#pragma GCC unroll 16
                for (int key = 0; key < LANES; key++) own[key] = (vec)load_span(block->rows[(group + half) * LANES + key], start + span * SPAN, end);
                transpose(own, keys[half][span].rows);
            }
        for (i64 p = block->first_panel; p < block->end_panel; p++)
            for (i64 term = 0; term < job->terms; term++) {
                const Tile *queries = state->queries + (term * state->panels + p) * spans;
                Tile *own = state->scores + p * (BLOCK / LANES) + group;
                multiply((Product){own, queries, keys[0], spans, rows_in(state, p), term}, &block->next);
            }
    }
}

// Turn one row's scores into probabilities, and rescale its values if its peak has risen.
INLINE void weigh(const int terms, const State *state, const Block *block, i64 p, i64 row) {
    Softmax *softmax = state->softmax + p * LANES + row;
    Tile *scores = state->scores + p * (BLOCK / LANES);
    int oldest = softmax->query.oldest - block->first, visible = softmax->query.visible - block->first;
    vec highest = splat(softmax->peak), mass = splat(0);
    for (int group = 0; group < 2 * block->spans; group++) {
        vec *own = scores[group].rows + row;
        ivec keys = (ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + group * LANES;
        if (oldest > 0 || visible < BLOCK) *own = choose((keys >= oldest) & (keys < visible), *own, splat(-INFINITY));
        highest = _mm512_max_ps(highest, *own);
    }

    float top = _mm512_reduce_max_ps(highest);
    for (i64 span = 0; span < block->spans; span++) {
        vec halves[2] = {power_of_two(scores[2 * span].rows[row] - top), power_of_two(scores[2 * span + 1].rows[row] - top)};
        mass += terms == 1 ? rounded(halves[0]) + rounded(halves[1]) : halves[0] + halves[1];  // The shares that are used add up to one.
        for (int term = 0; term < terms; term++) state->shares[(p * terms + term) * (BLOCK / SPAN) + span].rows[row] = take_span(halves);
    }
    vec shrink = power_of_two(splat(softmax->peak - top));
    i64 tiles = 2 * state->value_spans;
    if (top > softmax->peak && softmax->peak > LOW)
        for (i64 tile = 0; tile < tiles; tile++) state->values[p * tiles + tile].rows[row] *= shrink;
    softmax->peak = top, softmax->mass = softmax->mass * shrink + mass;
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
                multiply((Product){own, shares, values, spans, rows_in(state, p), 1}, &block->next);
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
    i64 count = 0, bytes = job->cache ? (own.more + 1) * job->group_bytes : job->value_width * sizeof(float);
    for (i64 key = first; key < end; key++) {
        if (job->cache) rows[count++] = row_of(job, own.sequence, key) + own.group * job->group_bytes;
        else for (int part = 0; part < 2; part++)
            rows[count++] = (const char *)head_of(job->expanded + part, job->page_starts[own.sequence] + key, own.group);
    }
    for (; count % ABREAST; count++) rows[count] = rows[count - 1];
    return (Prefetch){rows, rows + count, 0, bytes, CEIL(count * CEIL(bytes, 64), tiles)};
}

// The groups have a state each, and see the same keys.
static void attend_to_block(const State *state, Rows rows, i64 first, i64 end) {
    const Job *job = state->job;
    const char *addresses[BLOCK], *upcoming[2 * BLOCK];
    i64 count = MIN(BLOCK, end - first);
    Block block = {addresses, first, CEIL(count, SPAN), 0, state->panels};
    while (state->softmax[MIN(block.first_panel * LANES + LANES, rows.rows) - 1].query.visible <= first) block.first_panel++;
    while (block.end_panel && state->softmax[(block.end_panel - 1) * LANES].query.oldest >= first + count) block.end_panel--;
    if (block.first_panel >= block.end_panel) return;

    i64 passes = CEIL(MIN(rows.rows, block.end_panel * LANES) - block.first_panel * LANES, LANES / 2);
    i64 tiles = (rows.more + 1) * passes * job->terms * (state->key_spans + state->value_spans) * BLOCK / SPAN;
    block.next = plan_prefetch(job, rows, first + BLOCK, MIN(first + 2 * BLOCK, end), tiles, upcoming);

    _Alignas(64) char converted[job->type == BF16 ? 1 : count][2 * job->width];
    for (i64 done = 0; done <= rows.more; done++, rows.group++, state++) {
        for (i64 key = 0; key < count; key++) {
            if (job->type != BF16) convert_row(job, rows, first + key, converted[key]), addresses[key] = converted[key];
            else if (done) addresses[key] += job->group_bytes;
            else addresses[key] = row_of(job, rows.sequence, first + key) + rows.group * job->group_bytes;
        }
        for (i64 key = count; key % SPAN; key++) addresses[key] = addresses[count - 1];
        score(state, &block);
        for (i64 p = block.first_panel; p < block.end_panel; p++)
            for (i64 row = 0; row < rows_in(state, p); row++) job->terms == 1 ? weigh(1, state, &block, p, row) : weigh(2, state, &block, p, row);
        mix(state, &block);
    }
}

// Submit each row's segment, unless `slot` is negative, and clear the row for the next.
static void start_segment(const State *state, i64 slot) {
    i64 tiles = 2 * state->value_spans;
    for (i64 row = 0; row < state->rows; row++) {
        Softmax *softmax = state->softmax + row;
        Tile *values = state->values + row / LANES * tiles;
        vec mixed[tiles];
        for (i64 tile = 0; tile < tiles; tile++) mixed[tile] = values[tile].rows[row % LANES], values[tile].rows[row % LANES] = splat(0);
        if (slot >= 0) submit(state->job, slot, softmax->query.target, (Sum){softmax->peak * M_LN2, across(softmax->mass)}, (float *)mixed);
        softmax->peak = LOW, softmax->mass = splat(0);
    }
}

void attend_bf16(const Job *job, Rows rows, i64 slot, i64 first, i64 end) {
    i64 groups = rows.more + 1, panels = CEIL(rows.rows, LANES), value_spans = CEIL(job->value_width, SPAN);
    i64 key_spans = CEIL(job->parts[0].width + job->parts[1].width, SPAN);
    Tile queries[groups][job->terms * panels * key_spans], values[groups][panels * 2 * value_spans];
    Tile scores[BLOCK / LANES * panels], shares[panels * job->terms * BLOCK / SPAN];
    Softmax softmax[groups][rows.rows];
    State states[groups];
    if (rows.more) {  // No block comes before the first to fetch it.
        const char *upcoming[BLOCK];
        Prefetch all = plan_prefetch(job, rows, first, MIN(first + BLOCK, end), 1, upcoming);
        prefetch(&all);
    }
    for (i64 group = 0; group < groups; group++) {
        states[group] = (State){job, rows.rows, panels, key_spans, value_spans, queries[group], scores, shares, values[group], softmax[group]};
        pack_queries(states + group, (Rows){rows.sequence, rows.group + group, rows.first, rows.rows});
        start_segment(states + group, -1);
    }
#if AMX
    if (amx_permitted()) amx_configure(sizeof(vec));
#endif
    for (; first < end; first += SEGMENT, slot++) {
        for (i64 block = first; block < MIN(end, first + SEGMENT); block += BLOCK) attend_to_block(states, rows, block, end);
        for (i64 group = 0; group < groups; group++) start_segment(states + group, slot);
    }
#if AMX
    if (amx_permitted()) amx_release();
#endif
}
#endif
