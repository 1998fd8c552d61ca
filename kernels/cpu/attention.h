// What the two kernels of paged attention share.
#pragma once
#include "cache.h"

#define LOW -1e30f // Stands in for -inf as a running maximum, so that no difference is NaN.

// A cache row is [groups][width]. A group's value starts its row, and its key ends it.
// The query comes in two parts, which together are as wide as the key.
typedef struct { const float *data; i64 token_stride, head_stride, width; } Part;
// Query rows whose keys use the first `splits` splits. With no rows, this is the token `first`, for `attend_by_key`.
typedef struct { i64 sequence, splits, group, first, rows; } Rows;
typedef struct {
    Part parts[2];
    const char *cache;
    i64 type, page_size, groups, group_bytes, width, value_width, heads, causal, window;
    const int32_t *query_starts, *lengths, *page_starts, *pages;
    float scale;
    const Rows *work;
    i64 splits, total;  // Each split of the keys writes its own `total` rows.
    float *out, *lse;
} Job;

INLINE const char *row_of(const Job *job, i64 sequence, i64 key) {
    i64 page = job->pages[job->page_starts[sequence] + key / job->page_size];
    return job->cache + (page * job->page_size + key % job->page_size) * job->groups * job->group_bytes;
}

void attend_by_key(const Job *job, i64 sequence, i64 offset, i64 split, i64 splits);
