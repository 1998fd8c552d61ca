// Work on whole quantized matrices, other than matmuls: packing them, and reading rows of an embedding.
#include "codec.h"

i64 packed_bytes(const Codec *codec, i64 inputs) { return codec->panel_bytes(inputs); }

typedef struct { const Codec *codec; Parts matrix; char *data; } Packing;

static void pack_task(const void *argument, i64 panel) {
    const Packing *job = argument;
    job->codec->pack(&job->matrix, panel * PANEL, job->data + panel * job->codec->panel_bytes(job->matrix.inputs));
}

void pack(Pool *pool, const Codec *codec, const uint8_t *codes, const uint8_t *scales, const uint8_t *zeros,
          const uint8_t *offsets, const uint8_t *steps, const uint8_t *offset_steps, i64 outputs, i64 inputs, char *data) {
    Packing job = {codec, {codes, scales, zeros, offsets, steps, offset_steps, outputs, inputs}, data};
    pool_run(pool, pack_task, &job, CEIL(outputs, PANEL));
}

typedef struct { const Codec *codec; const char *data; const i64 *rows; float *y; i64 outputs, inputs; } Lookup;

static void lookup_task(const void *argument, i64 token) {
    const Lookup *job = argument;
    float *y = memset(job->y + token * job->inputs, 0, job->inputs * sizeof(float));
    i64 row = job->rows[token];
    if (row < 0 || row >= job->outputs) return;
    vec wide[job->inputs + CHUNK][2];
    job->codec->widen(job->data + row / PANEL * job->codec->panel_bytes(job->inputs), job->inputs, wide);
    for (i64 k = 0; k < job->inputs; k++) y[k] = wide[k][row % 2][row % PANEL / 2];
}

void lookup(Pool *pool, const Codec *codec, const char *data, i64 outputs, i64 inputs, const i64 *rows, i64 tokens, float *y) {
    pool_run(pool, lookup_task, &(Lookup){codec, data, rows, y, outputs, inputs}, tokens);
}
