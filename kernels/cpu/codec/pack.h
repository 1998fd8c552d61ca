// Packs a `Quantized` into a panel.
#pragma once
#include "layout.h"

// A lane's words are LANES apart.
INLINE void write_field(uint32_t *lane, const int at, const int width, const uint8_t *value) {
    uint64_t bits = 0;
    memcpy(&bits, value, CEIL(width, 8));
    bits <<= at % 32;
    lane[at / 32 * LANES] |= bits;
    if (at % 32 + width > 32) lane[(at / 32 + 1) * LANES] |= bits >> 32;
}

INLINE void write_header(uint32_t *lane, const int start, const Parts *matrix, i64 row, i64 block) {
    i64 place = row * CEIL(matrix->inputs, BLOCK) + block, groups = CEIL(matrix->inputs, GROUP);
    write_field(lane, start + SCALE_AT, SCALE_BITS, matrix->scales + place * SCALE_BITS / 8);
    if (HAS_OFFSETS) write_field(lane, start + OFFSET_AT, SCALE_BITS, matrix->offsets + place * SCALE_BITS / 8);
    if (HAS_ZEROS) write_field(lane, start + ZERO_AT, 8, matrix->zeros + place);
    UNROLL for (int group = 0; group < BLOCK / GROUP; group++) {
        i64 in_row = block * (BLOCK / GROUP) + group, step = start + group * STEP_BITS;
        if (!STEP_BITS || in_row == groups) break;
        write_field(lane, step + STEPS_AT, STEP_BITS, matrix->steps + row * groups + in_row);
        if (HAS_OFFSETS) write_field(lane, step + OFFSET_STEPS_AT, STEP_BITS, matrix->offset_steps + row * groups + in_row);
    }
}

INLINE void write_chunk(uint32_t *lane, const uint8_t *codes, i64 count) {
    uint32_t quads[QUADS] = {0}, words[BITS] = {0};
    if (count >= CHUNK) memcpy(quads, codes, CHUNK);
    else memcpy(quads, codes, count);
    int done = 0;
    UNROLL for (int width = 8; width; width /= 2) {
        if (!(BITS & width)) continue;
        UNROLL for (int quad = 0; quad < QUADS; quad++)
            words[done + quad * width / 8] |= (quads[quad] >> done & ((1u << width) - 1) * 0x01010101u) << quad * width % 8;
        done += width;
    }
    UNROLL for (int word = 0; word < BITS; word++) lane[word * LANES] = words[word];
}

static void pack(const Parts *matrix, i64 output, void *panel) {
    memset(panel, 0, words_for(matrix->inputs) * sizeof(uvec));
    for (i64 first = 0; first < matrix->inputs; first += SLAB)
        for (i64 column = 0; column < MIN(PANEL, matrix->outputs - output); column++) {
            i64 row = output + column, end = MIN(matrix->inputs, first + SLAB), half = column % 2;
            uint32_t *lane = (uint32_t *)panel + words_for(first) * LANES + column / 2;
            for (i64 k = first; k < end; k += BLOCK, lane += HEADER_WORDS * LANES)
                if (half) write_header(lane, HALF_BITS, matrix, row, k / BLOCK);
                else write_header(lane, 0, matrix, row, k / BLOCK);
#ifdef CODEBOOK
            write_keys(lane + half * LANES, (const uint32_t *)matrix->codes + (row * matrix->inputs + first) / WIDTH, end - first);
#else
            for (i64 k = first; k < end; k += CHUNK, lane += 2 * BITS * LANES)
                write_chunk(lane + half * BITS * LANES, matrix->codes + row * matrix->inputs + k, end - k);
#endif
        }
}
