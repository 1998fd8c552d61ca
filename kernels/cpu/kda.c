// Kimi Delta Attention, with the state that kernels/kda.py describes. A task is one head of one sequence.
// Prefill, decode and drafts all take one token at a time through the same code, and so give the same bits.
#include "vector.h"

#define L2_EPSILON 1e-6f
#define USUAL_WIDTH 128
#define STRIP (TILE > 6 ? 8 : 4)  // The vectors of a row whose two sums stay in registers.
#define TOKENS_AHEAD 2
#define EACH_VECTOR(i, width) for (i64 i = 0; i < (width); i += LANES)

enum { QUERY, KEY, VALUE, DECAY, BETA, GATE, INPUTS };  // The ring holds all but the gate.

typedef struct {
    const float *inputs[INPUTS];
    i64 strides[INPUTS];
    const float *convolution, *decay_rate, *decay_bias, *norm;
    float *matrix, *recent, *folded;
    const int32_t *query_starts, *lengths, *states;
    i64 heads, width, taps, drafts, bounded;
    float lower_bound, epsilon, *out;
} Job;

// One head of one sequence. Its step begins at position `start`, which is row `first` of the batch.
typedef struct { const Job *job; i64 head, first, start; float *ring; i64 ring_rows, ring_stride; } Head;

// A row's last vector may be partial. `left` counts the values from here to the row's end.
INLINE vec load(const float *from, i64 left) {
    if (left >= LANES) return *(const vec *)from;
    vec values = {0};
    for (i64 lane = 0; lane < left; lane++) values[lane] = from[lane];
    return values;
}

