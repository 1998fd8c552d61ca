// What the kernels of attention share. Keys are cut into segments at fixed positions. Each segment is summed on its own,
// and a row's segments are merged in order, so its bits depend neither on the other rows nor on which thread did what.
#pragma once
#include "cache.h"

#define LOW -1e30f // Stands in for -inf as a running maximum, so that no difference is NaN.
#define SEGMENT 256
#define KEYS 48  // The keys in one step of a float32 kernel's running softmax; a multiple of TILE.

// A float32 tensor [tokens][heads][width].
typedef struct { const float *data; i64 token_stride, head_stride, width; } Part;
// Query rows of one group, and the same rows of `more` groups after it, which only the bf16 kernel takes.
// With no rows, this is the token `first` in every group, for `attend_by_key`.
typedef struct { i64 sequence, group, first, rows, more; } Rows;
// The softmax of some keys: their highest score, and the sum of e^(score - peak).
typedef struct { float peak, mass; } Sum;
// A cache row is [groups][width]. A group's value starts its row, and its key ends it.
typedef struct {
    Part parts[2];     // The query comes in two parts, which together are as wide as the key.
    Part expanded[3];  // With no cache, a row is these side by side, and `page_starts` counts rows.
    const char *cache;
    i64 type, page_size, groups, group_bytes, width, value_width, heads, causal, window;
    i64 terms;  // How many bf16 numbers add up to each query element and probability. With 0, they stay float32.
    const int32_t *query_starts, *lengths, *page_starts, *pages;
    const int32_t *skipped;  // How many leading keys each sequence's pages and length leave out, or NULL.
    float scale;
    i64 by_lane;  // Whether the float32 kernel sums each score in the order of `attend_by_key`.
    const Rows *work;
    i64 total;  // The count of query rows.
    Sum *sums;
    float *out, *lse;
    // Threads that split a row's keys take `round` segments at a time, after `done`, and keep those: [segment][row].
    i64 splits, round, done;
    Sum *kept_sums;
    float *kept;
} Job;

// A query row's token and head, its keys from position `oldest` up to `visible`, and its row in the results.
typedef struct { i64 token, head, oldest, visible, target; } Query;

INLINE i64 skipped_of(const Job *job, i64 sequence) { return job->skipped ? job->skipped[sequence] : 0; }

INLINE Query query_of(const Job *job, Rows rows, i64 row) {
    i64 per_group = job->heads / job->groups, skipped = skipped_of(job, rows.sequence);
    i64 token = job->query_starts[rows.sequence] + (rows.rows ? (rows.first + row) / per_group : rows.first);
    i64 head = rows.rows ? rows.group * per_group + (rows.first + row) % per_group : row;
    i64 later = job->causal ? job->query_starts[rows.sequence + 1] - 1 - token : 0;
    i64 seen = MAX(0, job->lengths[rows.sequence] - later);
    return (Query){token, head, skipped + MAX(0, seen - job->window), skipped + seen, token * job->heads + head};
}

INLINE const float *head_of(const Part *part, i64 token, i64 head) {
    return part->data + token * part->token_stride + head * part->head_stride;
}

// Copy one token's head of each part, end to end.
INLINE void gather(const Part *parts, int count, i64 token, i64 head, float scale, float *restrict values) {
    for (const Part *part = parts; part < parts + count; values += part++->width) {
        const float *own = head_of(part, token, head);
        for (i64 i = 0; i < part->width; i++) values[i] = scale * own[i];
    }
}

// A key that was skipped is masked, so any row can stand in for it.
INLINE const char *row_of(const Job *job, i64 sequence, i64 position) {
    uint32_t size = job->page_size, key = MAX(0, position - skipped_of(job, sequence));
    i64 page = job->pages[job->page_starts[sequence] + key / size];
    return job->cache + (page * size + key % size) * job->groups * job->group_bytes;
}

// Read one group of a key's row as float32.
INLINE void widen_row(const Job *job, Rows rows, i64 key, float *restrict values) {
    if (!job->cache) return gather(job->expanded, 3, job->page_starts[rows.sequence] + key, rows.group, 1, values);
    const char *group = row_of(job, rows.sequence, key) + rows.group * job->group_bytes;
    widen_group(job->type, group, job->value_width, job->width, values);
}

// Where `attend_by_key` finds the element in one lane of a row's vector. In bf16, a vector has every other one of PANEL.
INLINE uint64_t element_of(int bf16, uint64_t vector, uint64_t lane) {
    return bf16 ? vector / 2 * PANEL + 2 * lane + vector % 2 : vector * LANES + lane;
}

// Turn the scores of `count` keys, `stride` apart, into probabilities. Return the factor for the values summed so far.
INLINE vec weigh_keys(vec *scores, i64 stride, i64 count, vec *peak, vec *mass) {
    vec top = *peak, sum = splat(0);
    for (i64 key = 0; key < count; key++) top = larger(top, scores[key * stride]);
    for (i64 key = 0; key < count; key++) sum += scores[key * stride] = exponential(scores[key * stride] - top);
    vec shrink = exponential(*peak - top);
    *peak = top, *mass = *mass * shrink + sum;
    return shrink;
}

// A kernel attends to the keys from `first`, which starts a segment, up to `end`. It submits each row of each segment.
void attend_bf16(const Job *job, Rows rows, i64 slot, i64 first, i64 end);
void attend_by_key(const Job *job, Rows rows, i64 slot, i64 first, i64 end);
// `slot` counts the segments of this round, and `values` are not yet divided by the mass.
void submit(const Job *job, i64 slot, i64 target, Sum sum, const float *values);
