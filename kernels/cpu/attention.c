// Attention with a running softmax: its tasks, and the float32 kernel. There, query rows (token, head) lie across the lanes
// of a vector, so the softmax needs no sum across lanes, and both matmuls use the same register tile as a linear layer.
#include "amx.h"
#include "attention.h"

#define KEYS 48    // Keys per block; a multiple of TILE.
#define PANELS 4   // Panels of query rows that share one dequantized block of keys.
#define BF16_ROWS 256  // The query rows in one task of the bf16 kernel.
#define DECODED 16 // The most tokens of one sequence that count as a decode with its drafts.

static int is_decode(i64 tokens, i64 causal) { return tokens == 1 || (causal && tokens && tokens <= DECODED); }
static i64 splits_of(i64 keys, i64 least_share, i64 most) { return MAX(1, MIN(most, keys / least_share)); }
static i64 share_of(i64 keys, i64 splits) { return CEIL(CEIL(keys, KEYS), splits) * KEYS; }

// Fold one block of keys into one panel of queries. A lane sees a window of the block's first `visible` keys.
// When the rows fill only one of the panel's halves, the compiler drops the other's work.
// Meanwhile it prefetches the cache rows that come `next`.
INLINE void absorb(const int halves, const Job *job, const float *query, const float *keys, i64 count, const ivec visible[2],
                   vec peak[2], vec mass[2], vec (*values)[2], const Ahead next[KEYS]) {
    vec scores[KEYS][2], shrink[2];
    const float *x[TILE];
    i64 depth = job->parts[0].width + job->parts[1].width;
    for (i64 key = 0; key < count; key += TILE) {
        vec sums[TILE][2] = {0};
        for (int row = 0; row < TILE; row++) x[row] = keys + MIN(key + row + 1, count) * job->width - depth;
        tile(TILE, x, 1, query, depth, sums, (Ahead){(const char *)query + 2048, 128});
        for (int row = 0; row < TILE; row++)
            for (int half = 0; half < halves; half++) {
                uvec age = (uvec)(visible[half] - (int)(key + row + 1));  // A key from the future wraps round.
                scores[key + row][half] = choose(age < (uint32_t)job->window, sums[row][half], splat(-INFINITY));
            }
    }
    for (int half = 0; half < halves; half++) {
        vec top = peak[half];
        for (i64 key = 0; key < count; key++) top = larger(top, scores[key][half]);
        shrink[half] = exponential(peak[half] - top);
        vec sum = mass[half] * shrink[half];
        for (i64 key = 0; key < count; key++) sum += scores[key][half] = exponential(scores[key][half] - top);
        peak[half] = top, mass[half] = sum;
    }
    for (i64 column = 0; column < job->value_width; column += TILE) {
        vec sums[TILE][2] = {0};
        for (int row = 0; row < TILE; row++) {
            x[row] = keys + MIN(column + row, job->value_width - 1);
            for (int half = 0; half < halves; half++) sums[row][half] = values[column + row][half] * shrink[half];
        }
        tile(TILE, x, job->width, scores, count, sums, next[column / TILE % KEYS]);
        for (int row = 0; row < TILE; row++)
            for (int half = 0; half < halves; half++) values[column + row][half] = sums[row][half];
    }
}

