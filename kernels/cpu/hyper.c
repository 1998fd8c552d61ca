// Hyper-connections, as kernels/hyper.py defines them. The first pass mixes and projects a slab of columns at a time,
// so that the threads share the matrix even for one token. The second pass finishes each token.
#include "vector.h"

#define SLAB 256   // The columns of each stream in one task.
#define TOKENS 4   // A block of sums is this many tokens
#define OUTPUTS 3  // by this many outputs.
#define RUN 16     // The tokens in one task, which share its part of the matrix.

typedef struct {
    float *rows;
    i64 tokens, streams, hidden;
    const float *update, *pending;  // The last block's result and its coefficients, or NULL.
    float *lagging;                 // The weights to read by, which the block's own then replace, or NULL.
    const float *projection, *bias, *norm;
    float norm_epsilon, epsilon;
    i64 rounds;
    float *x, *coefficients;
    i64 outputs, slabs;
    float *partial;  // [tokens][slabs][outputs + 1]: the projections, and then the sum of squares.
} Hyper;

static float sum_of_squares(const float *x, i64 count) {
    vec squares = {0};
    float rest = 0;
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) squares += *(const vec *)(x + i) * *(const vec *)(x + i);
    for (; i < count; i++) rest += x[i] * x[i];
    return across(squares) + rest;
}

static void write_slab(const Hyper *job, i64 token, i64 first, i64 count) {
    i64 streams = job->streams, hidden = job->hidden;
    float *rows = job->rows + token * streams * hidden + first, old[streams][SLAB];
    const float *update = job->update + token * hidden + first, *weights = job->pending + token * streams * (streams + 1);
    for (i64 from = 0; from < streams; from++) memcpy(old[from], rows + from * hidden, count * sizeof(float));
    for (i64 to = 0; to < streams; to++) {
        float *restrict row = rows + to * hidden;
        for (i64 i = 0; i < count; i++) row[i] = weights[to] * update[i];
        for (i64 from = 0; from < streams; from++)
            for (i64 i = 0; i < count; i++) row[i] += weights[(from + 1) * streams + to] * old[from][i];
    }
}

// Past the last token or output, the last one is computed again.
static void project_block(const Hyper *job, i64 token, i64 output, i64 slab, i64 count) {
    i64 width = job->streams * job->hidden;
    const float *x[TOKENS], *w[OUTPUTS];
    for (int t = 0; t < TOKENS; t++) x[t] = job->rows + MIN(token + t, job->tokens - 1) * width;
    for (int o = 0; o < OUTPUTS; o++) w[o] = job->projection + MIN(output + o, job->outputs - 1) * width;
    vec sums[TOKENS][OUTPUTS] = {0};
    i64 whole = count / LANES * LANES;
    for (i64 first = slab * SLAB; first < width; first += job->hidden)
        for (i64 i = first; i < first + whole; i += LANES)
            for (int t = 0; t < TOKENS; t++)
                for (int o = 0; o < OUTPUTS; o++) sums[t][o] += *(const vec *)(x[t] + i) * *(const vec *)(w[o] + i);

    float totals[TOKENS][OUTPUTS];
    for (int t = 0; t < TOKENS; t++)
        for (int o = 0; o < OUTPUTS; o++) totals[t][o] = across(sums[t][o]);
    for (int t = 0; t < MIN(TOKENS, job->tokens - token); t++)
        for (int o = 0; o < MIN(OUTPUTS, job->outputs - output); o++) {
            for (i64 first = slab * SLAB; first < width; first += job->hidden)
                for (i64 i = first + whole; i < first + count; i++) totals[t][o] += x[t][i] * w[o][i];
            job->partial[((token + t) * job->slabs + slab) * (job->outputs + 1) + output + o] = totals[t][o];
        }
}

