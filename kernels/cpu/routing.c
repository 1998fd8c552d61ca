// Which experts each token goes to.
#include "vector.h"

#define TOKENS_AT_ONCE 16  // A task scores this many tokens against this many experts.
#define EXPERTS_AT_ONCE 16

enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };  // As `Scoring` in types.py.

typedef struct {
    const float *x, *gate, *bias, *offsets;
    i64 tokens, stride, hidden, count, chosen, groups, groups_chosen, best_per_group, scoring, normalize;
    float scale, *scores, *weights;
    const int32_t *given;
    int32_t *experts;
} Routing;

static float dot(const float *a, const float *b, i64 width) {
    vec sums[2] = {0};
    float sum = 0;
    i64 i = 0;
    for (; i + PANEL <= width; i += PANEL)
        for (int half = 0; half < 2; half++) sums[half] += ((const vec *)(a + i))[half] * ((const vec *)(b + i))[half];
    for (; i < width; i++) sum += a[i] * b[i];
    for (int lane = 0; lane < LANES; lane++) sum += sums[0][lane] + sums[1][lane];
    return sum;
}

// Return the index of the largest value that is not yet taken, and mark it as taken.
static i64 take_best(const float *values, char *taken, i64 count) {
    i64 best = -1;
    for (i64 i = 0; i < count; i++)
        if (!taken[i] && (best < 0 || values[i] > values[best])) best = i;
    taken[best] = 1;
    return best;
}

static void score_task(const void *argument, i64 index) {
    const Routing *job = argument;
    i64 across_experts = CEIL(job->count, EXPERTS_AT_ONCE);
    i64 first_token = index / across_experts * TOKENS_AT_ONCE, first_expert = index % across_experts * EXPERTS_AT_ONCE;
    for (i64 e = first_expert; e < MIN(job->count, first_expert + EXPERTS_AT_ONCE); e++)
        for (i64 token = first_token; token < MIN(job->tokens, first_token + TOKENS_AT_ONCE); token++)
            job->scores[token * job->count + e] = dot(job->x + token * job->stride, job->gate + e * job->hidden, job->hidden);
}

// The score of a logit. A softmax, whose largest logit is `top`, is still to be divided by the sum.
static float score(float logit, float top, i64 scoring) {
    if (scoring == SQRT_SOFTPLUS) return sqrtf(MAX(logit, 0) + log1pf(expf(-fabsf(logit))));
    return scoring == SIGMOID ? 1 / (1 + expf(-logit)) : expf(logit - top);
}

static void route_task(const void *argument, i64 token) {
    const Routing *job = argument;
    i64 count = job->count, size = count / job->groups;
    float *scores = job->scores + token * count, merit[count], ranks[job->groups], top = -INFINITY, sum = 0;
    char taken[count], open[job->groups];
    for (i64 e = 0; job->offsets && e < count; e++) scores[e] += job->offsets[token * count + e];
    for (i64 e = 0; e < count; e++) top = MAX(top, scores[e]);
    for (i64 e = 0; e < count; e++) sum += scores[e] = score(scores[e], top, job->scoring);
    for (i64 e = 0; e < count; e++) merit[e] = (scores[e] /= job->scoring == SOFTMAX ? sum : 1) + job->bias[e];

    memset(taken, 0, count), memset(open, 0, job->groups), memset(ranks, 0, sizeof(ranks));
    for (i64 g = 0; g < job->groups; g++)
        for (i64 n = 0; n < job->best_per_group; n++)
            ranks[g] += merit[g * size + take_best(merit + g * size, taken + g * size, size)];
    for (i64 n = 0; n < MIN(job->groups, job->groups_chosen); n++) take_best(ranks, open, job->groups);
    for (i64 e = 0; e < count; e++) taken[e] = !open[e / size];

    int32_t *experts = job->experts + token * job->chosen;
    sum = 1e-20f;
    for (i64 n = 0; n < job->chosen; n++) {
        experts[n] = job->given ? job->given[token * job->chosen + n] : take_best(merit, taken, count);
        sum += scores[experts[n]];
    }
    for (i64 n = 0; n < job->chosen; n++)
        job->weights[token * job->chosen + n] = scores[experts[n]] / (job->normalize ? sum : 1) * job->scale;
}

void route(Pool *pool, const float *x, i64 tokens, i64 stride, const float *gate, const float *bias, i64 count, i64 hidden,
           i64 chosen, i64 groups, i64 groups_chosen, i64 best_per_group, i64 scoring, i64 normalize, double scale,
           const int32_t *given, const float *offsets, int32_t *experts, float *weights) {
    Routing job = {x, gate, bias, offsets, tokens, stride, hidden, count, chosen, groups, groups_chosen, best_per_group, scoring,
                   normalize, scale, malloc(tokens * count * sizeof(float) + 1), weights, given, experts};
    pool_run(pool, score_task, &job, CEIL(tokens, TOKENS_AT_ONCE) * CEIL(count, EXPERTS_AT_ONCE));
    pool_run(pool, route_task, &job, tokens);
    free(job.scores);
}
