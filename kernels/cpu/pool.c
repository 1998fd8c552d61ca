// A thread pool with no barrier. The caller works too, and waits only for tasks that another thread has begun,
// so a thread that the system has descheduled holds nothing up.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

#define SPIN_SECONDS 500e-6  // Longer than the Python between two kernels, and far shorter than an idle period.
#define WAIT_SECONDS 100e-6  // Longer than most tasks.
#define MOST_AT_ONCE 16      // The most tasks in a claim. No thread can take over a descheduled one's claim.

struct Pool {
    _Atomic i64 unclaimed, unfinished, sleepers, waiting, closing;
    Task task;
    const void *job;
    i64 count, threads;
    pthread_mutex_t lock;
    pthread_cond_t wake, done;
    pthread_t helpers[];
};

static void wake(Pool *pool, pthread_cond_t *condition) {
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(condition);
}

static void work(Pool *pool) {
    for (i64 left = pool->unclaimed; left > 0;) {
        // Long runs of tasks read memory faster, and short ones at the end let the threads finish together.
        i64 claim = MIN(MOST_AT_ONCE, CEIL(left, 2 * pool->threads));
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - claim)) continue;
        // The job cannot change while this claim is unfinished.
        for (i64 i = 0; i < claim; i++) pool->task(pool->job, pool->count - left + i);
        if ((pool->unfinished -= claim) == 0 && pool->waiting) wake(pool, &pool->done);
        left = pool->unclaimed;
    }
}

static void *help(void *argument) {
    Pool *pool = argument;
    while (!pool->closing) {
        work(pool);
        for (double until = seconds() + SPIN_SECONDS; !pool->unclaimed && seconds() < until;) sched_yield();
        if (pool->unclaimed) continue;
        pthread_mutex_lock(&pool->lock);
        pool->sleepers++;
        if (!pool->unclaimed && !pool->closing) pthread_cond_wait(&pool->wake, &pool->lock);
        pool->sleepers--;
        pthread_mutex_unlock(&pool->lock);
    }
    return NULL;
}

void pool_run(Pool *pool, Task task, const void *job, i64 count) {
    if (count == 1) return task(job, 0);
    pool->task = task, pool->job = job, pool->count = count;
    pool->unfinished = count;
    pool->unclaimed = count;
    if (pool->sleepers) wake(pool, &pool->wake);
    work(pool);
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
    Pool *pool = calloc(1, sizeof(Pool) + threads * sizeof(pthread_t));
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pthread_cond_init(&pool->done, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);  // Tasks keep their scratch space on the stack.
    pool->threads = 1;
    while (pool->threads < threads && !pthread_create(&pool->helpers[pool->threads], &attributes, help, pool))
        pool->threads++;
    pthread_attr_destroy(&attributes);
    return pool;
}

void pool_close(Pool *pool) {
    pool->closing = 1;
    wake(pool, &pool->wake);
    for (i64 i = 1; i < pool->threads; i++) pthread_join(pool->helpers[i], NULL);
    free(pool);
}

i64 pool_threads(const Pool *pool) { return pool->threads; }
