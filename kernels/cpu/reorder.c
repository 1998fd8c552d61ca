// Puts activations in the order in which a reordered matrix holds its columns.
#include "vector.h"

typedef struct {
    const float *x;
    i64 token_stride, head_stride, heads;
    const int32_t *picks, *order;
    i64 count, width;
    float *y;
} Reordering;

static void reorder_task(const void *argument, i64 token) {
    const Reordering *job = argument;
    for (i64 head = 0, row = token * job->heads; head < job->heads; head++, row++) {
        i64 matrix = job->picks ? job->picks[row] : head;
        const int32_t *order = job->order + MAX(0, MIN(matrix, job->count - 1)) * job->width;  // It may be another rank's.
        const float *x = job->x + token * job->token_stride + head * job->head_stride;
        for (i64 k = 0; k < job->width; k++) job->y[row * job->width + k] = x[order[k]];
    }
}

// y[token][head] is x[token][head] in the order of the matrix picks[token][head] or, without `picks`, of the head's own.
void reorder(Pool *pool, const float *x, i64 tokens, i64 token_stride, i64 head_stride, i64 heads, const int32_t *picks,
             const int32_t *order, i64 count, i64 width, float *y) {
    pool_run(pool, reorder_task, &(Reordering){x, token_stride, head_stride, heads, picks, order, count, width, y}, tokens);
}
