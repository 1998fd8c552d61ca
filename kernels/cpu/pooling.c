// Gated pooling, as kernels/pooling.py defines it.
#include "vector.h"

#define NO_SLOT -1
#define FIRST_KEPT -2

typedef struct {
    const float *rows;
    i64 stride, width;
    const int32_t *slots;
    const float *rings;
    const int32_t *members;
    i64 size;
    const float *bias;
    float *pooled;
    int32_t *pooled_slots;
} Pooling;

// Load up to a vector's worth of floats, and zeros after them.
INLINE vec some(const float *values, i64 count) {
    if (count == LANES) return *(const vec *)values;
    vec lanes = {0};
    memcpy(&lanes, values, count * sizeof(float));
    return lanes;
}

static void pool_task(const void *argument, i64 index) {
    const Pooling *job = argument;
    const int32_t *members = job->members + index * job->size;
    int32_t last = members[job->size - 1], slot = last == NO_SLOT ? NO_SLOT : job->slots[last];
    job->pooled_slots[index] = slot == NO_SLOT ? NO_SLOT : slot / job->size;
    for (i64 first = 0; first < job->width; first += LANES) {
        i64 count = MIN(LANES, job->width - first);
        vec most = splat(-INFINITY), total = {0}, sum = {0};
        for (i64 place = 0; place < job->size; place++) {
            i64 member = members[place];
            if (member == NO_SLOT) continue;
            const float *row = member >= 0 ? job->rows + member * job->stride : job->rings + (FIRST_KEPT - member) * 2 * job->width;
            vec value = some(row + first, count);
            vec gate = some(job->bias + place * job->width + first, count) + some(row + job->width + first, count);
            vec higher = larger(gate, most), decay = exponential(most - higher), weight = exponential(gate - higher);
            total = total * decay + weight;
            sum = sum * decay + weight * value;
            most = higher;
        }
        sum /= larger(total, splat(1));  // The total is under 1 only if there are no members.
        memcpy(job->pooled + index * job->width + first, &sum, count * sizeof(float));
    }
}

void pool_rows(Pool *pool, const float *rows, i64 stride, i64 width, const int32_t *slots, const float *rings,
               const int32_t *members, i64 pools, i64 size, const float *bias, float *pooled, int32_t *pooled_slots) {
    pool_run(pool, pool_task, &(Pooling){rows, stride, width, slots, rings, members, size, bias, pooled, pooled_slots}, pools);
}
