// Formats with a `Codebook`. Their slabs are decoded to the 4-bit codes of layout.h just before they are multiplied.
//
// After its headers, such a slab has three arrays, in each of which the two halves alternate:
//   high   the keys' bits above their low bytes, with a sign that a whole run shares
//   low    the low bytes, four keys to a lane
//   signs  a word for each chunk, if each weight has a sign. Bit j of a nibble is for that nibble of decoded word j.
#pragma once
#include "../codec.h"

#define SHARED_SIGN (SIGNS == 1)
#define HIGH_BITS (INDEX_BITS - 8 + SHARED_SIGN)  // 0, 1, 2 or 4.
#define KEY_WORDS (8 / WIDTH)                     // The low words of one half of a chunk.
#define WORD_LINES CEIL((INDEX_BITS + SIGNS + 2) * sizeof(uvec), 4 * 64)  // What two key words take, with their headers.
#define DECODE_LEAD 8192  // How far ahead decoding prefetches, in bytes.
#define EACH_BYTE 0x01010101u
#define SIGN_BITS (8 * 0x11111111u)

INLINE i64 high_words(i64 chunks) { return 2 * CEIL(chunks * KEY_WORDS * HIGH_BITS, 8); }
INLINE i64 signs_start(i64 chunks) { return high_words(chunks) + 2 * KEY_WORDS * chunks; }
INLINE i64 code_words(i64 chunks) { return signs_start(chunks) + 2 * !SHARED_SIGN * chunks; }

// CODEBOOK calls ENTRY with each entry as a word. Its byte b has weight b's code, and then any weight b + 4's.
// An entry of eight weights has 2-bit codes, so every entry uses only these bits.
#define ENTRY_BITS (WIDTH == 8 ? 0x33333333u : 0x0f0f0f0fu)

// `read_entries` sets entries[half][b] to the entries whose indices are in byte b of each lane. It may leave anything
// outside ENTRY_BITS.
#if LANES == 16 && defined(__AVX512VBMI__)
#define PERMUTES
#include <immintrin.h>

// One permute looks up 64 keys among 128 bytes. So entries are folded to two bytes, and the tables are read in parts.
#define FOLD (16 / WIDTH)
#define TABLE_PARTS (1 << (INDEX_BITS - 7))
#define ENTRY(word) (uint8_t)((word) | (word) >> (8 - FOLD)),
static const _Alignas(64) uint8_t first_bytes[] = {CODEBOOK};
#undef ENTRY
#define ENTRY(word) (uint8_t)((word) >> 16 | (word) >> (24 - FOLD)),
static const _Alignas(64) uint8_t second_bytes[] = {CODEBOOK};

INLINE void read_bytes(const uint8_t *table, const uvec low[2], const uvec high[2], uvec out[2]) {
    __m512i found[TABLE_PARTS][2];
    UNROLL for (int part = 0; part < TABLE_PARTS; part++) {
        __m512i lower = _mm512_load_si512(table + 128 * part), upper = _mm512_load_si512(table + 128 * part + 64);
        __asm__ volatile("" : "+v"(lower), "+v"(upper));  // Otherwise each half would load them again.
        UNROLL for (int half = 0; half < 2; half++) {
            found[part][half] = _mm512_permutex2var_epi8(lower, (__m512i)low[half], upper);
            // Each bit of the index chooses between two results, as soon as both are there.
            UNROLL for (int bit = 0; part >> bit & 1; bit++) {
                __mmask64 is_set = bit ? _mm512_test_epi8_mask((__m512i)high[half], _mm512_set1_epi8(1 << (bit - 1)))
                                       : _mm512_movepi8_mask((__m512i)low[half]);
                found[part][half] = _mm512_mask_blend_epi8(is_set, found[part - (1 << bit)][half], found[part][half]);
            }
        }
    }
    UNROLL for (int half = 0; half < 2; half++) out[half] = (uvec)found[TABLE_PARTS - 1][half];
}

// Unfold the entries whose two bytes start at bit `at` of each lane.
INLINE uvec unfold(uvec pairs, const int at) {
    uint64_t starts = at * EACH_BYTE + (FOLD << 8 | 8 << 16 | (8 + FOLD) << 24);
    return (uvec)_mm512_multishift_epi64_epi8(_mm512_set1_epi64(starts | (starts + 32 * EACH_BYTE) << 32), (__m512i)pairs);
}

INLINE void read_entries(const uvec low[2], const uvec high[2], uvec entries[2][4]) {
    uvec firsts[2], seconds[2];
    read_bytes(first_bytes, low, high, firsts);
    read_bytes(second_bytes, low, high, seconds);
    UNROLL for (int half = 0; half < 2; half++) {
        uvec first = firsts[half], second = seconds[half];
        uvec pairs[2] = {(first & 0x00ff00ff) | (second << 8 & 0xff00ff00), (first >> 8 & 0x00ff00ff) | (second & 0xff00ff00)};
        UNROLL for (int b = 0; b < 4; b++) entries[half][b] = unfold(pairs[b % 2], b / 2 * 16);
    }
}
#else
#define ENTRY(word) word,
static const uint32_t entry_words[] = {CODEBOOK};

