// AVX-512 BF16, where BF16_DOT says that the processor has it. A pair is two bf16 numbers in one 32-bit lane.
// These instructions round to the nearest even number, and take subnormal numbers for zero.
#pragma once
#include "vector.h"

#if LANES == 16 && defined(__AVX512BF16__)
#define BF16_DOT 1
#include <immintrin.h>

// Each lane's sum gains the dot product of its two pairs.
INLINE vec dot_pairs(vec sums, uvec a, uvec b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }

// The nearest bf16 numbers, as float32.
INLINE vec rounded(vec x) { return (vec)(((uvec)x + 0x8000) & 0xffff0000u); }

// Round 32 numbers and keep their order, so that neighbours share a lane.
INLINE uvec to_bf16(vec first, vec second) { return (uvec)_mm512_cvtne2ps_pbh(second, first); }
#else
#define BF16_DOT 0
#endif
