// Sparse attention's choice of rows. A token's heads lie across the lanes, so a key's score is one sum across them.
#include "bf16.h"
#include "cache.h"

#define SLAB 32      // Tokens whose scores are held at once.
#define SHARE 2048   // The keys in one task.
#define DIGIT 11     // Bits of a score that one pass of the search settles.

typedef struct {
    const float *query, *weights;
    i64 token_stride, head_stride, weight_stride, heads, latent, width, chosen, block;
    const char *cache;
    i64 type, page_size;
    const int32_t *lengths, *page_starts, *pages;
    i64 in_pairs;  // Whether the queries are rounded to bf16, and multiply the keys as they are stored.
    int32_t *slots;
    i64 first, longest;  // The slab's first token, and the most keys of any token.
    uint32_t *scores;    // [SLAB][longest], as integers of the same order.
} Choice;

INLINE i64 slot_of(const Choice *job, i64 token, uint32_t key) {
    uint32_t size = job->page_size;
    return (i64)job->pages[job->page_starts[token] + key / size] * size + key % size;
}

INLINE uint32_t ordered(float score) {
    uint32_t bits = as_bits(score);
    return bits >> 31 ? -bits : bits | 1u << 31;  // -0 and +0 map to the same integer.
}

// As `tile`, for a panel whose every two rows have become one of bf16 pairs, and for keys in bf16.
INLINE void tile_of_pairs(const float *const *keys, const uvec *panel, i64 pairs, vec sums[TILE][2], Ahead ahead) {
#if BF16_DOT
    for (i64 k = 0; k < pairs; k++) {
        __builtin_prefetch(ahead.start + 2 * k * ahead.pace);
#pragma GCC unroll 16
        for (int i = 0; i < 2 * TILE; i++)
            sums[i / 2][i % 2] = dot_pairs(sums[i / 2][i % 2], panel[2 * k + i % 2], (uvec)_mm512_set1_ps(keys[i / 2][k]));
    }
#endif
}

static void round_to_pairs(vec *panel, i64 pairs) {
#if BF16_DOT
    for (i64 k = 0; k < pairs; k++)
        for (int half = 0; half < 2; half++)
            panel[2 * k + half] = (vec)((uvec)rounded(panel[4 * k + half]) >> 16 | (uvec)rounded(panel[4 * k + 2 + half]));
#endif
}

static void score_task(const void *argument, i64 index) {
    const Choice *job = argument;
    i64 shares = CEIL(job->longest, SHARE), token = job->first + index / shares, length = job->lengths[token];
    i64 first = index % shares * SHARE, end = MIN(length, first + SHARE);
    if (length <= job->chosen * MAX(job->block, 1) || first >= end) return;

    i64 panels = CEIL(job->heads, PANEL), width = job->width, bytes = group_bytes(job->type, width);
    _Alignas(64) float query[panels][width][PANEL], weights[panels * PANEL], keys[TILE][width];
    memset(query, 0, sizeof(query)), memset(weights, 0, sizeof(weights));
    for (i64 head = 0; head < job->heads; head++) {
        const float *own = job->query + token * job->token_stride + head * job->head_stride;
        for (i64 i = 0; i < width; i++) query[head / PANEL][i][head % PANEL] = own[i];
        weights[head] = job->weights[token * job->weight_stride + head];
    }
    for (i64 p = 0; job->in_pairs && p < panels; p++) round_to_pairs((vec *)query[p], width / 2);

    uint32_t *scores = job->scores + index / shares * job->longest;
    for (; first < end; first += TILE) {
        const float *x[TILE];
        for (int row = 0; row < TILE; row++) {
            const char *key = job->cache + slot_of(job, token, MIN(first + row, end - 1)) * bytes;
            if (!job->in_pairs) widen_group(job->type, key, job->latent, width, keys[row]);
            x[row] = job->in_pairs ? (const float *)key : keys[row];
        }
        vec totals[TILE] = {0};
        for (i64 p = 0; p < panels; p++) {
            vec sums[TILE][2] = {0};
            i64 rows = MIN(TILE, job->page_size), ahead = first + 2 * TILE + p * rows % TILE;  // Each panel fetches a page.
            Ahead next = {job->cache + slot_of(job, token, MIN(ahead, end - 1)) * bytes, rows * bytes / width};
            if (job->in_pairs) tile_of_pairs(x, (const uvec *)query[p], width / 2, sums, next);
            else tile(TILE, x, 1, query[p], width, sums, next);
            for (int row = 0; row < TILE; row++)
                for (int half = 0; half < 2; half++)
                    totals[row] += larger(sums[row][half], splat(0)) * ((vec *)weights)[2 * p + half];
        }
        for (int row = 0; row < MIN(TILE, end - first); row++) scores[first + row] = ordered(across(totals[row]));
    }
}