static void attend_float32(const Job *job, Rows rows, i64 split, i64 first, i64 end) {
    i64 panels = CEIL(rows.rows, PANEL), depth = job->parts[0].width + job->parts[1].width;
    _Alignas(64) float query[panels][depth][PANEL], keys[KEYS * job->width];
    vec values[panels][job->value_width + TILE][2] __attribute__((aligned(64))), peak[panels][2], mass[panels][2];
    int32_t visible[PANELS * PANEL] = {0};
    memset(query, 0, sizeof(query)), memset(values, 0, sizeof(values)), memset(mass, 0, sizeof(mass));
    for (i64 p = 0; p < panels; p++) peak[p][0] = peak[p][1] = splat(LOW);

    for (i64 row = 0; row < rows.rows; row++) {
        Query own = query_of(job, rows, row, split);
        float elements[depth];
        gather(job->parts, 2, own.token, own.head, job->scale, elements);
        for (i64 i = 0; i < depth; i++) query[row / PANEL][i][row % PANEL] = elements[i];
        visible[row] = own.visible;
    }

    first += MAX(0, visible[0] - job->window - first) / KEYS * KEYS;
    for (; first < end; first += KEYS) {
        i64 count = MIN(KEYS, end - first);
        Ahead next[KEYS];
        for (i64 key = 0; key < count; key++) widen_row(job, rows, first + key, keys + key * job->width);
        for (i64 key = 0; key < KEYS; key++) {
            const char *row = job->cache ? row_of(job, rows.sequence, MIN(first + KEYS + key, end - 1)) : (const char *)keys;
            next[key] = (Ahead){row + rows.group * job->group_bytes, job->group_bytes / KEYS};
        }
        for (i64 p = 0; p < panels; p++) {
            const ivec *limit = (const ivec *)(visible + p * PANEL);
            ivec left[2] = {limit[0] - (int)first, limit[1] - (int)first};
            if (rows.rows - p * PANEL > LANES) absorb(2, job, query[p][0], keys, count, left, peak[p], mass[p], values[p], next);
            else absorb(1, job, query[p][0], keys, count, left, peak[p], mass[p], values[p], next);
        }
    }

    for (i64 row = 0; row < rows.rows; row++) {
        i64 p = row / PANEL, half = row % PANEL / LANES, lane = row % LANES, target = query_of(job, rows, row, split).target;
        float sum = mass[p][half][lane], inverse = sum == 0 ? 0 : 1 / sum;
        job->lse[target] = peak[p][half][lane] + logf(sum);
        for (i64 i = 0; i < job->value_width; i++) job->out[target * job->value_width + i] = values[p][i][half][lane] * inverse;
    }
}

static void attend_task(const void *argument, i64 index) {
    const Job *job = argument;
    Rows rows = job->work[index / job->splits];
    i64 split = index % job->splits;
    if (!rows.rows) return attend_by_key(job, rows.sequence, rows.first, split, rows.splits);
    i64 seen = MAX(0, query_of(job, rows, rows.rows - 1, split).visible), share = share_of(seen, rows.splits);
    i64 first = split * share, end = MIN(seen, first + share);
#if BF16_DOT
    if (job->terms) return attend_bf16(job, rows, split, first, end);
#endif
    attend_float32(job, rows, split, first, end);
}

typedef struct { const Job *job; float *out, *lse; } Merge;

// Combine the splits' results for one row by their log-sum-exps.
static void merge_task(const void *argument, i64 row) {
    const Merge *merge = argument;
    const Job *job = merge->job;
    i64 width = job->value_width, end = job->splits * job->total;
    float top = LOW, sum = 0;
    for (i64 at = row; at < end; at += job->total) top = MAX(top, job->lse[at]);
    for (i64 at = row; at < end; at += job->total) sum += expf(job->lse[at] - top);
    merge->lse[row] = top + logf(sum);
    float *restrict merged = memset(merge->out + row * width, 0, width * sizeof(float));
    for (i64 at = row; sum != 0 && at < end; at += job->total) {
        float weight = expf(job->lse[at] - top) / sum;
        for (i64 i = 0; i < width; i++) merged[i] += weight * job->out[at * width + i];
    }
}

// The query rows in each task of a sequence. A chunk of prefill is cut so that every thread gets the same share.
static i64 rows_per_task(const Job *job, i64 tokens, i64 threads) {
    i64 most = job->terms ? BF16_ROWS : PANELS * PANEL, rows = tokens * job->heads / job->groups;
    if (!tokens || is_decode(tokens, job->causal)) return most;
    i64 sharers = CEIL(threads, job->groups), tasks = CEIL(rows, most * sharers) * sharers;
    return MAX(most / 4, CEIL(rows, tasks * PANEL) * PANEL);
}

