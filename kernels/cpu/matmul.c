// Linear layers and experts. Weights are [matrix][panel][input][PANEL columns]; a panel's first vector holds
// its even columns and the second its odd ones, which for a gated matrix are the gate and the up rows.
#include "floats.h"

#define FEWEST_ROWS 48  // The bounds of a block's rows. With fewer, unpacking the weights would take too large a share.
#define MOST_ROWS 384

typedef struct { const char *data; i64 format; const Codec *codec; i64 count, outputs, inputs; } Weights;
enum { UNGATED, SWIGLU, CLAMPED_INPUTS, CLAMPED_SILU, SITU };  // As `Gating` in types.py.
typedef struct { i64 gating; float gate_limit, up_limit; } Activation;
typedef struct { const void *x; float *y; } Row;
typedef struct { i64 matrix, first, rows; } Block;
typedef struct {
    Weights weights;
    const Row *rows;
    const Block *blocks;
    const Tuning *tuning;
    Activation activation;
    i64 gated, panels, panel_bytes, panels_per_task, tasks_per_block;
} Product;

i64 panel_width(void) { return PANEL; }

INLINE vec times_sigmoid(vec value, vec x) { return value / (1 + exponential(-x)); }
INLINE vec at_most(vec x, float limit) { return choose(x > limit, splat(limit), x); }
INLINE vec clamped(vec x, float limit) { return -at_most(-at_most(x, limit), limit); }

// limit * tanh(x / limit). Near zero the closed form cancels, so a series serves there.
INLINE vec soft_clamped(vec x, float limit) {
    vec y = x * (1 / limit), square = y * y;
    vec series = x * (1 + square * (-1 / 3.f + square * (2 / 15.f - square * (17 / 315.f))));
    return choose(square < 0.04f, series, limit - 2 * limit / (1 + exponential(2 * y)));
}

INLINE vec activate(Activation how, vec gate, vec up) {
    if (how.gating == SWIGLU) return times_sigmoid(gate, gate) * up;
    if (how.gating == SITU) return times_sigmoid(soft_clamped(gate, how.gate_limit), gate) * soft_clamped(up, how.up_limit);
    if (how.gating == CLAMPED_INPUTS) gate = at_most(gate, how.gate_limit);
    // SiLU never exceeds a positive input, so this second limit changes nothing after the first.
    return at_most(times_sigmoid(gate, gate), how.gate_limit) * clamped(up, how.up_limit);
}

INLINE void store(const Product *job, float *y, i64 column, const vec sums[2]) {
    vec even = sums[0], odd = sums[1];
    float result[PANEL];
    if (job->gated) *(vec *)result = activate(job->activation, even, odd);
    else for (int lane = 0; lane < LANES; lane++) result[2 * lane] = even[lane], result[2 * lane + 1] = odd[lane];
    y += column >> job->gated;
    if (column + PANEL > job->weights.outputs) memcpy(y, result, ((job->weights.outputs - column) >> job->gated) * sizeof(float));
    else for (int half = 0; half < 2 - job->gated; half++) ((vec *)y)[half] = ((vec *)result)[half];
}

static void multiply_task(const void *argument, i64 index) {
    const Product *job = argument;
    Block block = job->blocks[index / job->tasks_per_block];
    const Row *rows = job->rows + block.first;
    const void *x[MOST_ROWS];
    _Alignas(64) vec sums[MOST_ROWS][2];
    for (i64 row = 0; row < block.rows; row++) x[row] = rows[row].x;
    i64 first = index % job->tasks_per_block * job->panels_per_task;
    vec (*widened)[2] = job->weights.format == WIDENED ? malloc((job->weights.inputs + CHUNK) * sizeof(*widened)) : NULL;
    for (i64 p = first; p < MIN(first + job->panels_per_task, job->panels); p++) {
        const void *panel = job->weights.data + (block.matrix * job->panels + p) * job->panel_bytes;
        const Codec *codec = job->weights.codec;
        if (widened) codec->widen(panel, job->weights.inputs, widened), codec = &float_codecs[FLOAT32], panel = widened;
        for (i64 row = 0; row < block.rows; row++)  // The rows' results lie far apart, and their stores would each miss.
            for (int i = 0; i < PANEL >> job->gated; i += 16) __builtin_prefetch(rows[row].y + (p * PANEL >> job->gated) + i, 1, 2);
        codec->multiply(panel, job->weights.inputs, x, block.rows, sums, job->tuning);
        for (i64 row = 0; row < block.rows; row++) store(job, rows[row].y, p * PANEL, sums[row]);
    }
    free(widened);
}

// Activations [tokens][heads][inputs] as a matmul reads them. Strides are in bytes.
typedef struct { const char *data; i64 token_stride, head_stride; void *owned; } Inputs;
typedef struct { Weights weights; Inputs from, to; i64 tokens, heads; } Rounding;