// Find the lowest of the top `*wanted` scores by a radix select. `*wanted` becomes how many of those have that score.
static uint32_t lowest_chosen(const uint32_t *scores, i64 length, i64 *wanted) {
    uint32_t found = 0, settled = 0;
    for (int shift = 2 * DIGIT; shift >= 0; shift -= DIGIT) {
        int32_t counts[1 << DIGIT] = {0};
        uint32_t digit = (1 << DIGIT) - 1;
        for (i64 key = 0; key < length; key++)
            if ((scores[key] & settled) == found) counts[scores[key] >> shift & digit]++;
        settled |= digit << shift;
        for (; counts[digit] < *wanted; digit--) *wanted -= counts[digit];
        found |= digit << shift;
    }
    return found;
}

// Leave each block's best score in place of the keys'. The last block is always chosen.
static void score_blocks(uint32_t *scores, i64 blocks, i64 size) {
    for (i64 block = 0; block < blocks - 1; block++) {
        uint32_t best = 0;
        for (i64 key = block * size; key < (block + 1) * size; key++) best = MAX(best, scores[key]);
        scores[block] = best;
    }
    scores[blocks - 1] = UINT32_MAX;
}

static void select_task(const void *argument, i64 index) {
    const Choice *job = argument;
    i64 token = job->first + index, size = MAX(job->block, 1), ties = job->chosen, count = 0;
    i64 length = CEIL(job->lengths[token], size);
    int32_t *slots = job->slots + token * job->chosen;
    if (length <= job->chosen) {
        for (i64 key = 0; key < job->chosen; key++) slots[key] = key < length ? slot_of(job, token, key * size) / size : -1;
        return;
    }
    uint32_t *scores = job->scores + index * job->longest;
    if (job->block) score_blocks(scores, length, size);
    uint32_t lowest = lowest_chosen(scores, length, &ties);
    for (i64 key = 0; key < length; key++)
        if (scores[key] > lowest || (scores[key] == lowest && ties-- > 0))
            slots[count++] = slot_of(job, token, key * size) / size;
}

void choose_rows(Pool *pool, const float *query, i64 tokens, i64 token_stride, i64 head_stride, const float *weights,
                 i64 weight_stride, i64 heads, i64 latent, i64 width, i64 chosen, i64 block, const char *cache,
                 i64 type, i64 page_size, const int32_t *lengths, const int32_t *page_starts, const int32_t *pages,
                 i64 may_round, int32_t *slots) {
    Choice job = {query, weights, token_stride, head_stride, weight_stride, heads, latent, width, chosen, block,
                  cache, type, page_size, lengths, page_starts, pages, may_round && type == BF16 && width % 2 == 0, slots};
    for (i64 token = 0; token < tokens; token++) job.longest = MAX(job.longest, lengths[token]);
    job.scores = malloc(MIN(tokens, SLAB) * job.longest * sizeof(uint32_t));
    for (; job.first < tokens; job.first += SLAB) {
        i64 count = MIN(SLAB, tokens - job.first);
        if (job.longest > chosen) pool_run(pool, score_task, &job, count * CEIL(job.longest, SHARE));
        pool_run(pool, select_task, &job, count);
    }
    free(job.scores);
}