// If `deterministic`, every query row goes through all its keys in the one kernel, whatever else is in the step.
static void run(Pool *pool, Job job, i64 sequences, i64 deterministic, float *out, float *lse) {
    const int32_t *query_starts = job.query_starts, *lengths = job.lengths;
    i64 total = query_starts[sequences] * job.heads, groups = job.groups, per_group = job.heads / groups, causal = job.causal;
    i64 count = 0, tasks = 0, splits = 1, threads = pool_threads(pool);
    int by_key = !deterministic && job.cache && (job.parts[0].width + job.parts[1].width) % PANEL == 0 && job.value_width % PANEL == 0 && per_group < LANES / 2;
    // With too few query rows to occupy the threads, split the keys as well. Drafts do not count here.
    for (i64 s = 0; s < sequences; s++) {
        i64 tokens = query_starts[s + 1] - query_starts[s], decodes = is_decode(tokens, causal);
        tasks += decodes && by_key ? 1 : groups * CEIL((decodes ? 1 : tokens) * per_group, rows_per_task(&job, tokens, threads));
    }
    i64 most = deterministic ? 1 : 4 * (threads - 1) / MAX(1, tasks);
    Rows *work = malloc((query_starts[sequences] * groups + total / PANEL + 1) * sizeof(Rows));
    for (i64 s = 0; s < sequences; s++) {
        i64 tokens = query_starts[s + 1] - query_starts[s], decodes = is_decode(tokens, causal);
        i64 task_rows = rows_per_task(&job, tokens, threads);
        // A run of tokens reads the keys once. A draft's sums must be those of a plain decode at its position, so a
        // run of drafts ends where such a decode would split its keys differently.
        for (i64 start = 0, end; start < tokens; start = end) {
            end = decodes ? start + 1 : tokens;
            i64 seen = lengths[s] - tokens + end, own = splits_of(seen, decodes && by_key ? 16 : 2 * KEYS, most);
            splits = MAX(splits, own);
            if (decodes && by_key) {
                work[count++] = (Rows){s, own, 0, start};
                continue;
            }
            for (i64 next = seen + 1; end < tokens && splits_of(next, 2 * KEYS, most) == own; next++, end++)
                if (own > 1 && share_of(next, own) != share_of(seen, own)) break;
            for (i64 group = 0; group < groups; group++)
                for (i64 row = start * per_group; row < end * per_group; row += task_rows)
                    work[count++] = (Rows){s, own, group, row, MIN(task_rows, end * per_group - row)};
        }
    }
    float *partial = splits > 1 ? malloc(splits * total * (job.value_width + 1) * sizeof(float)) : NULL;
    job.work = work, job.splits = splits, job.total = total;
    job.out = partial ? partial + splits * total : out, job.lse = partial ? partial : lse;
    pool_run(pool, attend_task, &job, count * splits);
    if (partial) pool_run(pool, merge_task, &(Merge){&job, out, lse}, total);
    free(partial), free(work);
}

// Whether attention may have `terms`. Without AMX, Intel's processors multiply bf16 no faster than float32.
i64 attends_in_bf16(void) {
#if AMX
    return amx_permitted() || !__builtin_cpu_is("intel");
#elif BF16_DOT
    return !__builtin_cpu_is("intel");
#else
    return 0;
#endif
}

void attend(Pool *pool, const float *first, i64 first_token, i64 first_head, i64 first_width,
            const float *second, i64 second_token, i64 second_head, i64 second_width, i64 heads,
            const char *cache, i64 type, i64 page_size, i64 groups, i64 width, i64 value_width,
            i64 sequences, const int32_t *query_starts, const int32_t *lengths, const int32_t *page_starts,
            const int32_t *pages, i64 causal, i64 window, i64 terms, i64 deterministic, double scale, float *out, float *lse) {
    Job job = {{{first, first_token, first_head, first_width}, {second, second_token, second_head, second_width}}, {{0}},
               cache, type, page_size, groups, group_bytes(type, width), width, value_width, heads, causal, window, terms,
               query_starts, lengths, page_starts, pages, scale};
    run(pool, job, sequences, deterministic, out, lse);
}

// Attention to keys and values that each head has for itself. The query is as wide as the key's two parts together.
void attend_expanded(Pool *pool, const float *query, i64 query_token, i64 query_head, i64 query_width,
                     const float *key, i64 key_token, i64 key_head, i64 key_width,
                     const float *rope, i64 rope_token, i64 rope_head, i64 rope_width,
                     const float *value, i64 value_token, i64 value_head, i64 value_width, i64 heads,
                     i64 sequences, const int32_t *query_starts, const int32_t *lengths, const int32_t *key_starts,
                     i64 causal, i64 terms, double scale, float *out, float *lse) {
    Job job = {{{query, query_token, query_head, query_width}},
               {{value, value_token, value_head, value_width}, {key, key_token, key_head, key_width}, {rope, rope_token, rope_head, rope_width}},
               .type = FLOAT32, .groups = heads, .width = value_width + query_width, .value_width = value_width, .heads = heads,
               .causal = causal, .window = 1 << 30, .terms = terms, .query_starts = query_starts, .lengths = lengths,
               .page_starts = key_starts, .scale = scale};
    run(pool, job, sequences, 0, out, lse);
}