static void slab_task(const void *argument, i64 index) {
    const Hyper *job = argument;
    i64 slab = index % job->slabs, count = MIN(SLAB, job->hidden - slab * SLAB);
    i64 start = index / job->slabs * RUN, end = MIN(job->tokens, start + RUN);
    for (i64 first = start; first < end; first += TOKENS) {
        for (i64 token = first; token < MIN(end, first + TOKENS); token++) {
            if (job->update) write_slab(job, token, slab * SLAB, count);
            float squares = 0;
            for (i64 stream = 0; stream < job->streams; stream++)
                squares += sum_of_squares(job->rows + (token * job->streams + stream) * job->hidden + slab * SLAB, count);
            job->partial[(token * job->slabs + slab) * (job->outputs + 1) + job->outputs] = squares;
        }
        for (i64 output = 0; output < job->outputs; output += OUTPUTS) project_block(job, first, output, slab, count);
    }
}

// Divide each line of a square matrix by its sum. `step` leads along a line, and `next` to the next line.
static void normalize_lines(float *matrix, i64 size, i64 step, i64 next, float epsilon) {
    for (float *line = matrix; line < matrix + size * next; line += next) {
        float sum = 0;
        for (i64 i = 0; i < size; i++) sum += line[i * step];
        float inverse = 1 / (sum + epsilon);
        for (i64 i = 0; i < size; i++) line[i * step] *= inverse;
    }
}

static void sinkhorn(const float *logits, i64 size, i64 rounds, float epsilon, float *mix) {
    for (i64 row = 0; row < size * size; row += size) {
        float most = -INFINITY;
        for (i64 i = row; i < row + size; i++) most = MAX(most, logits[i]);
        for (i64 i = row; i < row + size; i++) mix[i] = expf(logits[i] - most);
    }
    normalize_lines(mix, size, 1, size, 0);
    for (i64 i = 0; i < size * size; i++) mix[i] += epsilon;
    for (i64 round = 0; round < rounds; round++) {
        if (round) normalize_lines(mix, size, 1, size, epsilon);
        normalize_lines(mix, size, size, 1, epsilon);
    }
}

static void token_task(const void *argument, i64 token) {
    const Hyper *job = argument;
    i64 streams = job->streams, hidden = job->hidden, outputs = job->outputs;
    float logits[outputs + 1];
    memset(logits, 0, sizeof(logits));
    for (i64 slab = 0; slab < job->slabs; slab++)
        for (i64 o = 0; o <= outputs; o++) logits[o] += job->partial[(token * job->slabs + slab) * (outputs + 1) + o];
    float inverse = 1 / sqrtf(logits[outputs] / (streams * hidden) + job->norm_epsilon);
    for (i64 o = 0; o < outputs; o++) logits[o] = logits[o] * inverse + job->bias[o];

    float *coefficients = job->coefficients + token * (outputs - streams), *restrict x = job->x + token * hidden;
    sinkhorn(logits + 2 * streams, streams, job->rounds, job->epsilon, coefficients + streams);
    memset(x, 0, hidden * sizeof(float));
    for (i64 stream = 0; stream < streams; stream++) {
        coefficients[stream] = 2 / (1 + expf(-logits[streams + stream]));
        float weight = 1 / (1 + expf(-logits[stream])) + job->epsilon;
        if (job->lagging) {
            float own = weight;
            weight = job->lagging[token * streams + stream];
            job->lagging[token * streams + stream] = own;
        }
        const float *row = job->rows + (token * streams + stream) * hidden;
        for (i64 i = 0; i < hidden; i++) x[i] += weight * row[i];
    }
    inverse = 1 / sqrtf(sum_of_squares(x, hidden) / hidden + job->norm_epsilon);
    for (i64 i = 0; i < hidden; i++) x[i] *= inverse * job->norm[i];
}

void read_streams(Pool *pool, float *rows, i64 tokens, i64 streams, i64 hidden, const float *update, const float *pending,
                  float *lagging, const float *projection, const float *bias, const float *norm, double norm_epsilon,
                  double epsilon, i64 rounds, float *x, float *coefficients) {
    Hyper job = {rows, tokens, streams, hidden, update, pending, lagging, projection, bias, norm, norm_epsilon, epsilon,
                 rounds, x, coefficients, streams * (streams + 2), CEIL(hidden, SLAB)};
    job.partial = malloc(tokens * job.slabs * (job.outputs + 1) * sizeof(float));
    pool_run(pool, slab_task, &job, CEIL(tokens, RUN) * job.slabs);
    pool_run(pool, token_task, &job, tokens);
    free(job.partial);
}
