// Attention with a running softmax: its tasks, and the float32 kernel. There, query rows (token, head) lie across the lanes
// of a vector, so the softmax needs no sum across lanes, and both matmuls use the same register tile as a linear layer.
#include "amx.h"
#include "attention.h"

#define PANELS 4   // Panels of query rows that share one dequantized block of keys.
#define BF16_ROWS 256  // The query rows in one task of the bf16 kernel.
#define DECODED 16 // The most tokens of one sequence that count as a decode with its drafts.
#define TOGETHER_BYTES 2048  // A decode in bf16 takes neighbouring groups in one task, to read this much of a row at once.
#define KEPT_BYTES (8 << 20)  // About how much the segments of one round may take.

// Sum a tile of scores as `attend_by_key` does: each of its lanes in turn, and then those as `across` adds them.
INLINE void tile_by_lane(const int halves, int bf16, const float *const *x, const vec *query, i64 depth, vec scores[TILE][2]) {
    vec parts[4][TILE][2] __attribute__((aligned(64)));
    i64 apart = element_of(bf16, 1, 0);
    for (int lane = 0; lane < LANES; lane++) {
        vec sums[TILE][2] = {0};
        for (i64 at = element_of(bf16, 0, lane); at < depth; at += PANEL)
#pragma GCC unroll 2
            for (int second = 0; second < 2; second++) {
                i64 own = at + second * apart;
                vec asked[2] = {query[2 * own], query[2 * own + 1]};
#pragma GCC unroll 8
                for (int row = 0; row < TILE; row++)
                    for (int half = 0; half < halves; half++) sums[row][half] += splat(x[row][own]) * asked[half];
            }
#pragma GCC unroll 8
        for (int row = 0; row < TILE; row++)
            for (int half = 0; half < halves; half++)
                if (lane < 4) parts[lane][row][half] = sums[row][half];
                else parts[lane % 4][row][half] += sums[row][half];
    }
#pragma GCC unroll 8
    for (int row = 0; row < TILE; row++)
        for (int half = 0; half < halves; half++)
            scores[row][half] = (parts[0][row][half] + parts[2][row][half]) + (parts[1][row][half] + parts[3][row][half]);
}

