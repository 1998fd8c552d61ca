// A thread pool with no barrier. The caller works too, and waits only for tasks that another thread has begun,
// so a thread that the system has descheduled holds nothing up.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "codec.h"

#define SPIN_SECONDS 500e-6  // Longer than the Python between two kernels, and far shorter than an idle period.
#define WAIT_SECONDS 100e-6  // Longer than most tasks.
#define MOST_AT_ONCE 16      // The most tasks in a claim. No thread can take over a descheduled one's claim.

typedef struct { int32_t first, end; } Range;

// Each thread starts on its own range of a job's tasks, because memory is read fastest in long runs.
typedef struct {
    _Alignas(128) _Atomic Range unclaimed;
    Pool *pool;
    pthread_t id;
} Thread;

struct Pool {
    _Atomic i64 jobs, unfinished, sleepers, waiting, closing;
    Task task;
    const void *job;
    i64 count;
    Tuning tuning;
    pthread_mutex_t lock;
    pthread_cond_t wake, done;
    Thread threads[];  // The first is the caller.
};

static void wake(Pool *pool, pthread_cond_t *condition) {
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(condition);
}

// The owner takes one task from the front. Another thread takes a third of what is left, from the back.
static Range claim(Thread *owner, int own) {
    for (Range old = owner->unclaimed; old.first < old.end;) {
        int32_t cut = own ? old.first + 1 : old.end - MIN(MOST_AT_ONCE, CEIL(old.end - old.first, 3));
        Range front = {old.first, cut}, back = {cut, old.end};
        if (atomic_compare_exchange_weak(&owner->unclaimed, &old, own ? back : front)) return own ? front : back;
    }
    return (Range){0, 0};
}

static void work(Pool *pool, i64 thread) {
    for (i64 other = 0; other < pool->count; other++) {
        Thread *owner = &pool->threads[(thread + other) % pool->count];
        i64 done = 0;
        // The job cannot change while a claim is unfinished.
        for (Range tasks; tasks = claim(owner, !other), tasks.first < tasks.end; done += tasks.end - tasks.first)
            for (i64 index = tasks.first; index < tasks.end; index++) pool->task(pool->job, index);
        if (done && (pool->unfinished -= done) == 0 && pool->waiting) wake(pool, &pool->done);
    }
}

static void *help(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    for (i64 seen = 0; !pool->closing;) {
        for (double until = seconds() + SPIN_SECONDS; pool->jobs == seen && seconds() < until;) sched_yield();
        if (pool->jobs != seen) {
            seen = pool->jobs;
            work(pool, self - pool->threads);
            continue;
        }
        pthread_mutex_lock(&pool->lock);
        pool->sleepers++;
        if (pool->jobs == seen && !pool->closing) pthread_cond_wait(&pool->wake, &pool->lock);
        pool->sleepers--;
        pthread_mutex_unlock(&pool->lock);
    }
    return NULL;
}

void pool_run(Pool *pool, Task task, const void *job, i64 count) {
    if (count == 1) return task(job, 0);
    pool->task = task, pool->job = job;
    pool->unfinished = count;
    for (i64 i = 0; i < pool->count; i++) {
        Range tasks = {CEIL(count * i, pool->count), CEIL(count * (i + 1), pool->count)};
        atomic_store_explicit(&pool->threads[i].unclaimed, tasks, memory_order_release);
    }
    pool->jobs++;
    if (pool->sleepers) wake(pool, &pool->wake);
    work(pool, 0);
    for (double until = seconds() + WAIT_SECONDS; pool->unfinished && seconds() < until;) sched_yield();
    if (!pool->unfinished) return;
    // The helper may have been descheduled. Sleeping frees this core, so that the system can move the helper here.
    pthread_mutex_lock(&pool->lock);
    pool->waiting = 1;
    while (pool->unfinished) pthread_cond_wait(&pool->done, &pool->lock);
    pool->waiting = 0;
    pthread_mutex_unlock(&pool->lock);
}

Pool *pool_open(i64 threads) {
    size_t bytes = sizeof(Pool) + MAX(1, threads) * sizeof(Thread);
    Pool *pool = memset(aligned_alloc(_Alignof(Pool), bytes), 0, bytes);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pthread_cond_init(&pool->done, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);  // Tasks keep their scratch space on the stack.
    for (pool->count = 1; pool->count < threads; pool->count++) {
        Thread *helper = &pool->threads[pool->count];
        helper->pool = pool;
        if (pthread_create(&helper->id, &attributes, help, helper)) break;
    }
    pthread_attr_destroy(&attributes);
    return pool;
}

void pool_close(Pool *pool) {
    pool->closing = 1;
    wake(pool, &pool->wake);
    for (i64 i = 1; i < pool->count; i++) pthread_join(pool->threads[i].id, NULL);
    free(pool);
}

i64 pool_threads(const Pool *pool) { return pool->count; }
Tuning *pool_tuning(Pool *pool) { return &pool->tuning; }
