// One token's attention, where a group has too few heads to fill a vector's lanes. Here the lanes lie along a key, and
// all groups go together, so that the cache is read in order.
#include "attention.h"

#define STEP 4  // The keys in each iteration.

// Load half of the PANEL elements from `at` on. In bf16 a half is every other one; queries and results use that order.
INLINE vec load(const int bf16, const char *row, i64 at, const int half) {
    if (!bf16) return ((const vec *)(row + 4 * at))[half];
    uvec pairs = *(const uvec *)(row + 2 * at);
    return half ? (vec)(pairs & 0xffff0000u) : (vec)(pairs << 16);
}

INLINE uint64_t place_of(const int bf16, uint64_t i) { return bf16 ? i / PANEL * PANEL + i % 2 * LANES + i % PANEL / 2 : i; }

// Prefetch one group of two cache rows.
INLINE void fetch(const char *const rows[2], i64 group, i64 bytes) {
    for (i64 at = group * bytes; at < (group + 1) * bytes; at += 64)
        __builtin_prefetch(rows[0] + at, 0, 2), __builtin_prefetch(rows[1] + at, 0, 2);
}

INLINE void attend_to(const int bf16, const Job *job, i64 sequence, i64 first, i64 end, const vec *query, vec *values,
                      vec *peak, vec *mass) {
    i64 depth = job->parts[0].width + job->parts[1].width, per_group = job->heads / job->groups;
    i64 vectors = CEIL(job->heads, LANES);
    float scores[STEP][vectors * LANES], shrink[vectors * LANES];
    _Alignas(64) float wide[STEP][job->type == FP8 ? job->groups * job->width : 1];
    memset(scores, 0, sizeof(scores));
    for (; first < end; first += STEP) {
        const char *rows[2 * STEP];  // The rows of these keys, and of the next STEP keys.
        for (int key = 0; key < 2 * STEP; key++) rows[key] = row_of(job, sequence, MIN(first + key, end - 1));
        for (int key = 0; job->type == FP8 && key < STEP; key++) {
            for (i64 group = 0; group < job->groups; group++)
                widen_group(FP8, rows[key] + group * job->group_bytes, job->value_width, job->width, wide[key] + group * job->width);
            rows[key] = (const char *)wide[key];
        }

        const vec *asked = query;
        for (i64 group = 0, head = 0; group < job->groups; group++) {
            fetch(rows + STEP, group, job->group_bytes);
            for (i64 last = head + per_group; head < last; head++) {
                vec sums[STEP] = {0};
                for (i64 at = (group + 1) * job->width - depth; at < (group + 1) * job->width; at += PANEL)
                    for (int half = 0; half < 2; half++, asked++)
                        for (int key = 0; key < STEP; key++) sums[key] += *asked * load(bf16, rows[key], at, half);
                for (int key = 0; key < STEP; key++) scores[key][head] = first + key < end ? across(sums[key]) : -INFINITY;
            }
        }

        for (i64 v = 0; v < vectors; v++) {
            vec top = peak[v];
            for (int key = 0; key < STEP; key++) top = larger(top, ((vec *)scores[key])[v]);
            mass[v] *= ((vec *)shrink)[v] = exponential(peak[v] - top);
            for (int key = 0; key < STEP; key++) mass[v] += ((vec *)scores[key])[v] = exponential(((vec *)scores[key])[v] - top);
            peak[v] = top;
        }

        vec *mixed = values;
        for (i64 group = 0, head = 0; group < job->groups; group++) {
            fetch(rows + STEP + 2, group, job->group_bytes);
            for (i64 last = head + per_group; head < last; head++) {
                vec kept = splat(shrink[head]), shares[STEP];
                for (int key = 0; key < STEP; key++) shares[key] = splat(scores[key][head]);
                for (i64 at = group * job->width; at < group * job->width + job->value_width; at += PANEL)
                    for (int half = 0; half < 2; half++, mixed++) {
                        vec sum = *mixed * kept;
                        for (int key = 0; key < STEP; key++) sum += shares[key] * load(bf16, rows[key], at, half);
                        *mixed = sum;
                    }
            }
        }
    }
}

void attend_by_key(const Job *job, i64 sequence, i64 offset, i64 split, i64 splits) {
    i64 token = job->query_starts[sequence] + offset, heads = job->heads, width = job->value_width;
    _Alignas(64) float query[heads * (job->parts[0].width + job->parts[1].width)], values[heads * width];
    vec peak[CEIL(heads, LANES)], mass[CEIL(heads, LANES)];
    memset(values, 0, sizeof(values));
    for (i64 v = 0; v < CEIL(heads, LANES); v++) peak[v] = splat(LOW), mass[v] = splat(0);
    for (i64 head = 0, k = 0; head < heads; head++)
        for (const Part *part = job->parts; part < job->parts + 2; part++)
            for (i64 i = 0; i < part->width; i++)
                query[place_of(job->type == BF16, k++)] = job->scale * part->data[token * part->token_stride + head * part->head_stride + i];

    i64 length = job->lengths[sequence] - (job->query_starts[sequence + 1] - 1 - token);
    i64 oldest = MAX(0, length - job->window), share = CEIL(length - oldest, splits);
    i64 first = oldest + split * share, end = MIN(length, first + share);
    if (job->type == BF16) attend_to(1, job, sequence, first, end, (vec *)query, (vec *)values, peak, mass);
    else attend_to(0, job, sequence, first, end, (vec *)query, (vec *)values, peak, mass);

    for (i64 head = 0, target = split * job->total + token * heads; head < heads; head++, target++) {
        float sum = mass[head / LANES][head % LANES], inverse = sum == 0 ? 0 : 1 / sum;
        job->lse[target] = peak[head / LANES][head % LANES] + logf(sum);
        for (i64 i = 0; i < width; i++) job->out[target * width + i] = values[place_of(job->type == BF16, head * width + i)] * inverse;
    }
}
