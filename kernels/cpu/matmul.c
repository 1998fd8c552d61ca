// Linear layers and experts. Weights are [matrix][panel][input][PANEL columns]; a panel's first vector holds
// its even columns and the second its odd ones, which for a gated matrix are the gate and the up rows.
#include "narrow.h"

#define BLOCK_ROWS (8 * TILE)  // The input rows that stay in the L2 cache while panels stream past.
#define TASK_BYTES (128 << 10)

typedef struct { const char *data; i64 format, count, outputs, inputs; } Weights;
typedef struct { const float *x; float *y; } Row;
typedef struct { i64 matrix, first, rows; } Block;
typedef struct {
    Weights weights;
    const Row *rows;
    const Block *blocks;
    i64 gated, panels, panel_bytes, panels_per_task, tasks_per_block;
} Product;

i64 panel_width(void) { return PANEL; }

INLINE void multiply_tile(const int count, const Product *job, const Row *rows, int format, const void *panel,
                          i64 column, svec *wide, int keep, Ahead ahead) {
    const float *x[TILE];
    vec sums[TILE][2];
    for (int row = 0; row < count; row++) x[row] = rows[row].x, sums[row][0] = sums[row][1] = splat(0);
    if (format == FP8) tile_fp8(count, x, panel, job->weights.inputs, sums);
    else if (format == NARROW) tile_narrow(count, x, panel, job->weights.inputs, sums, wide, keep, ahead);
    else if (format == BF16) tile(count, 1, x, 1, panel, job->weights.inputs, sums, ahead);
    else tile(count, 0, x, 1, panel, job->weights.inputs, sums, ahead);
    i64 width = MIN(PANEL, job->weights.outputs - column);
#pragma GCC unroll 8
    for (int row = 0; row < count; row++) {
        vec even = sums[row][0], odd = sums[row][1];
        float result[PANEL];
        if (job->gated) *(vec *)result = even / (1 + exponential(-even)) * odd;
        else for (int lane = 0; lane < LANES; lane++) result[2 * lane] = even[lane], result[2 * lane + 1] = odd[lane];
        memcpy(rows[row].y + (column >> job->gated), result, (width >> job->gated) * sizeof(float));
    }
}

static void multiply_task(const void *argument, i64 index) {
    const Product *job = argument;
    Block block = job->blocks[index / job->tasks_per_block];
    i64 first = index % job->tasks_per_block * job->panels_per_task;
    svec wide[job->weights.format == NARROW && block.rows > TILE ? job->weights.inputs : RUN] __attribute__((aligned(64)));
    for (i64 p = first; p < MIN(first + job->panels_per_task, job->panels); p++) {
        int format = job->weights.format;
        const void *panel = job->weights.data + (block.matrix * job->panels + p) * job->panel_bytes;
        // With several tiles, each fetches its share of the next panel, so that memory never waits for arithmetic.
        i64 share = job->panel_bytes / CEIL(block.rows, TILE), lead = block.rows > TILE ? job->panel_bytes : 4096;
        Ahead ahead = {(const char *)panel + lead, CEIL(share, MAX(1, job->weights.inputs))};
        // Even tiles: 7 rows as 4 and 3 keep the multipliers busier than 6 and 1.
        for (i64 row = 0, tiles = CEIL(block.rows, TILE); tiles; tiles--) {
            i64 count = CEIL(block.rows - row, tiles);
            const Row *rows = job->rows + block.first + row;
#define CASE(n) case n: multiply_tile(MIN(n, TILE), job, rows, format, panel, p * PANEL, wide, tiles > 1, ahead); break;
            switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
            row += count, ahead.start += share;
            if (format == NARROW) format = BF16, panel = wide;
        }
    }
}

