// Adapters' low-rank updates. A task is one token, so no token's result depends on its batch.
#include "vector.h"

#define AT_ONCE 4  // The rows of a factor that are read together. As `RANK_STEP` in types.py.

typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef struct { char *data; i64 first, second; } Strided;  // The strides of its first two dimensions, in elements.
typedef struct {
    Strided y, x, a, b;
    const int32_t *ranks, *slots, *picks;
    i64 members, count, capacity, inputs, outputs, bf16;
} Update;

INLINE vec vector_at(const int bf16, const void *data, i64 index) {
    if (!bf16) return *(const vec *)((const float *)data + index);
    return (vec)(__builtin_convertvector(*(const halves *)((const uint16_t *)data + index), uvec) << 16);
}

INLINE float value_at(const int bf16, const void *data, i64 index) {
    if (!bf16) return ((const float *)data)[index];
    union { uint32_t bits; float value; } wide = {(uint32_t)((const uint16_t *)data)[index] << 16};
    return wide.value;
}

// low = a times x. While some rows are read, the next ones are prefetched in order, and after the last those of `next`.
INLINE void shrink(const int bf16, const char *a, const char *next, i64 rank, i64 inputs, const float *x, float *low) {
    const i64 size = bf16 ? 2 : 4;
    for (i64 first = 0; first < rank; first += AT_ONCE, a += AT_ONCE * inputs * size) {
        const char *ahead = first + AT_ONCE < rank ? a + AT_ONCE * inputs * size : next;
        vec sums[AT_ONCE] = {0};
        i64 k = 0;
        for (; k + LANES <= inputs; k += LANES) {
            for (i64 line = 0; line < AT_ONCE * LANES * size; line += 64) __builtin_prefetch(ahead + AT_ONCE * k * size + line);
            for (int row = 0; row < AT_ONCE; row++) sums[row] += vector_at(bf16, a, row * inputs + k) * *(const vec *)(x + k);
        }
        for (int row = 0; row < AT_ONCE; row++) low[first + row] = across(sums[row]);
        for (; k < inputs; k++)
            for (int row = 0; row < AT_ONCE; row++) low[first + row] += value_at(bf16, a, row * inputs + k) * x[k];
    }
}

// y += low times b.
INLINE void expand(const int bf16, const char *b, i64 rank, i64 outputs, const float *restrict low, float *restrict y) {
    const i64 size = bf16 ? 2 : 4;
    for (i64 first = 0; first < rank; first += AT_ONCE, b += AT_ONCE * outputs * size) {
        const char *ahead = first + AT_ONCE < rank ? b + AT_ONCE * outputs * size : b;
        vec shares[AT_ONCE];
        for (int row = 0; row < AT_ONCE; row++) shares[row] = splat(low[first + row]);
        i64 k = 0;
        for (; k + LANES <= outputs; k += LANES) {
            for (i64 line = 0; line < AT_ONCE * LANES * size; line += 64) __builtin_prefetch(ahead + AT_ONCE * k * size + line);
            vec sum = *(vec *)(y + k);
            for (int row = 0; row < AT_ONCE; row++) sum += vector_at(bf16, b, row * outputs + k) * shares[row];
            *(vec *)(y + k) = sum;
        }
        for (; k < outputs; k++)
            for (int row = 0; row < AT_ONCE; row++) y[k] += value_at(bf16, b, row * outputs + k) * low[first + row];
    }
}

INLINE void update_token(const int bf16, const Update *job, i64 token) {
    const i64 size = bf16 ? 2 : 4, slot = job->slots[token], rank = slot < 0 ? 0 : job->ranks[slot];
    float low[job->capacity];
    int is_shrunk = 0;  // Heads that share their input and their first factor share `low` too.
    for (i64 member = 0; rank && member < job->members; member++) {
        i64 pick = job->picks ? job->picks[token * job->members + member] : member;
        if (pick < 0 || pick >= job->count) continue;
        const char *a = job->a.data + (slot * job->a.first + pick * job->a.second) * size;
        const char *b = job->b.data + (slot * job->b.first + pick * job->b.second) * size;
        const float *x = (const float *)job->x.data + token * job->x.first + member * job->x.second;
        if (!is_shrunk) shrink(bf16, a, b, rank, job->inputs, x, low);
        is_shrunk = !job->a.second && !job->x.second;
        expand(bf16, b, rank, job->outputs, low, (float *)job->y.data + token * job->y.first + member * job->y.second);
    }
}

static void update_task(const void *argument, i64 token) {
    const Update *job = argument;
    if (job->bf16) update_token(1, job, token);
    else update_token(0, job, token);
}

// See `Kernels.add_low_rank`.
void add_low_rank(Pool *pool, char *y, i64 y_token, i64 y_member, char *x, i64 x_token, i64 x_member, char *a, i64 a_slot,
                  i64 a_pick, char *b, i64 b_slot, i64 b_pick, const int32_t *ranks, const int32_t *slots, const int32_t *picks,
                  i64 tokens, i64 members, i64 count, i64 capacity, i64 inputs, i64 outputs, i64 bf16) {
    Update job = {{y, y_token, y_member}, {x, x_token, x_member}, {a, a_slot, a_pick}, {b, b_slot, b_pick},
                  ranks, slots, picks, members, count, capacity, inputs, outputs, bf16};
    for (i64 token = 0; token < tokens; token++)  // The threads are not woken for a step that has nothing to add.
        if (slots[token] >= 0 && ranks[slots[token]]) return pool_run(pool, update_task, &job, tokens);
}
