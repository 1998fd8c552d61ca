// Dot products of bytes, for each instruction set. An operand is a weight's level, less BASE.
//
// `dot` adds one quad's products to a partial sum. After QUADS_AT_ONCE of them, `settle` gives 32-bit sums.
#pragma once
#include "layout.h"

typedef int8_t bytes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t shorts __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Quad __attribute__((may_alias));

#if LANES == 16 && defined(__AVX512BW__)
#define X86(name) _mm512_##name
#define X86_VECTOR __m512i
#elif LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
#define X86_VECTOR __m256i
#endif
#if defined(X86) && (defined(__AVX512VNNI__) && defined(__AVX512VL__) || LANES == 8 && defined(__AVXVNNI__))
#define VNNI 1
#else
#define VNNI 0
#endif

// Levels run from LEAST to LEAST + SPREAD. Only VNNI can take them all as unsigned bytes.
#define SIGNED (!VNNI && SPREAD > 127)
#define BASE (LEAST + 128 * SIGNED)

#if defined(X86)
#include <immintrin.h>
#define X86_CALL(name, a, b) X86(name)((X86_VECTOR)(a), (X86_VECTOR)(b))
INLINE uvec look_up(bytes table, uvec codes) { return (uvec)X86_CALL(shuffle_epi8, table, codes); }
#elif LANES == 4 && defined(__aarch64__)
#include <arm_neon.h>
#define NEON 1
INLINE uvec look_up(bytes table, uvec codes) { return (uvec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes); }
#else
INLINE uvec look_up(bytes table, uvec codes) {
    bytes found = (bytes)codes;
    for (int i = 0; i < 4 * LANES; i++) found[i] = table[found[i]];
    return (uvec)found;
}
#endif

INLINE uvec operand(uvec codes) {
#ifdef TABLE
    static const uint8_t table[64] __attribute__((aligned(64))) = {TABLE, TABLE, TABLE, TABLE};
    return look_up(*(const bytes *)table ^ (int8_t)(SIGNED * -128), codes);
#else
    return codes ^ SIGNED * 0x80808080u;
#endif
}

INLINE bytes spread(const int8_t *x, const int quad) { return (bytes)(((const Quad *)x)[quad] - (ivec){0}); }

#if VNNI
#define QUADS_AT_ONCE QUADS
INLINE ivec begin(ivec sums) { return sums; }
INLINE ivec dot(ivec partial, uvec weights, const int8_t *x, const int quad) {
    return (ivec)X86(dpbusd_epi32)((X86_VECTOR)partial, (X86_VECTOR)weights, (X86_VECTOR)spread(x, quad));
}
INLINE ivec settle(ivec sums, ivec partial) { return partial; }

#elif defined(X86)
// Partial sums have 16 bits, and each quad adds up to 2 * 127 * SPREAD to one.
#define QUADS_AT_ONCE (SPREAD <= 16 ? 8 : SPREAD <= 32 ? 4 : SPREAD <= 64 ? 2 : 1)
INLINE ivec begin(ivec sums) { return (ivec){0}; }
INLINE ivec dot(ivec partial, uvec weights, const int8_t *x, const int quad) {
    bytes values = spread(x, quad);
    if (SIGNED) {  // The activations take the weights' signs.
#if LANES == 8
        values = (bytes)X86_CALL(sign_epi8, values, weights);
#else
        values = (bytes)_mm512_mask_mov_epi8((__m512i)values, _mm512_movepi8_mask((__m512i)weights), (__m512i)-values);
#endif
        weights = (uvec)X86(abs_epi8)((X86_VECTOR)weights);
    }
    return (ivec)((shorts)partial + (shorts)X86_CALL(maddubs_epi16, weights, values));
}
INLINE ivec settle(ivec sums, ivec partial) { return sums + (ivec)X86_CALL(madd_epi16, partial, 1 - (shorts){0}); }

#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
#define QUADS_AT_ONCE QUADS
INLINE ivec begin(ivec sums) { return sums; }
INLINE ivec dot(ivec partial, uvec weights, const int8_t *x, const int quad) {
    int8x16_t values = vld1q_s8(x + quad / 4 * 16);  // One load serves four quads.
#define LANE(n) (ivec)vdotq_laneq_s32((int32x4_t)partial, (int8x16_t)weights, values, n)
    return quad % 4 == 0 ? LANE(0) : quad % 4 == 1 ? LANE(1) : quad % 4 == 2 ? LANE(2) : LANE(3);
}
INLINE ivec settle(ivec sums, ivec partial) { return partial; }

#else
#define QUADS_AT_ONCE QUADS
INLINE ivec begin(ivec sums) { return sums; }
INLINE ivec dot(ivec partial, uvec weights, const int8_t *x, const int quad) {
    shorts a = (shorts)weights, b = (shorts)spread(x, quad);
    ivec pairs = (ivec)((a >> 8) * (b >> 8) + ((shorts)((uvec)a << 8) >> 8) * ((shorts)((uvec)b << 8) >> 8));
    return partial + (pairs >> 16) + ((ivec)((uvec)pairs << 16) >> 16);
}
INLINE ivec settle(ivec sums, ivec partial) { return partial; }
#endif
