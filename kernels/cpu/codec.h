// What the kernels need of a quantized format. The sources in codec/ are compiled once for each format in use.
#pragma once
#include "vector.h"

#define CHUNK 32  // Inputs that are unpacked at a time.

// A `Quantized`, with its rows dense. A part that its format lacks is NULL.
typedef struct {
    const uint8_t *codes, *scales, *zeros, *offsets, *steps, *offset_steps;
    i64 outputs, inputs;
} Parts;

// Choices that change a matmul's speed and never its result. tuning.py measures them, and has the same fields.
typedef struct {
    i64 lead;         // How far ahead of its reads a thread prefetches weights, in bytes.
    i64 locality;     // The cache that it prefetches them into, as __builtin_prefetch numbers them.
    i64 task_bytes;   // The weights that a task reads.
    i64 block_bytes;  // The activations that stay in the L2 cache while panels stream past.
    i64 tile_rows;    // The most rows in a tile of a large batch: 3 or more.
    i64 amx;          // Whether 16 quantized rows or more go through AMX, if the processor has it.
} Tuning;

Tuning *pool_tuning(Pool *pool);

typedef struct {
    i64 (*panel_bytes)(i64 inputs);
    // Write the panel that starts at this output.
    void (*pack)(const Parts *matrix, i64 output, void *panel);
    // Dequantize to a float32 panel, which must have room for whole chunks.
    void (*widen)(const void *panel, i64 inputs, vec (*wide)[2]);
    // Activations are quantized to 8 bits before `multiply`.
    i64 (*rounded_bytes)(i64 inputs);
    void (*round)(const float *x, i64 inputs, void *rounded);
    // sums[row] = rounded[row] times the panel.
    void (*multiply)(const void *panel, i64 inputs, const void *const *rounded, i64 rows, vec (*sums)[2],
                     const Tuning *tuning);
} Codec;
