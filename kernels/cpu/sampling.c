// Samples a token from a row of logits, with no sort.
#include "vector.h"

typedef struct { const float *merit, *weights; float *found; i64 vocabulary; } Search;

INLINE int any_lane(ivec mask) { return across(choose(mask, splat(1), splat(0))) > 0; }

// A float's bits, changed so that they are in the floats' order.
INLINE uvec ordered(vec x) { return (uvec)x ^ ((uvec)((ivec)x >> 31) | 0x80000000u); }

// The row's values from `first` on. Lanes past its end hold zeros.
INLINE vec values_at(const float *row, i64 first, i64 length) {
    if (first + LANES <= length) return *(const vec *)(row + first);
    vec values = {0};
    memcpy(&values, row + first, (length - first) * sizeof(float));
    return values;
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
        ivec banned = {0};
        for (i64 first = 0; first < job->vocabulary; first += LANES) {
            vec values = values_at(merit, first, job->vocabulary);
            uvec keys = ordered(values);
            // A grammar or an earlier filter bans nearly every token, and those are not worth summing.
            ivec matches = ((keys & mask) == settled) & (values != -INFINITY);
            banned |= values == -INFINITY;
            if (!any_lane(matches)) continue;
            for (int lane = 0; lane < MIN(LANES, job->vocabulary - first); lane++) {
                uint32_t bin = keys[lane] >> shift & 2047;
                if (matches[lane]) bins[bin] += weights[first + lane], used[bin] = 1;
            }
        }
        int chosen = -1;
        for (int bin = 2047; bin >= 0 && (chosen < 0 || bins[chosen] < wanted); bin--)
            if (used[bin]) wanted -= chosen < 0 ? 0 : bins[chosen], chosen = bin;
        if (!mask && any_lane(banned) && (chosen < 0 || bins[chosen] < wanted)) {
            job->found[row] = -INFINITY;
            return;
        }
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

INLINE uvec scramble(uvec bits) {
    bits = (bits ^ bits >> 16) * 0x21f0aaadu;
    bits = (bits ^ bits >> 15) * 0x735a2d97u;
    return bits ^ bits >> 15;
}

static void draw_task(const void *argument, i64 row) {
    const Draw *job = argument;
    const float *logits = job->logits + row * job->vocabulary;
    float best = -INFINITY;
    job->drawn[row] = 0;
    uvec tokens;
    for (int lane = 0; lane < LANES; lane++) tokens[lane] = lane;
    for (i64 first = 0; first < job->vocabulary; first += LANES, tokens += LANES) {
        uvec bits = scramble(scramble(tokens ^ (uint32_t)job->keys[2 * row]) ^ (uint32_t)job->keys[2 * row + 1]);
        // Each leading zero adds at most ln 2 to the noise, which rules out nearly every token without a logarithm.
        ivec exponent = (ivec)__builtin_convertvector((ivec)(bits >> 8), vec) >> 23;
        vec zeros = __builtin_convertvector(127 + 23 - exponent, vec);
        ivec may_win = values_at(logits, first, job->vocabulary) + 0.6932f * (zeros + 2) > best;
        if (!any_lane(may_win)) continue;
        for (int lane = 0; lane < MIN(LANES, job->vocabulary - first); lane++) {
            if (!may_win[lane]) continue;
            float score = logits[first + lane] - logf(-log1pf(-MIN((bits[lane] + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
            if (score > best) best = score, job->drawn[row] = first + lane;
        }
    }
}

void draw(Pool *pool, const float *logits, i64 rows, i64 vocabulary, const i64 *keys, i64 *drawn) {
    pool_run(pool, draw_task, &(Draw){logits, keys, drawn, vocabulary}, rows);
}
