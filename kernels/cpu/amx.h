// Intel's AMX, where AMX says that the processor has it: eight tile registers, each of up to 16 rows of 64 bytes.
// This is assembly because GCC's intrinsics do not tell the compiler which memory they read.
#pragma once
#include "bf16.h"

#define AMX_ROWS 16

#if BF16_DOT && defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__linux__)
#define AMX 1
#include <sys/syscall.h>
#include <unistd.h>

// Linux ends a process that uses the tiles without asking, and it may refuse. The first answer stands.
static inline int amx_permitted(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    static _Atomic int answer;
    if (!answer) answer = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? -1 : 1;
    return answer > 0;
}

// Shape this thread's tiles: 0 to 3 hold 16 by 16 sums, 4 and 5 hold 16 rows of `depth` bytes, and 6 and 7 hold the
// 16 columns that multiply them. Other libraries shape them too, so each task starts with this.
INLINE void amx_configure(const int depth) {
    struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
        .palette = 1,
        .bytes = {64, 64, 64, 64, depth, depth, 64, 64},
        .rows = {16, 16, 16, 16, 16, 16, depth / 4, depth / 4},
    };
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

// A thread that holds tiles makes each of its context switches save 8 KB.
INLINE void amx_release(void) { __asm__ volatile("tilerelease"); }

typedef struct { const char *start; i64 stride; } Strided;

// A tile is loaded from 16 rows at one stride. Find such rows for `bytes` of the first rows of `x`, from `offset` on.
// Rows that are fewer or lie at uneven distances, as an expert's do, are copied to `spare`.
INLINE Strided amx_rows(const void *const *x, i64 rows, i64 offset, i64 bytes, void *spare) {
    i64 stride = rows < AMX_ROWS ? 0 : (const char *)x[1] - (const char *)x[0], even = stride != 0;
    for (i64 row = 2; even && row < AMX_ROWS; row++) even = (const char *)x[row] - (const char *)x[row - 1] == stride;
    if (even || rows == 1) return (Strided){(const char *)x[0] + offset, stride};
    for (i64 row = 0; row < MIN(rows, AMX_ROWS); row++) memcpy((char *)spare + row * bytes, (const char *)x[row] + offset, bytes);
    return (Strided){spare, bytes};
}

// Tiles are named by digits, and strides are in bytes.
#define AMX_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define AMX_LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((i64)(stride)) : "memory")
#define AMX_STORE(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((i64)(stride)) : "memory")
// sums[m][n] += the dot product of lane k of a's row m and lane n of b's row k, over k.
// With bf16 pairs, the additions come in another order than in `dot_pairs`, so the last bits differ.
#define AMX_DOT_PAIRS(sums, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sums ::)
// The same for lanes of four bytes, which are signed in a and unsigned in b.
#define AMX_DOT_BYTES(sums, a, b) __asm__ volatile("tdpbsud %%tmm" #b ", %%tmm" #a ", %%tmm" #sums ::)
#else
#define AMX 0
INLINE int amx_permitted(void) { return 0; }
INLINE void amx_configure(const int depth) {}
INLINE void amx_release(void) {}
#endif