INLINE void store(float *to, vec values, i64 left) {
    if (left >= LANES) *(vec *)to = values;
    else for (i64 lane = 0; lane < left; lane++) to[lane] = values[lane];
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

// max(x, 0) + log(1 + e^-|x|), with the logarithm from the series of artanh.
INLINE vec softplus(vec x) {
    vec small = exponential(-larger(x, -x)), z = small / (2 + small), s = z * z;
    vec series = 1 + s * (1 / 3.f + s * (1 / 5.f + s * (1 / 7.f + s * (1 / 9.f + s * (1 / 11.f + s * (1 / 13.f))))));
    return larger(x, splat(0)) + 2 * z * series;
}

INLINE float dot(const float *a, const float *b, const i64 width) {
    vec sum = {0};
    EACH_VECTOR(i, width) sum += load(a + i, width - i) * load(b + i, width - i);
    return across(sum);
}

INLINE float *in_ring(const Head *head, int part, i64 position, const i64 width) {
    return head->ring + (position + head->ring_rows) % head->ring_rows * head->ring_stride + part * width;
}

// Where one input of the token at this position is: in the batch, or for an earlier token in the ring.
INLINE const float *input(const Head *head, int part, i64 position, const i64 width) {
    if (position < head->start) return in_ring(head, part, position, width);
    i64 row = head->first + position - head->start;
    return head->job->inputs[part] + row * head->job->strides[part] + head->head * (part == BETA ? 1 : width);
}

INLINE void convolve(const Head *head, int part, i64 position, const i64 width, float *out) {
    i64 taps = head->job->taps;
    const float *weights = head->job->convolution + (head->head * taps * 3 + part) * width, *rows[taps];
    for (i64 tap = 0; tap < taps; tap++) rows[tap] = input(head, part, position + 1 - taps + tap, width);
    EACH_VECTOR(i, width) {
        vec sum = {0};
        for (i64 tap = 0; tap < taps; tap++)
            sum += load(weights + tap * 3 * width + i, width - i) * load(rows[tap] + i, width - i);
        store(out + i, sum * sigmoid(sum), width - i);
    }
}

INLINE void normalize(float *x, const i64 width, float scale) {
    scale /= sqrtf(dot(x, x, width) + L2_EPSILON);
    EACH_VECTOR(i, width) store(x + i, load(x + i, width - i) * scale, width - i);
}

INLINE void find_decay(const Head *head, i64 position, const i64 width, float *decay) {
    const Job *job = head->job;
    const float *raw = input(head, DECAY, position, width), *bias = job->decay_bias + head->head * width;
    float rate = job->decay_rate[head->head];
    EACH_VECTOR(i, width) {
        vec x = load(raw + i, width - i) + load(bias + i, width - i);
        vec log_decay = job->bounded ? job->lower_bound * sigmoid(rate * x) : -rate * softplus(x);
        store(decay + i, exponential(log_decay), width - i);
    }
}

// Multiply the matrix by two vectors, in one pass from its first row to its last.
INLINE void read_matrix(const float *matrix, const i64 width, const float *key, const float *query, float *by_key,
                        float *by_query) {
    for (i64 first = 0; first < width; first += STRIP * LANES) {
        vec sums[STRIP][2] = {0};
        for (i64 row = 0; row < width; row++)
#pragma GCC unroll 8
            for (i64 j = 0, i = first; j < STRIP; j++, i += LANES) {
                vec values = load(matrix + row * width + i, width - i);
                sums[j][0] += key[row] * values;
                sums[j][1] += query[row] * values;
            }
#pragma GCC unroll 8
        for (i64 j = 0, i = first; j < STRIP; j++, i += LANES)
            store(by_key + i, sums[j][0], width - i), store(by_query + i, sums[j][1], width - i);
    }
}

// This pass goes from the last row to the first, so each pass begins with what the other left in the nearest cache.
INLINE void write_matrix(const float *from, float *to, const i64 width, const float *decay, const float *key,
                         const float *restrict correction, const float *ahead) {
    for (i64 row = width - 1; row >= 0; row--) {
        vec kept = splat(decay[row]), added = splat(key[row]);
#pragma GCC unroll 8
        EACH_VECTOR(i, width) {
            vec values = load(from + row * width + i, width - i) * kept + added * load(correction + i, width - i);
            store(to + row * width + i, values, width - i);
        }
        if (ahead) for (i64 i = 0; i < width; i += 16) __builtin_prefetch(ahead + (width - 1 - row) * width + i, 0, 2);
    }
}

// Norm and gate one token's output. `read` is what its query found before the token's own correction.
INLINE void write_output(const Head *head, i64 position, const i64 width, float *read, float overlap,
                         const float *correction) {
    const Job *job = head->job;
    EACH_VECTOR(i, width)
        store(read + i, load(read + i, width - i) + overlap * load(correction + i, width - i), width - i);
    float scale = 1 / sqrtf(dot(read, read, width) / width + job->epsilon);
    const float *gate = input(head, GATE, position, width);
    float *out = job->out + ((head->first + position - head->start) * job->heads + head->head) * width;
    EACH_VECTOR(i, width) {
        vec normed = load(read + i, width - i) * scale * load(job->norm + i, width - i);
        store(out + i, normed * sigmoid(load(gate + i, width - i)), width - i);
    }
}

// Take the token at this position from the matrix `from` to the matrix `to`, which may be the same one, or NULL.
INLINE void advance(const Head *head, i64 position, const i64 width, const float *from, float *to, const float *ahead) {
    float query[width], key[width], value[width], decay[width], decayed_key[width], decayed_query[width];
    float correction[width], read[width];
    convolve(head, QUERY, position, width, query);
    convolve(head, KEY, position, width, key);
    convolve(head, VALUE, position, width, value);
    find_decay(head, position, width, decay);
    normalize(query, width, 1 / sqrtf(width));
    normalize(key, width, 1);
    for (i64 i = 0; i < width; i++) decayed_key[i] = key[i] * decay[i], decayed_query[i] = query[i] * decay[i];

    read_matrix(from, width, decayed_key, decayed_query, correction, read);
    vec beta = sigmoid(splat(*input(head, BETA, position, width)));
    EACH_VECTOR(i, width)
        store(correction + i, beta * (load(value + i, width - i) - load(correction + i, width - i)), width - i);
    if (to) write_matrix(from, to, width, decay, key, correction, ahead);
    if (position >= head->start) write_output(head, position, width, read, dot(query, key, width), correction);
}

INLINE void prefetch_inputs(const Head *head, i64 position, const i64 width) {
    for (int part = 0; part < INPUTS; part++)
        for (i64 i = 0; i < (part == BETA ? 1 : width); i += 16)
            __builtin_prefetch(input(head, part, position, width) + i, 0, 2);
}

INLINE void log_inputs(const Head *head, i64 end, const i64 width) {
    for (i64 position = MAX(head->start, end - head->ring_rows); position < end; position++)
        for (int part = QUERY; part <= BETA; part++)
            memcpy(in_ring(head, part, position, width), input(head, part, position, width),
                   (part == BETA ? 1 : width) * sizeof(float));
}

INLINE void run_head(const Job *job, i64 sequence, i64 number, const i64 width) {
    i64 first = job->query_starts[sequence], tokens = job->query_starts[sequence + 1] - first;
    if (!tokens) return;
    i64 end = job->lengths[sequence], start = end - tokens, state = job->states[sequence];
    i64 ring_rows = job->taps - 1 + job->drafts, ring_width = 4 * width + 1;

    // The spare matrix takes the drafts. All three stand in for the state of a sequence that has none.
    _Alignas(64) float spare[width * width], spare_ring[ring_rows * ring_width], spare_folded;
    Head head = {job, number, first, start, spare_ring, ring_rows, ring_width};
    float *matrix = spare, *folded = &spare_folded;
    if (state >= 0) {
        matrix = job->matrix + (state * job->heads + number) * width * width;
        folded = job->folded + state * job->heads + number;
        head.ring = job->recent + (state * ring_rows * job->heads + number) * ring_width;
        head.ring_stride *= job->heads;
    }
    if (state < 0 || start == 0) {
        memset(matrix, 0, sizeof spare);
        for (i64 row = 0; row < ring_rows; row++)
            memset(head.ring + row * head.ring_stride, 0, ring_width * sizeof(float));
        *folded = 0;
    }

    i64 accepted = MIN(MAX(start - (i64)*folded, 0), job->drafts);
    i64 certain = tokens > 1 + job->drafts ? end : start + 1;
    const float *from = matrix, *next_head = matrix + width * width;
    for (i64 position = start - accepted; position < end; position++) {
        float *to = position < certain ? matrix : position + 1 < end ? spare : NULL;
        if (position + TOKENS_AHEAD < end) prefetch_inputs(&head, position + TOKENS_AHEAD, width);
        advance(&head, position, width, from, to, position + 1 == certain ? next_head : NULL);
        from = to;
    }
    log_inputs(&head, end, width);
    *folded = certain;
}

static void head_task(const void *argument, i64 index) {
    const Job *job = argument;
    if (job->width == USUAL_WIDTH) run_head(job, index / job->heads, index % job->heads, USUAL_WIDTH);
    else run_head(job, index / job->heads, index % job->heads, job->width);
}

void kda(Pool *pool, const float *query, i64 query_stride, const float *key, i64 key_stride, const float *value,
         i64 value_stride, const float *decay, i64 decay_stride, const float *beta, i64 beta_stride, const float *gate,
         i64 gate_stride, const float *convolution, const float *decay_rate, const float *decay_bias, const float *norm,
         float *matrix, float *recent, float *folded, i64 sequences, const int32_t *query_starts,
         const int32_t *lengths, const int32_t *states, i64 heads, i64 width, i64 taps, i64 drafts, i64 bounded,
         double lower_bound, double epsilon, float *out) {
    Job job = {{query, key, value, decay, beta, gate},
               {query_stride, key_stride, value_stride, decay_stride, beta_stride, gate_stride},
               convolution, decay_rate, decay_bias, norm, matrix, recent, folded, query_starts, lengths, states,
               heads, width, taps, drafts, bounded, lower_bound, epsilon, out};
    pool_run(pool, head_task, &job, sequences * heads);
}
