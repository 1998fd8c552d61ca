// What the two kernels of paged attention share.
#pragma once
#include "vector.h"

#define LOW -1e30f // Stands in for -inf as a running maximum, so that differences stay numbers.

// A cache row is [groups][width]. A group's value starts its row, and its key ends it.
// The query comes in two parts, which together are as wide as the key.
typedef struct { const float *data; i64 token_stride, head_stride, width; } Part;
typedef struct { i64 sequence, group, first, rows; } Rows;  // With no rows, it is for `attend_by_key`.
typedef struct {
    Part parts[2];
    const char *cache;
    i64 bf16, page_size, groups, width, value_width, heads, causal, window;
    const int32_t *query_starts, *lengths, *page_starts, *pages;
    float scale;
    const Rows *work;
    i64 splits, total;  // Each split of the keys writes its own `total` rows.
    float *out, *lse;
} Job;

// Where a key's row starts in the cache, in elements.
INLINE i64 row_of(const Job *job, i64 sequence, i64 key) {
    i64 page = job->pages[job->page_starts[sequence] + key / job->page_size];
    return (page * job->page_size + key % job->page_size) * job->groups * job->width;
}

void attend_by_key(const Job *job, i64 sequence, i64 split);
