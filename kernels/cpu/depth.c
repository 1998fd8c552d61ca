// Attention over depth, a token to a task. A token's sums stay in the cache between their two passes.
#include "vector.h"

typedef struct { float *sums, *y; const float *add, *query, *weight; i64 stride, count, width; float epsilon; } Depth;

// Return what an RMS norm multiplies x by, and give x's dot product with the query.
INLINE float measure(const float *x, const float *query, i64 width, float epsilon, float *product) {
    vec squares = {0}, products = {0};
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) {
        vec values = *(const vec *)(x + i);
        squares += values * values;
        products += values * *(const vec *)(query + i);
    }
    for (; i < width; i++) squares[0] += x[i] * x[i], products[0] += x[i] * query[i];
    *product = across(products);
    return 1 / sqrtf(across(squares) / width + epsilon);
}

static void depth_task(const void *argument, i64 token) {
    const Depth job = *(const Depth *)argument;
    float *restrict sums = job.sums + token * job.stride, *restrict y = job.y + token * job.width;
    if (job.add) for (i64 i = 0; i < job.width; i++) sums[i] += job.add[token * job.width + i];

    float shares[job.count], best = -INFINITY, total = 0, product;
    for (i64 sum = 0; sum < job.count; sum++) {
        float scale = measure(sums + sum * job.width, job.query, job.width, job.epsilon, &product);
        shares[sum] = product * scale;
        best = MAX(best, shares[sum]);
    }
    for (i64 sum = 0; sum < job.count; sum++) total += shares[sum] = expf(shares[sum] - best);

    memset(y, 0, job.width * sizeof(float));
    for (i64 sum = 0; sum < job.count; sum++) {
        float share = shares[sum] / total;
        for (i64 i = 0; i < job.width; i++) y[i] += share * sums[sum * job.width + i];
    }
    float scale = measure(y, job.query, job.width, job.epsilon, &product);
    for (i64 i = 0; i < job.width; i++) y[i] *= scale * job.weight[i];
}

void attend_over_depth(Pool *pool, float *sums, i64 tokens, i64 stride, i64 count, i64 width, const float *add,
                       const float *query, const float *weight, double epsilon, float *y) {
    pool_run(pool, depth_task, &(Depth){sums, y, add, query, weight, stride, count, width, epsilon}, tokens);
}
