// Samples a token from a row of logits, with no sort.
#include "vector.h"

typedef struct { const float *merit, *weights; float *found; i64 vocabulary; } Search;

// A float's bits, changed so that they are in the floats' order.
INLINE uint32_t ordered(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof(bits));
    return bits ^ ((int32_t)bits >> 31 | 0x80000000u);
}

// Find the threshold by a radix select, 11 bits at a time, summing the weights of the tokens that match so far.
static void threshold_task(const void *argument, i64 row) {
    const Search *job = argument;
    const float *merit = job->merit + row * job->vocabulary, *weights = job->weights + row * job->vocabulary;
    double wanted = job->found[row];
    uint32_t settled = 0, mask = 0;
    for (int shift = 22; shift >= 0; mask |= 2047u << shift, shift -= 11) {
        double bins[2048] = {0};
        char used[2048] = {0};
        for (i64 token = 0; token < job->vocabulary; token++) {
            uint32_t key = ordered(merit[token]), bin = key >> shift & 2047;
            if ((key & mask) == settled) bins[bin] += weights[token], used[bin] = 1;
        }
        int chosen = -1;
        for (int bin = 2047; bin >= 0 && (chosen < 0 || bins[chosen] < wanted); bin--)
            if (used[bin]) wanted -= chosen < 0 ? 0 : bins[chosen], chosen = bin;
        settled |= (uint32_t)chosen << shift;
    }
    settled ^= settled >> 31 ? 0x80000000u : 0xffffffffu;
    memcpy(job->found + row, &settled, sizeof(settled));
}

// `found` holds each row's mass, and gets its threshold.
void threshold(Pool *pool, const float *merit, const float *weights, i64 rows, i64 vocabulary, float *found) {
    pool_run(pool, threshold_task, &(Search){merit, weights, found, vocabulary}, rows);
}

typedef struct { const float *logits; const i64 *keys; i64 *drawn, vocabulary; } Draw;

INLINE uint32_t scramble(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x21f0aaadu;
    bits = (bits ^ bits >> 15) * 0x735a2d97u;
    return bits ^ bits >> 15;
}

static void draw_task(const void *argument, i64 row) {
    const Draw *job = argument;
    const float *logits = job->logits + row * job->vocabulary;
    float best = -INFINITY;
    job->drawn[row] = 0;
    for (i64 token = 0; token < job->vocabulary; token++) {
        uint32_t bits = scramble(scramble(token ^ job->keys[2 * row]) ^ job->keys[2 * row + 1]);
        // Each leading zero adds at most ln 2 to the noise, which rules out nearly every token without a logarithm.
        if (logits[token] + 0.6932f * (__builtin_clz(bits | 1) + 2) < best) continue;
        float score = logits[token] - logf(-log1pf(-MIN((bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
        if (score > best) best = score, job->drawn[row] = token;
    }
}

void draw(Pool *pool, const float *logits, i64 rows, i64 vocabulary, const i64 *keys, i64 *drawn) {
    pool_run(pool, draw_task, &(Draw){logits, keys, drawn, vocabulary}, rows);
}
