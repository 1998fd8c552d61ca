// One token's attention, where a group has too few heads to fill a vector's lanes. Here the lanes lie along a key, and
// all groups go together, so that the cache is read in order. It gives the bits of the float32 kernel in attention.c.
#include "attention.h"

#define STEP 4  // The keys in each iteration.

// Load half of the PANEL elements from `at` on. In bf16 a half is every other one; queries and results use that order.
INLINE vec load(const int bf16, const char *row, i64 at, const int half) {
    if (!bf16) return ((const vec *)(row + 4 * at))[half];
    uvec pairs = *(const uvec *)(row + 2 * at);
    return half ? (vec)(pairs & 0xffff0000u) : (vec)(pairs << 16);
}

// Prefetch the bytes from `first` up to `end` of STEP cache rows.
INLINE void fetch(const char *const *rows, i64 first, i64 end) {
    for (int key = 0; key < STEP; key++)
        for (i64 at = first; at < end; at += 64) __builtin_prefetch(rows[key] + at, 0, 2);
}

// Attend to `count` keys from `first` on: their keys in one pass, and their values in another.
INLINE void attend_to(const int bf16, const Job *job, Query own, i64 sequence, i64 first, i64 count, const vec *query,
                      vec *values, vec *peak, vec *mass) {
    i64 depth = job->parts[0].width + job->parts[1].width, per_group = job->heads / job->groups;
    i64 vectors = CEIL(job->heads, LANES), padded = CEIL(count, STEP) * STEP, bytes = job->group_bytes;
    i64 value_bytes = job->type == FP8 ? 0 : (job->width - depth) * (bf16 ? 2 : 4);
    float scores[KEYS][vectors * LANES], shrink[vectors * LANES];
    _Alignas(64) float wide[KEYS][job->type == FP8 ? job->groups * job->width : 1];
    const char *rows[KEYS + 2 * STEP];
    memset(scores, 0, sizeof(scores));
    for (i64 key = 0; key < padded + 2 * STEP; key++) rows[key] = row_of(job, sequence, MIN(first + key, own.visible - 1));

    for (i64 step = 0; step < padded; step += STEP) {
        for (i64 key = step; job->type == FP8 && key < step + STEP; key++) {
            for (i64 group = 0; group < job->groups; group++)
                widen_group(FP8, rows[key] + group * bytes, job->value_width, job->width, wide[key] + group * job->width);
            rows[key] = (const char *)wide[key];
        }
        const vec *asked = query;
        for (i64 group = 0, head = 0; group < job->groups; group++) {
            fetch(rows + step + 2 * STEP, group * bytes + value_bytes, (group + 1) * bytes);
            for (i64 last = head + per_group; head < last; head++) {
                vec sums[STEP] = {0};
                for (i64 at = (group + 1) * job->width - depth; at < (group + 1) * job->width; at += PANEL)
                    for (int half = 0; half < 2; half++, asked++)
                        for (int key = 0; key < STEP; key++) sums[key] += *asked * load(bf16, rows[step + key], at, half);
                for (int key = 0; key < STEP; key++) scores[step + key][head] = step + key < count ? across(sums[key]) : -INFINITY;
            }
        }
    }

    for (i64 v = 0; v < vectors; v++) ((vec *)shrink)[v] = weigh_keys((vec *)scores + v, vectors, padded, peak + v, mass + v);
    for (i64 head = 0, at = 0; head < job->heads; head++)
        for (i64 last = at + job->value_width / LANES; at < last; at++) values[at] *= shrink[head];

    for (i64 step = 0; step < padded; step += STEP) {
        vec *mixed = values;
        for (i64 group = 0, head = 0; group < job->groups; group++) {
            fetch(rows + step + 2 * STEP, group * bytes, group * bytes + value_bytes);
            for (i64 last = head + per_group; head < last; head++) {
                vec shares[STEP];
                for (int key = 0; key < STEP; key++) shares[key] = splat(scores[step + key][head]);
                for (i64 at = group * job->width; at < group * job->width + job->value_width; at += PANEL) {
                    vec sums[2] = {mixed[0], mixed[1]};
                    for (int key = 0; key < STEP; key++)
                        for (int half = 0; half < 2; half++) sums[half] += shares[key] * load(bf16, rows[step + key], at, half);
                    *mixed++ = sums[0], *mixed++ = sums[1];
                }
            }
        }
    }
}

void attend_by_key(const Job *job, Rows rows, i64 slot, i64 start, i64 end) {
    Query own = query_of(job, rows, 0);
    i64 heads = job->heads, width = job->value_width, depth = job->parts[0].width + job->parts[1].width;
    int bf16 = job->type == BF16;
    vec query[heads][depth / LANES] __attribute__((aligned(64))), values[heads][width / LANES] __attribute__((aligned(64)));
    vec peak[CEIL(heads, LANES)], mass[CEIL(heads, LANES)];
    float plain[MAX(depth, width)];
    for (i64 head = 0; head < heads; head++) {
        gather(job->parts, 2, own.token, head, job->scale, plain);
        for (i64 i = 0; i < depth; i++) ((float *)query[head])[i] = plain[element_of(bf16, i / LANES, i % LANES)];
    }

    for (; start < end; start += SEGMENT, slot++) {
        memset(values, 0, sizeof(values));
        for (i64 v = 0; v < CEIL(heads, LANES); v++) peak[v] = splat(LOW), mass[v] = splat(0);
        for (i64 block = start, stop = MIN(end, start + SEGMENT); block < stop; block += KEYS) {
            i64 first = MAX(block, own.oldest), count = MIN(block + KEYS, stop) - first;
            if (count <= 0) continue;
            if (bf16) attend_to(1, job, own, rows.sequence, first, count, query[0], values[0], peak, mass);
            else attend_to(0, job, own, rows.sequence, first, count, query[0], values[0], peak, mass);
        }
        for (i64 head = 0; head < heads; head++) {
            for (i64 i = 0; i < width; i++) plain[element_of(bf16, i / LANES, i % LANES)] = ((float *)values[head])[i];
            submit(job, slot, own.target + head, (Sum){((float *)peak)[head], ((float *)mass)[head]}, plain);
        }
    }
}