// Fold one block of keys into one panel of queries. A lane sees the last `seen` of the block's first `visible` keys.
// When the rows fill only one of the panel's halves, the compiler drops the other's work.
// Meanwhile it prefetches the cache rows that come `next`.
INLINE void absorb(const int halves, const Job *job, const float *query, const float *keys, i64 count, const ivec visible[2],
                   const uvec seen[2], vec peak[2], vec mass[2], vec (*values)[2], const Ahead next[KEYS]) {
    vec scores[KEYS][2] __attribute__((aligned(64))), shrink[2];
    const float *x[TILE];
    i64 depth = job->parts[0].width + job->parts[1].width;
    for (i64 key = 0; key < count; key += TILE) {
        vec sums[TILE][2] = {0};
        for (int row = 0; row < TILE; row++) x[row] = keys + MIN(key + row + 1, count) * job->width - depth;
        if (job->by_lane) tile_by_lane(halves, job->type == BF16, x, (const vec *)query, depth, sums);
        else tile(TILE, x, 1, query, depth, sums, (Ahead){(const char *)query + 2048, 128});
        for (int row = 0; row < TILE; row++)
            for (int half = 0; half < halves; half++) {
                uvec age = (uvec)(visible[half] - (int)(key + row + 1));  // A key from the future wraps round.
                scores[key + row][half] = choose(age < seen[half], sums[row][half], splat(-INFINITY));
            }
    }
    for (int half = 0; half < halves; half++) shrink[half] = weigh_keys(scores[0] + half, 2, count, peak + half, mass + half);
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

static void attend_float32(const Job *job, Rows rows, i64 slot, i64 start, i64 end) {
    i64 panels = CEIL(rows.rows, PANEL), depth = job->parts[0].width + job->parts[1].width;
    _Alignas(64) float query[panels][depth][PANEL], keys[KEYS * job->width];
    vec values[panels][job->value_width + PANEL][2] __attribute__((aligned(64))), peak[panels][2], mass[panels][2];
    int32_t visible[PANELS * PANEL] = {0}, seen[PANELS * PANEL] = {0}, targets[PANELS * PANEL];
    memset(query, 0, sizeof(query));
    for (i64 row = 0; row < rows.rows; row++) {
        Query own = query_of(job, rows, row);
        float elements[depth];
        gather(job->parts, 2, own.token, own.head, job->scale, elements);
        for (i64 i = 0; i < depth; i++) query[row / PANEL][i][row % PANEL] = elements[i];
        visible[row] = own.visible, seen[row] = own.visible - own.oldest, targets[row] = own.target;
    }

    for (; start < end; start += SEGMENT, slot++) {
        memset(values, 0, sizeof(values)), memset(mass, 0, sizeof(mass));
        for (i64 p = 0; p < panels; p++) peak[p][0] = peak[p][1] = splat(LOW);
        i64 stop = MIN(end, start + SEGMENT);
        for (i64 first = start + MAX(0, visible[0] - seen[0] - start) / KEYS * KEYS; first < stop; first += KEYS) {
            i64 count = MIN(KEYS, stop - first);
            Ahead next[KEYS];
            for (i64 key = 0; key < count; key++) widen_row(job, rows, first + key, keys + key * job->width);
            for (i64 key = 0; key < KEYS; key++) {
                const char *row = job->cache ? row_of(job, rows.sequence, MIN(first + count + key, end - 1)) : (const char *)keys;
                next[key] = (Ahead){row + rows.group * job->group_bytes, job->group_bytes / KEYS};
            }
            for (i64 p = 0; p < panels; p++) {
                const ivec *limit = (const ivec *)(visible + p * PANEL);
                const uvec *most = (const uvec *)(seen + p * PANEL);
                ivec left[2] = {limit[0] - (int)first, limit[1] - (int)first};
                if (rows.rows - p * PANEL > LANES) absorb(2, job, query[p][0], keys, count, left, most, peak[p], mass[p], values[p], next);
                else absorb(1, job, query[p][0], keys, count, left, most, peak[p], mass[p], values[p], next);
            }
        }
        for (i64 p = 0; p < panels; p++) {
            i64 count = MIN(PANEL, rows.rows - p * PANEL), vectors = CEIL(job->value_width, LANES);
            vec own[PANEL][vectors | 1];
            for (i64 v = 0; v < vectors; v++)
                for (i64 row = 0; row < count; row++)
                    for (int lane = 0; lane < LANES; lane++) ((float *)(own[row] + v))[lane] = ((const float *)values[p][v * LANES + lane])[row];
            for (i64 row = 0; row < count; row++)
                submit(job, slot, targets[p * PANEL + row], (Sum){((float *)peak[p])[row], ((float *)mass[p])[row]}, (float *)own[row]);
        }
    }
}

// Add a row's next segment to its result. Each sum has one product, so a compiler can fuse it in only one way.
static void merge(const Job *job, i64 target, Sum next, const float *restrict values) {
    Sum *sum = job->sums + target;
    float *restrict out = job->out + target * job->value_width;
    if (next.mass == 0) return;
    if (sum->mass == 0) {
        *sum = next;
        memcpy(out, values, job->value_width * sizeof(float));
        return;
    }
    int rises = next.peak > sum->peak;
    float shrink = expf(-fabsf(next.peak - sum->peak));
    *sum = rises ? (Sum){next.peak, next.mass + sum->mass * shrink} : (Sum){sum->peak, sum->mass + next.mass * shrink};
    if (rises) for (i64 i = 0; i < job->value_width; i++) out[i] = values[i] + out[i] * shrink;
    else for (i64 i = 0; i < job->value_width; i++) out[i] += values[i] * shrink;
}

void submit(const Job *job, i64 slot, i64 target, Sum sum, const float *values) {
    if (!job->kept) return merge(job, target, sum, values);
    job->kept_sums[slot * job->total + target] = sum;
    memcpy(job->kept + (slot * job->total + target) * job->value_width, values, job->value_width * sizeof(float));
}

static void normalize(const Job *job, i64 target) {
    Sum sum = job->sums[target];
    float *out = job->out + target * job->value_width, inverse = 1 / sum.mass;
    job->lse[target] = sum.peak + logf(sum.mass);
    for (i64 i = 0; i < job->value_width; i++) out[i] = sum.mass == 0 ? 0 : out[i] * inverse;
}

static i64 count_of(const Job *job, Rows rows) { return rows.rows ? rows.rows : job->heads; }

// The keys of all these rows, from the start of a segment.
typedef struct { i64 first, end, segments; } Keys;

static Keys keys_of(const Job *job, Rows rows) {
    i64 first = query_of(job, rows, 0).oldest / SEGMENT * SEGMENT, end = query_of(job, rows, count_of(job, rows) - 1).visible;
    return (Keys){first, end, CEIL(end - first, SEGMENT)};
}

static void attend_task(const void *argument, i64 index) {
    const Job *job = argument;
    Rows rows = job->work[index / job->splits];
    Keys keys = keys_of(job, rows);
    i64 split = index % job->splits, segments = MAX(0, MIN(job->round, keys.segments - job->done));
    i64 slot = split * segments / job->splits, last = (split + 1) * segments / job->splits;
    i64 first = keys.first + (job->done + slot) * SEGMENT, end = MIN(keys.end, keys.first + (job->done + last) * SEGMENT);
    __typeof__(attend_float32) *kernel = rows.rows ? attend_float32 : attend_by_key;
#if BF16_DOT
    if (rows.rows && job->terms) kernel = attend_bf16;
#endif
    if (first < end) kernel(job, rows, slot, first, end);
    for (i64 last = rows.group + rows.more; !job->kept && rows.group <= last; rows.group++)
        for (i64 row = 0; row < count_of(job, rows); row++) normalize(job, query_of(job, rows, row).target);
}

// Merge the segments that this round kept for one row. A round with nothing after it has `splits` set to zero.
static void merge_task(const void *argument, i64 target) {
    const Job *job = argument;
    for (i64 at = target; at < job->round * job->total; at += job->total)
        merge(job, target, job->kept_sums[at], job->kept + at * job->value_width);
    if (!job->splits) normalize(job, target);
}

// With too few tasks to occupy the threads, split each one's segments as well.
static void run_split(Pool *pool, Job job, i64 tasks, i64 segments, i64 splits) {
    i64 bytes = job.total * job.value_width * sizeof(float);
    job.round = MIN(segments, MAX(splits, KEPT_BYTES / bytes));
    job.kept = malloc(job.round * bytes), job.kept_sums = malloc(job.round * job.total * sizeof(Sum));
    for (; job.done < segments; job.done += job.round) {
        memset(job.kept_sums, 0, job.round * job.total * sizeof(Sum));
        job.splits = splits;
        pool_run(pool, attend_task, &job, tasks * splits);
        if (job.done + job.round >= segments) job.splits = 0;
        pool_run(pool, merge_task, &job, job.total);
    }
    free(job.kept), free(job.kept_sums);
}

// The query rows in each task of a sequence. A chunk of prefill is cut so that every thread gets the same share.
static i64 rows_per_task(const Job *job, i64 tokens, i64 threads) {
    i64 most = job->terms ? BF16_ROWS : PANELS * PANEL, rows = tokens * job->heads / job->groups;
    if (tokens <= DECODED) return most;
    i64 sharers = CEIL(threads, job->groups), tasks = CEIL(rows, most * sharers) * sharers;
    return MAX(most / 4, CEIL(rows, tasks * PANEL) * PANEL);
}

// If `deterministic`, a decode takes `attend_by_key` only where a prefill of the same shape will match its bits.
static void run(Pool *pool, Job job, i64 sequences, i64 deterministic, float *out, float *lse) {
    const int32_t *query_starts = job.query_starts;
    i64 groups = job.groups, per_group = job.heads / groups, tasks = 0, segments = 0, threads = pool_threads(pool);
    int fits = job.cache && (job.parts[0].width + job.parts[1].width) % PANEL == 0 && job.value_width % PANEL == 0;
    // To match, a prefill must give up bf16. That pays only with one or two heads to a group.
    int by_key = fits && per_group < (deterministic && job.terms ? 3 : LANES / 2);
    if (by_key && deterministic) job.by_lane = 1, job.terms = 0;
    job.total = query_starts[sequences] * job.heads;
    Rows *work = malloc((query_starts[sequences] * groups + job.total / PANEL + 1) * sizeof(Rows));
    for (i64 s = 0; s < sequences; s++) {
        i64 tokens = query_starts[s + 1] - query_starts[s], task_rows = rows_per_task(&job, tokens, threads);
        i64 together = job.terms && job.cache && tokens * per_group <= LANES ? CEIL(TOGETHER_BYTES, job.group_bytes) : 1;
        if (by_key && tokens <= DECODED)
            for (i64 token = 0; token < tokens; token++) work[tasks++] = (Rows){s, 0, token};
        else for (i64 group = 0; group < groups; group += together)
            for (i64 row = 0; row < tokens * per_group; row += task_rows)
                work[tasks++] = (Rows){s, group, row, MIN(task_rows, tokens * per_group - row), MIN(together, groups - group) - 1};
    }
    for (i64 task = 0; task < tasks; task++) segments = MAX(segments, keys_of(&job, work[task]).segments);
    job.work = work, job.out = out, job.lse = lse, job.sums = calloc(job.total, sizeof(Sum));
    job.splits = 1, job.round = segments;
    i64 splits = threads > 1 && tasks ? MIN(segments, 4 * threads / tasks) : 1;
    if (splits > 1) run_split(pool, job, tasks, segments, splits);
    else pool_run(pool, attend_task, &job, tasks);
    free(job.sums), free(work);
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
            const int32_t *pages, const int32_t *skipped,
            i64 causal, i64 window, i64 terms, i64 deterministic, double scale, float *out, float *lse) {
    Job job = {{{first, first_token, first_head, first_width}, {second, second_token, second_head, second_width}}, {{0}},
               cache, type, page_size, groups, group_bytes(type, width), width, value_width, heads, causal, window, terms,
               query_starts, lengths, page_starts, pages, skipped, scale};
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