// The indices in a word's even bytes and in its odd ones. Without `volatile`, the compiler would extract each from a
// vector, which is far slower than loading it.
typedef volatile union { uvec whole; uint16_t each[LANES][2]; } Indices[2][2];

INLINE void join_indices(const uvec low[2], const uvec high[2], Indices indices) {
    UNROLL for (int half = 0; half < 2; half++) {
        uvec above = high[half] & ((1 << (INDEX_BITS - 8)) - 1) * EACH_BYTE;
        indices[half][0].whole = (low[half] & 0x00ff00ff) | (above << 8 & 0xff00ff00);
        indices[half][1].whole = (low[half] >> 8 & 0x00ff00ff) | (above & 0xff00ff00);
    }
}

// A load for each lane is faster than most processors' gathers. An index of 8 bits needs no joining.
INLINE void read_entries(const uvec low[2], Indices indices, uvec entries[2][4]) {
    UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int b = 0; b < 4; b++) {
            const volatile uint8_t *bytes = (const uint8_t *)(low + half);
            uvec found = {0};
            UNROLL for (int lane = 0; lane < LANES; lane++)
                found[lane] = entry_words[INDEX_BITS == 8 ? bytes[4 * lane + b] : indices[half][b % 2].each[lane][b / 2]];
            entries[half][b] = found;
        }
}
#endif

INLINE void read_high(const uvec *stored, uint64_t word, uvec high[2]) {
    UNROLL for (int half = 0; half < 2; half++)
        high[half] = HIGH_BITS ? stored[word * HIGH_BITS / 8 * 2 + half] >> word * HIGH_BITS % 8 : (uvec){0};
}

INLINE void decode_keys(const uvec *restrict stored, i64 chunks, uvec (*restrict codes)[2][4]) {
    const uvec *low = stored + high_words(chunks), *signs = stored + signs_start(chunks);
    uvec high[2], entries[2][4];
#ifndef PERMUTES
    // A part of a vector is slow to load just after the vector was stored, so a whole slab's indices are joined first.
    Indices indices[SLAB / CHUNK * KEY_WORDS];
    for (uint64_t word = 0; INDEX_BITS > 8 && word < chunks * KEY_WORDS; word++) {
        read_high(stored, word, high);
        join_indices(low + 2 * word, high, indices[word]);
    }
#endif
    for (uint64_t word = 0; word < chunks * KEY_WORDS; word++) {
        // The multiplication's own prefetches pause while a slab is decoded.
        UNROLL for (int line = 0; line < WORD_LINES; line++)
            __builtin_prefetch((const char *)stored + DECODE_LEAD + (word * WORD_LINES + line) * 64, 0, 2);
        read_high(stored, word, high);
#ifdef PERMUTES
        read_entries(low + 2 * word, high, entries);
#else
        read_entries(low + 2 * word, indices[word], entries);
#endif
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int i = 0; i < WIDTH / 2; i++) {
                const uvec *own = entries[half] + i * KEY_WORDS;
                uint64_t chunk = word / KEY_WORDS, j = word % KEY_WORDS * 2 + i;
                uvec sign = SHARED_SIGN ? (uvec)((ivec)(high[half] << (32 - HIGH_BITS - 8 * i)) >> 31)
                                        : signs[2 * chunk + half] << (3 - j);
                uvec magnitudes = WIDTH == 8 ? own[0] & ENTRY_BITS : (own[0] & ENTRY_BITS) | (own[1] << 4 & ~ENTRY_BITS);
                codes[chunk][half][j] = magnitudes | (sign & SIGN_BITS);
            }
    }
}

// Write one row's keys for a slab. `lane` is the row's first word after the headers, and its words are LANES apart.
INLINE void write_keys(uint32_t *lane, const uint32_t *keys, i64 inputs) {
    i64 chunks = CEIL(inputs, CHUNK);
    for (uint64_t word = 0; word < CEIL(inputs, 4 * WIDTH); word++) {
        uint32_t own[4] = {0}, low = 0, high = 0, signs = 0;
        if (4 * word + 4 <= inputs / WIDTH) memcpy(own, keys + 4 * word, sizeof(own));
        else memcpy(own, keys + 4 * word, inputs / WIDTH % 4 * sizeof(*keys));
        UNROLL for (int b = 0; b < 4; b++) {
            low |= (own[b] & 255) << 8 * b;
            high |= (own[b] >> 8 & ((1 << HIGH_BITS) - 1)) << 8 * b;
            UNROLL for (int part = 0; part < WIDTH / 4; part++) {
                uint32_t quad = (word % KEY_WORDS * 4 + b) * WIDTH / 4 + part, bits = own[b] >> (INDEX_BITS + 4 * part) & 15;
                signs |= (bits * 0x00204081u & EACH_BYTE) << (quad % 2 * 4 + quad / 2);  // A bit for each byte.
            }
        }
        if (HIGH_BITS) lane[word * HIGH_BITS / 8 * 2 * LANES] |= high << word * HIGH_BITS % 8;
        lane[(high_words(chunks) + 2 * word) * LANES] = low;
        if (!SHARED_SIGN) lane[(signs_start(chunks) + word / KEY_WORDS * 2) * LANES] |= signs;
    }
}
