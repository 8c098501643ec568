// The thread pool, and the loop that runs a list of commands.
//
// Work is split into tasks, which the caller and the helper threads claim one at a time. The caller
// never waits for a helper to start, so a helper that has no core delays only the task that it has
// claimed.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "op.h"

#define MAX_HELPERS 255
#define TASKS_PER_THREAD 16  // cores are seldom equally fast
#define MIN_TASK_CYCLES 24000
// How long an idle thread spins before it sleeps. This bridges the small ops between two matmuls,
// even when Python calls each of them.
#define SPIN_NANOSECONDS 300000

typedef struct {
    pthread_cond_t wakeup;
    atomic_bool asleep;
} Sleeper;

static struct {
    atomic_bool busy;  // only its holder writes the fields down to `num_tasks`
    int num_started;
    WorkFn *work;
    const void *arguments;
    int64_t num_items;
    int64_t num_tasks;
    _Atomic(Error) error;
    atomic_int num_wanted;  // helpers from this index on take no tasks
    _Alignas(CACHE_LINE) atomic_long unclaimed;
    _Alignas(CACHE_LINE) atomic_long unfinished;
    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    Sleeper caller;
    Sleeper helpers[MAX_HELPERS];
} pool;

// Also runs in the child of a fork, which has none of the helpers.
static void reset(void) {
    pool.caller.asleep = false;
    pool.busy = false;
    pool.unclaimed = 0;
    pool.num_started = 0;
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.caller.wakeup, NULL);
}

__attribute__((constructor)) static void set_up(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static bool should_run(const Sleeper *sleeper) {
    if (sleeper == &pool.caller) return pool.unfinished == 0;
    return pool.unclaimed > 0 && sleeper - pool.helpers < pool.num_wanted;
}

static void wait_for_event(Sleeper *sleeper) {
    for (int64_t deadline = now() + SPIN_NANOSECONDS; now() < deadline;) {
        if (should_run(sleeper)) return;
    }
    pthread_mutex_lock(&pool.lock);
    // Set the flag before the last check, so that a thread that publishes an event after that check
    // sees it.
    sleeper->asleep = true;
    if (!should_run(sleeper)) {
        pthread_cond_wait(&sleeper->wakeup, &pool.lock);
    }
    sleeper->asleep = false;
    pthread_mutex_unlock(&pool.lock);
}

static void wake(Sleeper *sleeper) {
    if (!sleeper->asleep || !atomic_exchange(&sleeper->asleep, false)) return;
    // Once this thread has held the lock, the sleeper is either in pthread_cond_wait or past it.
    pthread_mutex_lock(&pool.lock);
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_signal(&sleeper->wakeup);
}

// Claim one task, if any is left, and run it. The work's description is read only after the claim,
// because it cannot change while a task is unfinished.
static void do_one_task(void) {
    long remaining = pool.unclaimed;
    if (remaining == 0 ||
        !atomic_compare_exchange_strong(&pool.unclaimed, &remaining, remaining - 1)) {
        return;
    }
    int64_t task = pool.num_tasks - remaining;
    int64_t start = task * pool.num_items / pool.num_tasks;
    int64_t stop = (task + 1) * pool.num_items / pool.num_tasks;
    Error error = pool.work(pool.arguments, start, stop);
    if (error) {
        pool.error = error;
    }
    if (--pool.unfinished == 0) {
        wake(&pool.caller);
    }
}

static void *helper_main(void *self) {
    for (;;) {
        while (should_run(self)) {
            do_one_task();
        }
        wait_for_event(self);
    }
    return NULL;
}

// If the system refuses a thread, the work is shared among fewer.
static void start_helpers(int num_wanted) {
    for (; pool.num_started < num_wanted; pool.num_started++) {
        Sleeper *helper = &pool.helpers[pool.num_started];
        helper->asleep = false;
        pthread_cond_init(&helper->wakeup, NULL);
        pthread_t thread;
        if (pthread_create(&thread, NULL, helper_main, helper)) return;
#ifdef __linux__
        pthread_setname_np(thread, "kvspan-kernels");
#endif
        pthread_detach(thread);
    }
}

Error parallel_for(WorkFn *work, const void *arguments, int64_t num_items, int64_t cost,
                   int num_threads) {
    if (num_items == 0) return NULL;
    int64_t num_tasks =
        min(min(num_items, num_items * cost / MIN_TASK_CYCLES), num_threads * TASKS_PER_THREAD);
    if (num_threads < 2 || num_tasks < 2 || atomic_exchange(&pool.busy, true)) {
        return work(arguments, 0, num_items);
    }

    int num_wanted = min(min(num_threads, num_tasks) - 1, MAX_HELPERS);
    start_helpers(num_wanted);
    pool.work = work;
    pool.arguments = arguments;
    pool.num_items = num_items;
    pool.num_tasks = num_tasks;
    pool.error = NULL;
    pool.num_wanted = num_wanted;
    pool.unfinished = num_tasks;
    pool.unclaimed = num_tasks;
    for (int i = 0; i < min(num_wanted, pool.num_started); i++) {
        wake(&pool.helpers[i]);
    }

    while (pool.unclaimed > 0) {
        do_one_task();
    }
    while (pool.unfinished > 0) {
        wait_for_event(&pool.caller);
    }
    Error error = pool.error;
    pool.busy = false;
    return error;
}

typedef struct {
    Error (*op)(const void *arguments, int num_threads);
    int64_t bytes;  // of the arguments
    char arguments[];
} Command;

// Run the commands that lie end to end in a buffer, and stop at the first error.
Error run(const char *commands, int64_t bytes, int num_threads) {
    for (const char *next = commands; next < commands + bytes;) {
        const Command *command = (const Command *)next;
        Error error = command->op(command->arguments, num_threads);
        if (error) return error;
        next = command->arguments + command->bytes;
    }
    return NULL;
}
