// Collectives between the processes of one host. Each rank owns a counter and two slots in shared memory, and
// uses the slots in turn: no rank can be two rounds ahead, so a slot is never overwritten while it is being read.
#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

#define SLOT_BYTES (1 << 20)
#define SPIN_SECONDS 5e-3

typedef struct {
    _Alignas(128) _Atomic i64 round;
    _Alignas(128) char slots[2][SLOT_BYTES];
} Desk;

i64 exchange_bytes(i64 ranks) { return ranks * sizeof(Desk); }

static int arrives(Desk *desk, i64 round, double timeout) {
    for (double start = seconds(); desk->round < round;) {
        double waited = seconds() - start;
        if (waited > timeout) return 0;
        if (waited < SPIN_SECONDS) sched_yield();
        else nanosleep(&(struct timespec){0, 100000}, NULL);
    }
    return 1;
}

// With `sum`, `out` becomes the sum of every rank's floats, added in rank order so that all ranks get the same bits.
// Otherwise it becomes the ranks' bytes end to end, unless it is NULL. Returns a rank that was late, or -1.
i64 exchange(Desk *desks, i64 rank, i64 ranks, const char *in, i64 bytes, i64 sum, char *out, double timeout) {
    for (i64 done = 0; done < bytes; done += SLOT_BYTES) {
        i64 size = MIN(SLOT_BYTES, bytes - done), round = desks[rank].round + 1;
        memcpy(desks[rank].slots[round & 1], in + done, size);
        desks[rank].round = round;
        for (i64 peer = 0; peer < ranks; peer++) {
            if (!arrives(desks + peer, round, timeout)) return peer;
            const char *slot = desks[peer].slots[round & 1];
            if (sum && peer) for (i64 i = 0; i < size / 4; i++) ((float *)(out + done))[i] += ((const float *)slot)[i];
            else if (out) memcpy(out + peer * bytes + done, slot, size);
        }
    }
    return -1;
}