// Rows starts[m] to starts[m + 1] go through matrix m.
static void multiply(Pool *pool, Weights weights, i64 gated, const Row *rows, const i64 *starts) {
    Block *blocks = malloc((weights.count + starts[weights.count] / BLOCK_ROWS + 1) * sizeof(Block));
    i64 count = 0;
    for (i64 m = 0; m < weights.count; m++)
        for (i64 row = starts[m]; row < starts[m + 1]; row += BLOCK_ROWS)
            blocks[count++] = (Block){m, row, MIN(BLOCK_ROWS, starts[m + 1] - row)};
    Product job = {weights, rows, blocks, gated, CEIL(weights.outputs, PANEL)};
    job.panel_bytes = weights.format == FP8 ? CEIL(weights.inputs, FP8_BLOCK) * (FP8_BLOCK + 4) * PANEL
                                            : weights.inputs * PANEL * (weights.format == BF16 ? 2 : 4);
    if (weights.format == NARROW) job.panel_bytes = narrow_bytes(weights.inputs);
    job.panels_per_task = MAX(1, TASK_BYTES / MAX(1, job.panel_bytes));
    job.tasks_per_block = CEIL(job.panels, job.panels_per_task);
    pool_run(pool, multiply_task, &job, count * job.tasks_per_block);
    free(blocks);
}

// y[token][m] = x[token][m] times matrix m; with `gated`, through SwiGLU and so half as wide.
void linear(Pool *pool, const char *data, i64 format, i64 count, i64 outputs, i64 inputs, i64 gated,
            const float *x, i64 tokens, i64 token_stride, i64 matrix_stride, float *y) {
    Row *rows = malloc((count * tokens + 1) * sizeof(Row));
    i64 starts[count + 1];
    for (i64 m = 0; m <= count; m++) starts[m] = m * tokens;
    for (i64 m = 0; m < count; m++)
        for (i64 t = 0; t < tokens; t++)
            rows[m * tokens + t] = (Row){x + t * token_stride + m * matrix_stride, y + (t * count + m) * (outputs >> gated)};
    multiply(pool, (Weights){data, format, count, outputs, inputs}, gated, rows, starts);
    free(rows);
}

typedef struct { const int32_t *experts; const float *weights, *results; float *y; i64 count, chosen, hidden; } Mix;

static void mix_task(const void *argument, i64 token) {
    const Mix *job = argument;
    float *restrict y = memset(job->y + token * job->hidden, 0, job->hidden * sizeof(float));
    for (i64 pair = token * job->chosen; pair < (token + 1) * job->chosen; pair++)
        if (job->experts[pair] >= 0 && job->experts[pair] < job->count)
            for (i64 i = 0; i < job->hidden; i++) y[i] += job->weights[pair] * job->results[pair * job->hidden + i];
}

// Each expert's weights are read once, for all the tokens that chose it. scratch: tokens * chosen * (hidden + width).
void moe(Pool *pool, const char *gate_up, const char *down, i64 format, i64 down_format, i64 count, i64 hidden,
         i64 width, const float *x, i64 tokens, const int32_t *experts, const float *weights, i64 chosen, float *scratch,
         float *y) {
    i64 pairs = tokens * chosen, starts[count + 2];
    memset(starts, 0, sizeof(starts));
    for (i64 pair = 0; pair < pairs; pair++)
        if (experts[pair] >= 0 && experts[pair] < count) starts[experts[pair] + 2]++;
    for (i64 e = 0; e < count; e++) starts[e + 2] += starts[e + 1];
    Row *in = malloc((2 * pairs + 1) * sizeof(Row)), *out = in + pairs;
    for (i64 pair = 0; pair < pairs; pair++) {
        if (experts[pair] < 0 || experts[pair] >= count) continue;
        i64 place = starts[experts[pair] + 1]++;
        in[place] = (Row){x + pair / chosen * hidden, scratch + pairs * hidden + place * width};
        out[place] = (Row){in[place].y, scratch + pair * hidden};
    }
    multiply(pool, (Weights){gate_up, format, count, 2 * width, hidden}, 1, in, starts);
    multiply(pool, (Weights){down, down_format, count, hidden, width}, 0, out, starts);
    pool_run(pool, mix_task, &(Mix){experts, weights, scratch, y, count, chosen, hidden}, tokens);
    free(in);
}
