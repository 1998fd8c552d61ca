// What the kernels of attention share.
#pragma once
#include "cache.h"

#define LOW -1e30f // Stands in for -inf as a running maximum, so that no difference is NaN.

// A float32 tensor [tokens][heads][width].
typedef struct { const float *data; i64 token_stride, head_stride, width; } Part;
// Query rows whose keys use the first `splits` splits. With no rows, this is the token `first`, for `attend_by_key`.
typedef struct { i64 sequence, splits, group, first, rows; } Rows;
// A cache row is [groups][width]. A group's value starts its row, and its key ends it.
typedef struct {
    Part parts[2];     // The query comes in two parts, which together are as wide as the key.
    Part expanded[3];  // With no cache, a row is these side by side, and `page_starts` counts rows.
    const char *cache;
    i64 type, page_size, groups, group_bytes, width, value_width, heads, causal, window;
    i64 terms;  // How many bf16 numbers add up to each query element and probability. With 0, they stay float32.
    const int32_t *query_starts, *lengths, *page_starts, *pages;
    float scale;
    const Rows *work;
    i64 splits, total;  // Each split of the keys writes its own `total` rows.
    float *out, *lse;
} Job;

// A query row's token and head, how many keys come before or with it, and its row in the results.
typedef struct { i64 token, head, visible, target; } Query;

INLINE Query query_of(const Job *job, Rows rows, i64 row, i64 split) {
    i64 per_group = job->heads / job->groups;
    i64 token = job->query_starts[rows.sequence] + (rows.first + row) / per_group;
    i64 head = rows.group * per_group + (rows.first + row) % per_group;
    i64 later = job->causal ? job->query_starts[rows.sequence + 1] - 1 - token : 0;
    return (Query){token, head, job->lengths[rows.sequence] - later, split * job->total + token * job->heads + head};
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

INLINE const char *row_of(const Job *job, i64 sequence, uint32_t key) {
    uint32_t size = job->page_size;
    i64 page = job->pages[job->page_starts[sequence] + key / size];
    return job->cache + (page * size + key % size) * job->groups * job->group_bytes;
}

// Read one group of a key's row as float32.
INLINE void widen_row(const Job *job, Rows rows, i64 key, float *restrict values) {
    if (!job->cache) return gather(job->expanded, 3, job->page_starts[rows.sequence] + key, rows.group, 1, values);
    const char *group = row_of(job, rows.sequence, key) + rows.group * job->group_bytes;
    widen_group(job->type, group, job->value_width, job->width, values);
}

// The keys from `first` up to `end` are this split's.
void attend_bf16(const Job *job, Rows rows, i64 split, i64 first, i64 end);
void attend_by_key(const Job *job, i64 sequence, i64 offset, i64 split, i64 splits);
