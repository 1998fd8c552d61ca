// A quantized panel. The macros are the fields of a `WeightFormat`, which codecs.py gives to the compiler.
//
// A panel is a run of slabs, and a slab is the headers of its blocks and then the codes of its chunks. Each lane of a
// vector belongs to two neighbouring outputs, the halves. It holds their headers one after the other, bit by bit.
// A chunk's codes take BITS vectors for each half. A lane's bytes are a quad of neighbouring inputs, as dot products
// want them. Codes are split into planes of 8, 4, 2 and 1 bits, so that each byte holds a whole number of quads.
#pragma once
#include "../codec.h"

#define SLAB (256 / BLOCK * BLOCK)
#define QUADS (CHUNK / 4)
#define UNROLL _Pragma("GCC unroll 16")

#ifdef CODEBOOK
#include "codebook.h"
#else
INLINE i64 code_words(i64 chunks) { return chunks * 2 * BITS; }
#endif

// Where each field of a half's header starts.
#define SCALE_AT 0
#define OFFSET_AT SCALE_BITS
#define ZERO_AT (OFFSET_AT + HAS_OFFSETS * SCALE_BITS)
#define STEPS_AT (ZERO_AT + HAS_ZEROS * 8)
#define OFFSET_STEPS_AT (STEPS_AT + BLOCK / GROUP * STEP_BITS)
#define HEADER_WORDS CEIL(OFFSET_STEPS_AT + HAS_OFFSETS * BLOCK / GROUP * STEP_BITS, 16)
#define HALF_BITS (16 * HEADER_WORDS)

#define SHIFTED (HAS_OFFSETS || HAS_ZEROS)

// weight = scale * level - offset, for each group of a slab.
typedef struct {
    vec scales[SLAB / GROUP][2], offsets[SHIFTED ? SLAB / GROUP : 1][2];
#ifdef CODEBOOK
    uvec codes[SLAB / CHUNK][2][BITS];
#endif
} Factors;

INLINE i64 words_for(i64 inputs) { return CEIL(inputs, BLOCK) * HEADER_WORDS + code_words(CEIL(inputs, CHUNK)); }

// Read one quad's codes from one half of a chunk.
INLINE uvec read_quad(const uvec *words, const int quad) {
    uvec codes = {0};
    int done = 0;
    UNROLL for (int width = 8; width; width /= 2) {
        if (!(BITS & width)) continue;
        int shift = quad * width % 8 - done;
        uvec word = words[done + quad * width / 8];
        codes |= (shift < 0 ? word << -shift : word >> shift) & (((1u << width) - 1) << done) * 0x01010101u;
        done += width;
    }
    return codes;
}

INLINE uvec read_field(const uvec *header, const int at, const int width) {
    uvec bits = header[at / 32] >> at % 32;
    if (at % 32 + width > 32) bits |= header[at / 32 + 1] << (32 - at % 32);
    return bits & (uint32_t)((1ull << width) - 1);
}

INLINE vec to_float(uvec numbers) { return __builtin_convertvector((ivec)numbers, vec); }

// Decode an unsigned small float. Its subnormals never become float32 subnormals, which are very slow on some CPUs.
INLINE vec small_float(uvec bits, const int mantissa, const int bias) {
    vec normal = (vec)((bits << (23 - mantissa)) + ((127 - bias) << 23));
    return choose((ivec)bits < 1 << mantissa, to_float(bits) * (1.0f / (1 << (bias + mantissa - 1))), normal);
}

INLINE vec read_scale(const uvec *header, const int at) {
    uvec bits = read_field(header, at, SCALE_BITS);
    if (!FLOAT16_SCALES) return (vec)(bits << (32 - SCALE_BITS));
    return (vec)((uvec)small_float(bits & 0x7fff, 10, 15) | (bits & 0x8000) << 16);
}

INLINE vec read_step(const uvec *header, const int at, const int zero) {
    if (!STEP_BITS) return splat(1);
    uvec bits = read_field(header, at, STEP_BITS);
    if (STEP_DIVISOR) return to_float(2 * bits + 1) / (float)STEP_DIVISOR;
    return E4M3_STEPS ? small_float(bits, 3, 7) : to_float(bits - zero);
}

// Decode a slab's headers into `factors`. Returns where its codes start, which may be in `factors` too.
INLINE const uvec *read_headers(const uvec *header, i64 inputs, Factors *factors) {
    for (i64 block = 0; block < CEIL(inputs, BLOCK); block++, header += HEADER_WORDS)
        UNROLL for (int half = 0; half < 2; half++) {
            int start = half * HALF_BITS;
            vec scale = read_scale(header, start + SCALE_AT), offset = splat(0);
            if (HAS_OFFSETS) offset = read_scale(header, start + OFFSET_AT);
            if (HAS_ZEROS) offset = scale * to_float(read_field(header, start + ZERO_AT, 8));
            UNROLL for (int group = 0; group < BLOCK / GROUP; group++) {
                i64 place = block * (BLOCK / GROUP) + group;
                int step = start + group * STEP_BITS;
                factors->scales[place][half] = scale * read_step(header, step + STEPS_AT, STEP_ZERO);
                if (SHIFTED) factors->offsets[place][half] = offset * read_step(header, step + OFFSET_STEPS_AT, 0);
            }
        }
#ifdef CODEBOOK
    decode_keys(header, CEIL(inputs, CHUNK), factors->codes);
    return factors->codes[0][0];
#else
    return header;
#endif
}
