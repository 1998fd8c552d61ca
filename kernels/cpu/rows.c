// Work on one token at a time: norms, rotary embeddings and cache writes.
#include "cache.h"

#define TOKENS_AT_ONCE 8  // The tokens in a task.

static void normalize(const float *x, i64 width, const float *weight, float epsilon, float *y) {
    vec squares = {0};
    float sum = 0;
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) squares += *(const vec *)(x + i) * *(const vec *)(x + i);
    for (; i < width; i++) sum += x[i] * x[i];
    for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
    float inverse = 1 / sqrtf(sum / width + epsilon);
    for (i = 0; i < width; i++) y[i] = x[i] * inverse * weight[i];
}

typedef struct { float *x, *y; const float *add, *weight; i64 tokens, stride, width; float epsilon; } Norm;

static void norm_task(const void *argument, i64 index) {
    const Norm job = *(const Norm *)argument;
    for (i64 token = index * TOKENS_AT_ONCE; token < MIN(job.tokens, (index + 1) * TOKENS_AT_ONCE); token++) {
        float *x = job.x + token * job.stride;
        if (job.add) for (i64 i = 0; i < job.width; i++) x[i] += job.add[token * job.width + i];
        normalize(x, job.width, job.weight, job.epsilon, job.y + token * job.width);
    }
}

void norm(Pool *pool, float *x, i64 tokens, i64 stride, i64 width, const float *add, const float *weight, double epsilon, float *y) {
    pool_run(pool, norm_task, &(Norm){x, y, add, weight, tokens, stride, width, epsilon}, CEIL(tokens, TOKENS_AT_ONCE));
}

static void rotate(float *restrict x, const float *cos_sin, i64 width) {
    for (i64 i = 0; i < width; i += 2) {
        float even = x[i], odd = x[i + 1];
        x[i] = even * cos_sin[i] - odd * cos_sin[i + 1];
        x[i + 1] = odd * cos_sin[i] + even * cos_sin[i + 1];
    }
}

typedef struct {
    float *query;
    const float *rows, *weight, *cos_sin;
    const int32_t *slots;
    char *cache;
    i64 tokens, heads, token_stride, head_stride, row_stride, width, rope, type, groups;
    float epsilon;
} Store;

static void store_task(const void *argument, i64 index) {
    const Store job = *(const Store *)argument;
    i64 bytes = group_bytes(job.type, job.width), latent = job.width - job.rope;
    float row[job.width];
    for (i64 token = index * TOKENS_AT_ONCE; token < MIN(job.tokens, (index + 1) * TOKENS_AT_ONCE); token++) {
        const float *rows = job.rows + token * job.row_stride, *cos_sin = job.cos_sin + token * job.rope;
        for (i64 head = 0; head < job.heads; head++)
            rotate(job.query + token * job.token_stride + head * job.head_stride, cos_sin, job.rope);
        if (job.slots[token] < 0) continue;
        for (i64 group = 0; group < job.groups; group++) {
            memcpy(row, rows + group * job.width, sizeof(row));
            if (job.weight) normalize(rows, latent, job.weight, job.epsilon, row);
            rotate(row + latent, cos_sin, job.rope);
            store_group(job.type, row, latent, job.width, job.cache + (job.slots[token] * job.groups + group) * bytes);
        }
    }
}

void rotate_and_store(Pool *pool, float *query, i64 tokens, i64 heads, i64 token_stride, i64 head_stride, const float *rows,
                      i64 row_stride, i64 width, i64 rope, const float *weight, double epsilon, const float *cos_sin,
                      const int32_t *slots, char *cache, i64 type, i64 groups) {
    Store job = {query, rows, weight, cos_sin, slots, cache, tokens, heads, token_stride, head_stride, row_stride, width,
                 rope, type, groups, epsilon};
    pool_run(pool, store_task, &job, CEIL(tokens, TOKENS_AT_ONCE));
}

typedef struct { float *x; const float *weight, *cos_sin; i64 heads, token_stride, head_stride, width, rope; float epsilon; } Turn;

static void turn_task(const void *argument, i64 token) {
    const Turn job = *(const Turn *)argument;
    for (i64 head = 0; head < job.heads; head++) {
        float *x = job.x + token * job.token_stride + head * job.head_stride;
        if (job.weight) normalize(x, job.width, job.weight, job.epsilon, x);
        rotate(x + job.width - job.rope, job.cos_sin + token * job.rope, job.rope);
    }
}

void norm_and_rotate(Pool *pool, float *x, i64 token_stride, i64 head_stride, i64 width, i64 tokens, i64 heads,
                     const float *weight, double epsilon, const float *cos_sin, i64 rope) {
    pool_run(pool, turn_task, &(Turn){x, weight, cos_sin, heads, token_stride, head_stride, width, rope, epsilon}, tokens);
}
