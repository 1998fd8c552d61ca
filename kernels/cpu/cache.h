// Loads and stores a group of a cache row, in FLOAT32, BF16 or FP8. cache_rows.py has the FP8 layout.
#pragma once
#include "vector.h"

#define LEAST_EXPONENT 16

INLINE float as_float(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
INLINE uint32_t as_bits(float value) { return (union { float value; uint32_t bits; }){value}.bits; }

INLINE i64 group_bytes(i64 type, i64 width) {
    return type == FP8 ? CEIL(width + 2, 16) * 16 : width * (type == BF16 ? 2 : 4);
}

// A code with no exponent bits is a multiple of 2^-9. Multiplying a subnormal float instead would be slow.
INLINE void widen_codes(const uint8_t *codes, i64 count, uint32_t exponent, float *restrict values) {
    float scale = as_float(exponent << 23);
    for (i64 i = 0; i < count; i++) {
        uint32_t code = codes[i], normal = ((code & 0x7f) << 20) + (120 << 23);
        uint32_t small = as_bits((int)(code & 7) * 0x1p-9f), is_small = -((code & 0x78) == 0);
        values[i] = as_float((small & is_small) | (normal & ~is_small) | (code & 0x80) << 24) * scale;
    }
}

INLINE void widen_group(i64 type, const char *group, i64 latent, i64 width, float *restrict values) {
    const uint8_t *codes = (const uint8_t *)group;
    if (type == FLOAT32) {
        memcpy(values, group, width * sizeof(float));
    } else if (type == BF16) {
        for (i64 i = 0; i < width; i++) values[i] = as_float((uint32_t)((const uint16_t *)group)[i] << 16);
    } else {
        widen_codes(codes, latent, codes[width], values);
        widen_codes(codes + latent, width - latent, codes[width + 1], values + latent);
    }
}

// Quantize to e4m3, with ties to even. Returns the scale's exponent.
INLINE uint8_t round_codes(const float *values, i64 count, uint8_t *restrict codes) {
    uint32_t largest = 0;
    for (i64 i = 0; i < count; i++) largest = MAX(largest, as_bits(values[i]) & 0x7fffffff);
    int32_t exponent = MAX((int32_t)((largest + 0x1fffff) >> 23) - 8, LEAST_EXPONENT);
    float inverse = as_float((254 - exponent) << 23);
    for (i64 i = 0; i < count; i++) {
        float size = fabsf(values[i]) * inverse;
        uint32_t bits = as_bits(size), normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
        uint32_t small = as_bits(size + 0x1p14f) & 0xf;  // The sum's last bit is worth 2^-9.
        codes[i] = (size < 0x1p-6f ? small : normal) | (as_bits(values[i]) >> 24 & 0x80);
    }
    return exponent;
}

INLINE void store_group(i64 type, const float *values, i64 latent, i64 width, char *group) {
    uint8_t *codes = (uint8_t *)group;
    if (type == FLOAT32) {
        memcpy(group, values, width * sizeof(float));
    } else if (type == BF16) {
        for (i64 i = 0; i < width; i++) {
            uint32_t bits = as_bits(values[i]);
            ((uint16_t *)group)[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties to even.
        }
    } else {
        memset(codes + width, 0, group_bytes(FP8, width) - width);
        codes[width] = round_codes(values, latent, codes);
        codes[width + 1] = round_codes(values + latent, width - latent, codes + latent);
    }
}