static void round_task(const void *argument, i64 index) {
    const Rounding *job = argument;
    for (i64 token = index * TILE; token < MIN(job->tokens, (index + 1) * TILE); token++)
        for (i64 head = 0; head < job->heads; head++) {
            const char *x = job->from.data + token * job->from.token_stride + head * job->from.head_stride;
            char *rounded = (char *)job->to.owned + token * job->to.token_stride + head * job->to.head_stride;
            job->weights.codec->round((const float *)x, job->weights.inputs, rounded);
        }
}

static int rounds(Weights weights) { return weights.format != WIDENED && weights.codec->round; }

// The caller frees `owned`. With a `head_stride` of 0, all matrices share a token's row.
static Inputs prepare(Pool *pool, Weights weights, const float *x, i64 tokens, i64 token_stride, i64 head_stride) {
    Inputs plain = {(const char *)x, token_stride * sizeof(float), head_stride * sizeof(float)};
    if (!rounds(weights)) return plain;
    i64 heads = head_stride ? weights.count : 1, bytes = weights.codec->rounded_bytes(weights.inputs);
    char *memory = aligned_alloc(64, (tokens * heads * bytes / 64 + 1) * 64);
    Inputs rounded = {memory, heads * bytes, head_stride ? bytes : 0, memory};
    pool_run(pool, round_task, &(Rounding){weights, plain, rounded, tokens, heads}, CEIL(tokens, TILE));
    return rounded;
}

// Rows starts[m] to starts[m + 1] go through matrix m.
static void multiply(Pool *pool, Weights weights, Activation activation, const Row *rows, const i64 *starts) {
    const Tuning *tuning = pool_tuning(pool);
    i64 row_bytes = rounds(weights) ? weights.codec->rounded_bytes(weights.inputs) : weights.inputs * (i64)sizeof(float);
    i64 count = 0, most = MAX(FEWEST_ROWS, MIN(MOST_ROWS, tuning->block_bytes / MAX(1, row_bytes)));
    Block *blocks = malloc((weights.count + starts[weights.count] / most + 1) * sizeof(Block));
    for (i64 m = 0; m < weights.count; m++)
        for (i64 row = starts[m], left = CEIL(starts[m + 1] - row, most); left; left--) {
            blocks[count] = (Block){m, row, CEIL(starts[m + 1] - row, left)};
            row += blocks[count++].rows;
        }
    Product job = {weights, rows, blocks, tuning, activation, activation.gating != UNGATED, CEIL(weights.outputs, PANEL)};
    job.panel_bytes = weights.codec->panel_bytes(weights.inputs);
    job.panels_per_task = MAX(1, tuning->task_bytes / MAX(1, job.panel_bytes));
    job.tasks_per_block = CEIL(job.panels, job.panels_per_task);
    pool_run(pool, multiply_task, &job, count * job.tasks_per_block);
    free(blocks);
}

// y[token][m] = x[token][m] times matrix m; if gated, through the activation and so half as wide.
void linear(Pool *pool, const char *data, i64 format, const Codec *codec, i64 count, i64 outputs, i64 inputs, i64 gating,
            double gate_limit, double up_limit, const float *x, i64 tokens, i64 token_stride, i64 matrix_stride, float *y) {
    Weights weights = {data, format, codec ?: &float_codecs[format], count, outputs, inputs};
    Inputs in = prepare(pool, weights, x, tokens, token_stride, matrix_stride);
    Row *rows = malloc((count * tokens + 1) * sizeof(Row));
    i64 starts[count + 1], gated = gating != UNGATED;
    for (i64 m = 0; m <= count; m++) starts[m] = m * tokens;
    for (i64 m = 0; m < count; m++)
        for (i64 t = 0; t < tokens; t++)
            rows[m * tokens + t] = (Row){in.data + t * in.token_stride + m * in.head_stride, y + (t * count + m) * (outputs >> gated)};
    multiply(pool, weights, (Activation){gating, gate_limit, up_limit}, rows, starts);
    free(rows), free(in.owned);
}

typedef struct { const int32_t *experts; const float *weights, *results; float *y; i64 count, chosen, hidden; } Mix;

static void mix_task(const void *argument, i64 token) {
    const Mix *job = argument;
    float *restrict y = memset(job->y + token * job->hidden, 0, job->hidden * sizeof(float));
    for (i64 pair = token * job->chosen; pair < (token + 1) * job->chosen; pair++)
        if (job->experts[pair] >= 0 && job->experts[pair] < job->count)
            for (i64 i = 0; i < job->hidden; i++) y[i] += job->weights[pair] * job->results[pair * job->hidden + i];
}

