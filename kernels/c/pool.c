// The threads, and the loop that runs a list of commands.
//
// Work is cut into tasks that threads claim one at a time, the caller among them. Nobody waits
// for a helper to arrive, so one that has no core delays at most the task it holds.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "op.h"

#define MOST_HELPERS 255
#define TASKS_PER_THREAD 16  // cores are seldom equally fast
#define LEAST_TASK_CYCLES 24000
// Long enough to bridge the small ops between two matmuls, also when Python calls each of them.
#define SPIN_NANOSECONDS 300000

typedef struct {
    pthread_cond_t bell;
    atomic_bool asleep;
} Sleeper;

static struct {
    atomic_bool busy;  // its holder alone writes the fields down to `tasks`
    int started;
    Work *work;
    const void *arguments;
    int64_t items, tasks;
    _Atomic(Fault) fault;
    atomic_int wanted;  // helpers from this index on stay out
    _Alignas(CACHE_LINE) atomic_long unclaimed;
    _Alignas(CACHE_LINE) atomic_long unfinished;
    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    Sleeper caller, helpers[MOST_HELPERS];
} pool;

// Also runs in the child of a fork, which has none of the helpers.
static void reset(void) {
    pool.busy = pool.caller.asleep = false;
    pool.started = pool.unclaimed = 0;
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.caller.bell, NULL);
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

static bool has_cause(const Sleeper *sleeper) {
    if (sleeper == &pool.caller) return pool.unfinished == 0;
    return pool.unclaimed > 0 && sleeper - pool.helpers < pool.wanted;
}

static void await(Sleeper *sleeper) {
    for (int64_t deadline = now() + SPIN_NANOSECONDS; now() < deadline;)
        if (has_cause(sleeper)) return;
    pthread_mutex_lock(&pool.lock);
    // Set before the last look, so that whoever gives cause after that look sees it.
    sleeper->asleep = true;
    if (!has_cause(sleeper)) pthread_cond_wait(&sleeper->bell, &pool.lock);
    sleeper->asleep = false;
    pthread_mutex_unlock(&pool.lock);
}

static void wake(Sleeper *sleeper) {
    if (!sleeper->asleep || !atomic_exchange(&sleeper->asleep, false)) return;
    // Once the lock has been free, the sleeper is either waiting for the bell or past it.
    pthread_mutex_lock(&pool.lock);
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_signal(&sleeper->bell);
}

// The work is read only after a claim, because it cannot change while a task is unfinished.
static void do_one_task(void) {
    long left = pool.unclaimed;
    if (left == 0 || !atomic_compare_exchange_strong(&pool.unclaimed, &left, left - 1)) return;
    int64_t task = pool.tasks - left;
    int64_t start = task * pool.items / pool.tasks, stop = (task + 1) * pool.items / pool.tasks;
    Fault fault = pool.work(pool.arguments, start, stop);
    if (fault) pool.fault = fault;
    if (--pool.unfinished == 0) wake(&pool.caller);
}

static void *help(void *self) {
    for (;;) {
        while (has_cause(self)) do_one_task();
        await(self);
    }
    return NULL;
}

// If the system refuses a thread, the work is shared among fewer.
static void start_helpers(int wanted) {
    for (; pool.started < wanted; pool.started++) {
        Sleeper *helper = &pool.helpers[pool.started];
        helper->asleep = false;
        pthread_cond_init(&helper->bell, NULL);
        pthread_t thread;
        if (pthread_create(&thread, NULL, help, helper)) return;
#ifdef __linux__
        pthread_setname_np(thread, "kvspan-kernels");
#endif
        pthread_detach(thread);
    }
}

Fault parallel(Work *work, const void *arguments, int64_t items, int64_t cost, int threads) {
    if (items == 0) return NULL;
    int64_t tasks = min(min(items, items * cost / LEAST_TASK_CYCLES), threads * TASKS_PER_THREAD);
    if (threads < 2 || tasks < 2 || atomic_exchange(&pool.busy, true))
        return work(arguments, 0, items);

    int wanted = min(min(threads, tasks) - 1, MOST_HELPERS);
    start_helpers(wanted);
    pool.work = work, pool.arguments = arguments, pool.items = items, pool.tasks = tasks;
    pool.fault = NULL;
    pool.wanted = wanted;
    pool.unfinished = tasks;
    pool.unclaimed = tasks;
    for (int i = 0; i < min(wanted, pool.started); i++) wake(&pool.helpers[i]);

    while (pool.unclaimed > 0) do_one_task();
    while (pool.unfinished > 0) await(&pool.caller);
    Fault fault = pool.fault;
    pool.busy = false;
    return fault;
}

typedef struct {
    Fault (*op)(const void *arguments, int threads);
    int64_t bytes;  // of the arguments
    char arguments[];
} Command;

// Run commands that lie end to end, up to the first fault.
Fault run(const char *commands, int64_t bytes, int threads) {
    for (const char *next = commands; next < commands + bytes;) {
        const Command *command = (const Command *)next;
        Fault fault = command->op(command->arguments, threads);
        if (fault) return fault;
        next = command->arguments + command->bytes;
    }
    return NULL;
}
