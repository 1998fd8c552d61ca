// Compressed attention's own kernels, as `Kernels` defines them.
#include "vector.h"

#define ROWS_AT_ONCE 128  // The rows that one task copies.

typedef struct { const char *source; const int32_t *from; char *target; const int32_t *to; i64 count, bytes; } Copy;

static void copy_task(const void *argument, i64 index) {
    const Copy job = *(const Copy *)argument;
    for (i64 i = index * ROWS_AT_ONCE; i < MIN(job.count, (index + 1) * ROWS_AT_ONCE); i++) {
        if (job.to[i] < 0) continue;
        char *target = job.target + job.to[i] * job.bytes;
        if (job.from[i] < 0) memset(target, 0, job.bytes);
        else memcpy(target, job.source + job.from[i] * job.bytes, job.bytes);
    }
}

void copy_rows(Pool *pool, const char *source, const int32_t *from, char *target, const int32_t *to, i64 count, i64 bytes) {
    pool_run(pool, copy_task, &(Copy){source, from, target, to, count, bytes}, CEIL(count, ROWS_AT_ONCE));
}

typedef struct { float *out; const float *lse, *other, *other_lse, *sinks, *cos_sin; i64 heads, width, rope; } Merge;

static void merge_task(const void *argument, i64 token) {
    const Merge job = *(const Merge *)argument;
    const float *cos_sin = job.cos_sin + token * job.rope;
    for (i64 head = 0; head < job.heads; head++) {
        i64 row = token * job.heads + head;
        float first = job.lse[row], second = job.other ? job.other_lse[row] : -INFINITY;
        float top = MAX(MAX(first, second), job.sinks[head]);
        first = expf(first - top), second = expf(second - top);
        float total = first + second + expf(job.sinks[head] - top);
        first /= total, second /= total;
        float *restrict out = job.out + row * job.width;
        if (job.other) for (i64 i = 0; i < job.width; i++) out[i] = first * out[i] + second * job.other[row * job.width + i];
        else for (i64 i = 0; i < job.width; i++) out[i] *= first;
        out += job.width - job.rope;
        for (i64 i = 0; i < job.rope; i += 2) {
            float even = out[i], odd = out[i + 1];
            out[i] = even * cos_sin[i] + odd * cos_sin[i + 1];
            out[i + 1] = odd * cos_sin[i] - even * cos_sin[i + 1];
        }
    }
}

void merge_heads(Pool *pool, float *out, const float *lse, const float *other, const float *other_lse, const float *sinks,
                 const float *cos_sin, i64 tokens, i64 heads, i64 width, i64 rope) {
    pool_run(pool, merge_task, &(Merge){out, lse, other, other_lse, sinks, cos_sin, heads, width, rope}, tokens);
}