// Leave in starts[e + 1] the count of pairs that chose an expert before e. `starts` has count + 2 entries.
static void count_pairs(const int32_t *experts, i64 pairs, i64 count, i64 *starts) {
    memset(starts, 0, (count + 2) * sizeof(i64));
    for (i64 pair = 0; pair < pairs; pair++)
        if (experts[pair] >= 0 && experts[pair] < count) starts[experts[pair] + 2]++;
    for (i64 e = 0; e < count; e++) starts[e + 2] += starts[e + 1];
}

// Each expert's weights are read once, for all the tokens that chose it. scratch: tokens * chosen * (hidden + width).
void moe(Pool *pool, const char *gate_up_data, i64 format, const Codec *codec, const char *down_data, i64 down_format,
         const Codec *down_codec, i64 count, i64 hidden, i64 width, i64 gating, double gate_limit, double up_limit,
         const float *x, i64 tokens, const int32_t *experts, const float *weights, i64 chosen, float *scratch, float *y) {
    Weights gate_up = {gate_up_data, format, codec ?: &float_codecs[format], count, 2 * width, hidden};
    Weights down = {down_data, down_format, down_codec ?: &float_codecs[down_format], count, hidden, width};
    i64 pairs = tokens * chosen, starts[count + 2];
    count_pairs(experts, pairs, count, starts);
    Row *in = malloc((2 * pairs + 1) * sizeof(Row)), *out = in + pairs;
    Inputs first = prepare(pool, gate_up, x, tokens, hidden, 0);
    float *between = scratch + pairs * hidden;
    for (i64 pair = 0; pair < pairs; pair++) {
        if (experts[pair] < 0 || experts[pair] >= count) continue;
        i64 place = starts[experts[pair] + 1]++;
        in[place] = (Row){first.data + pair / chosen * first.token_stride, between + place * width};
        out[place].y = scratch + pair * hidden;
    }
    multiply(pool, gate_up, (Activation){gating, gate_limit, up_limit}, in, starts);
    Inputs second = prepare(pool, down, between, starts[count], width, 0);
    for (i64 place = 0; place < starts[count]; place++) out[place].x = second.data + place * second.token_stride;
    multiply(pool, down, (Activation){UNGATED}, out, starts);
    pool_run(pool, mix_task, &(Mix){experts, weights, scratch, y, count, chosen, hidden}, tokens);
    free(in), free(first.owned), free(second.owned);
}

// The parts of `moe`, for adapters. Here y[pair] = x[pair / per_row] times its expert's matrix.
void expert_linear(Pool *pool, const char *data, i64 format, const Codec *codec, i64 count, i64 outputs, i64 inputs,
                   const float *x, i64 x_rows, i64 per_row, const int32_t *experts, i64 pairs, float *y) {
    Weights weights = {data, format, codec ?: &float_codecs[format], count, outputs, inputs};
    i64 starts[count + 2];
    count_pairs(experts, pairs, count, starts);
    Inputs in = prepare(pool, weights, x, x_rows, inputs, 0);
    Row *rows = malloc((pairs + 1) * sizeof(Row));
    for (i64 pair = 0; pair < pairs; pair++)
        if (experts[pair] >= 0 && experts[pair] < count)
            rows[starts[experts[pair] + 1]++] = (Row){in.data + pair / per_row * in.token_stride, y + pair * outputs};
    multiply(pool, weights, (Activation){UNGATED}, rows, starts);
    free(rows), free(in.owned);
}

typedef struct { Activation activation; const float *x; i64 width; float *y; } Gated;

static void activate_task(const void *argument, i64 row) {
    const Gated *job = argument;
    for (i64 first = 0; first < job->width; first += LANES) {
        const float *x = job->x + 2 * (row * job->width + first);
        float *y = job->y + row * job->width + first;
        i64 lanes = MIN(LANES, job->width - first);
        vec gate = {0}, up = {0};
        if (lanes == LANES) for (int lane = 0; lane < LANES; lane++) gate[lane] = x[2 * lane], up[lane] = x[2 * lane + 1];
        else for (int lane = 0; lane < lanes; lane++) gate[lane] = x[2 * lane], up[lane] = x[2 * lane + 1];
        vec result = activate(job->activation, gate, up);
        if (lanes == LANES) *(vec *)y = result;
        else for (int lane = 0; lane < lanes; lane++) y[lane] = result[lane];
    }
}

void activate_rows(Pool *pool, i64 gating, double gate_limit, double up_limit, const float *x, i64 rows, i64 width, float *y) {
    pool_run(pool, activate_task, &(Gated){{gating, gate_limit, up_limit}, x, width, y}, rows);
}

void mix_experts(Pool *pool, const int32_t *experts, const float *weights, const float *results, i64 tokens, i64 chosen,
                 i64 hidden, i64 count, float *y) {
    pool_run(pool, mix_task, &(Mix){experts, weights, results, y, count, chosen, hidden}, tokens);
}
