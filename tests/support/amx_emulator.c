// Runs AMX code on a processor that has only AVX-512. Each tile instruction raises SIGILL, and the handler decodes it
// and does what Intel's manual says. What would fault on a real processor aborts here.
// Link the kernels to it with --wrap=syscall. While `refuses` is set, the permission to use the tiles is refused.
#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

typedef union { uint8_t bytes[64]; uint16_t halves[32]; int32_t integers[16]; float floats[16]; } Row;
typedef struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } Shapes;

static __thread Shapes shapes;
static __thread Row tiles[8][16];
_Atomic long emulated_products;
int refuses;

static void require(int condition) {
    if (!condition) abort();
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static float from_bf16(uint16_t half) { return flushed((Row){.halves = {0, half}}.floats[0]); }

static void configure(const void *from) {
    memcpy(&shapes, from, sizeof(shapes));
    memset(tiles, 0, sizeof(tiles));
    require(shapes.palette == 1 && !memcmp(shapes.reserved, (uint8_t[15]){0}, 15));
    for (int t = 0; t < 16; t++)
        require(shapes.bytes[t] <= (t < 8) * 64 && shapes.rows[t] <= 16 && !shapes.bytes[t] == !shapes.rows[t]);
}

static void multiply(int bf16, int c, int a, int b) {
    require(c != a && c != b && a != b && shapes.rows[c] == shapes.rows[a]);
    require(shapes.bytes[c] == shapes.bytes[b] && shapes.bytes[a] == 4 * shapes.rows[b]);
    for (int m = 0; m < shapes.rows[c]; m++)
        for (int n = 0; n < shapes.bytes[c] / 4; n++) {
            Row *sums = &tiles[c][m], *x = &tiles[a][m], *y = tiles[b];
            float parts[2] = {0};  // The even and the odd products are summed apart.
            for (int k = 0; bf16 && k < shapes.bytes[a] / 2; k++)
                parts[k % 2] = flushed(fmaf(from_bf16(x->halves[k]), from_bf16(y[k / 2].halves[2 * n + k % 2]), parts[k % 2]));
            if (bf16) sums->floats[n] = flushed(flushed(sums->floats[n]) + flushed(parts[0] + parts[1]));
            for (int k = 0; !bf16 && k < shapes.bytes[a]; k++)
                sums->integers[n] += (int8_t)x->bytes[k] * y[k / 4].bytes[4 * n + k % 4];
        }
    emulated_products++;
}

// Decode the memory operand of the instruction at `code`. Returns the instruction's length.
static int address(const uint8_t *code, const greg_t *saved, int64_t *base, int64_t *index) {
    static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    int mode = code[4] >> 6, has_index = (code[4] & 7) == 4, length = 5 + has_index;
    int base_name = (code[length - 1] & 7) | (~code[1] >> 2 & 8), index_name = (code[5] >> 3 & 7) | (~code[1] >> 3 & 8);
    int relative = mode == 0 && base_name % 8 == 5;
    require(!(relative && has_index));
    int32_t offset = mode == 1 ? (int8_t)code[length++] : 0;
    if (mode == 2 || relative) memcpy(&offset, code + length, 4), length += 4;
    *base = (relative ? (int64_t)code + length : saved[names[base_name]]) + offset;
    *index = has_index && index_name != 4 ? saved[names[index_name]] << (code[5] >> 6) : 0;
    return length;
}

static void emulate(int number, siginfo_t *details, void *context) {
    // An opcode, and then the two bits of its prefix.
    enum { CONFIGURE = 0x490, ZERO = 0x493, STORE = 0x4b2, LOAD = 0x4b3, DOT_PAIRS = 0x5c2, DOT_BYTES = 0x5e2 };
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)saved[REG_RIP];
    require(code[0] == 0xc4 && (code[1] & 31) == 2);
    int operation = code[3] << 4 | (code[2] & 3), tile = code[4] >> 3 & 7, in_memory = code[4] < 0xc0;
    int64_t base = 0, index = 0;
    saved[REG_RIP] += in_memory ? address(code, saved, &base, &index) : 5;
    require(operation == CONFIGURE || shapes.rows[tile]);
    if (operation == CONFIGURE && in_memory) configure((void *)(base + index));
    else if (operation == CONFIGURE) shapes = (Shapes){0};  // This is `tilerelease`.
    else if (operation == ZERO) memset(tiles[tile], 0, sizeof(tiles[tile]));
    else if (operation == DOT_PAIRS || operation == DOT_BYTES) multiply(operation == DOT_PAIRS, tile, code[4] & 7, ~code[2] >> 3 & 15);
    else for (int row = 0; row < shapes.rows[tile]; row++, base += index) {
        require(operation == LOAD || operation == STORE);
        if (operation == LOAD) memcpy(&tiles[tile][row], (void *)base, shapes.bytes[tile]);
        else memcpy((void *)base, &tiles[tile][row], shapes.bytes[tile]);
    }
}

// The handler is installed only with the permission, so code that does not ask dies as it would on a real processor.
long __wrap_syscall(long number, long a, long b, long c, long d, long e, long f) {
    if (number != SYS_arch_prctl || a != 0x1023 || b != 18) return syscall(number, a, b, c, d, e, f);
    if (refuses) return -1;
    return sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}
