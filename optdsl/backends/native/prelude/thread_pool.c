// Runs generated kernels on a thread pool. Requires operands.h.
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

enum { MAX_THREADS = 64 };
// Waking a sleeping thread takes longer than a small update, so workers spin this long first.
static const int64_t SPIN_NANOSECONDS = 200000;

// A caller holds `pool_mutex` while it uses the pool. `wait_mutex` guards both condition variables.
static pthread_mutex_t pool_mutex = PTHREAD_MUTEX_INITIALIZER, wait_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t batch_ready = PTHREAD_COND_INITIALIZER, workers_done = PTHREAD_COND_INITIALIZER;
static atomic_long generation, active_count, sleeping_count, is_caller_blocked;
static const TaskBatch *_Atomic current_batch;
static int64_t started_count = 1;  // includes the caller
static struct { _Alignas(128) atomic_long next; int64_t end; } task_ranges[MAX_THREADS];

static int64_t get_nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

#ifdef __APPLE__
// On macOS, sched_yield can deschedule the caller for 10 ms. Threads spin on the processor's hint
// instruction instead, and then block on a condition variable.
static void pause_spin(void) {
#ifdef __aarch64__
    __asm__ volatile("yield");
#else
    __asm__ volatile("pause");
#endif
}

static void wait_for_workers(void) {
    const int64_t start = get_nanoseconds();
    while (active_count && get_nanoseconds() - start < SPIN_NANOSECONDS) pause_spin();
    if (!active_count) return;
    pthread_mutex_lock(&wait_mutex);
    is_caller_blocked = 1;
    while (active_count) pthread_cond_wait(&workers_done, &wait_mutex);
    is_caller_blocked = 0;
    pthread_mutex_unlock(&wait_mutex);
}
#else
// Yielding lets the threads of MLX or BLAS use the core.
static void pause_spin(void) { sched_yield(); }

static void wait_for_workers(void) {
    for (int spin_count = 0; active_count; spin_count++)
        if (spin_count > 4096) pause_spin();
}
#endif

// A thread starts with its own range, whose data may still be in its cache, then steals from others.
static void run_tasks(const TaskBatch *batch, int64_t thread_index) {
    for (int64_t offset = 0; offset < batch->thread_count; offset++) {
        const int64_t range = (thread_index + offset) % batch->thread_count;
        for (int64_t i; (i = task_ranges[range].next++) < task_ranges[range].end;)
            batch->tasks[i].function(batch->tasks[i].argument, batch->tasks[i].index);
    }
}

static void *run_worker(void *argument) {
    const int64_t thread_index = (intptr_t)argument;
    for (long last_generation = 0;;) {
        const int64_t start = get_nanoseconds();
        while (generation == last_generation && get_nanoseconds() - start < SPIN_NANOSECONDS)
            pause_spin();
        if (generation == last_generation) {
            pthread_mutex_lock(&wait_mutex);
            sleeping_count++;
            while (generation == last_generation) pthread_cond_wait(&batch_ready, &wait_mutex);
            sleeping_count--;
            pthread_mutex_unlock(&wait_mutex);
        }
        last_generation = generation;
        active_count++;
        const TaskBatch *batch = current_batch;
        if (batch && thread_index < batch->thread_count) run_tasks(batch, thread_index);
        if (!--active_count && is_caller_blocked) {
            pthread_mutex_lock(&wait_mutex);
            pthread_cond_signal(&workers_done);
            pthread_mutex_unlock(&wait_mutex);
        }
    }
    return NULL;
}

// A forked child has no worker threads, and may have a copy of a mutex that one of them held.
static void reset_pool(void) {
    pool_mutex = wait_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    batch_ready = workers_done = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    started_count = 1, active_count = 0, sleeping_count = 0, is_caller_blocked = 0, current_batch = NULL;
}

__attribute__((constructor)) static void register_fork_handler(void) {
    pthread_atfork(NULL, NULL, reset_pool);
}

static void distribute_tasks(const TaskBatch *batch) {
    for (pthread_t thread; started_count < batch->thread_count; started_count++) {
        if (pthread_create(&thread, NULL, run_worker, (void *)(intptr_t)started_count)) break;
        pthread_detach(thread);
    }
    for (int64_t i = 0; i < batch->thread_count; i++) {
        task_ranges[i].next = batch->task_count * i / batch->thread_count;
        task_ranges[i].end = batch->task_count * (i + 1) / batch->thread_count;
    }
    current_batch = batch;
    generation++;
    if (sleeping_count) {
        pthread_mutex_lock(&wait_mutex);
        pthread_cond_broadcast(&batch_ready);
        pthread_mutex_unlock(&wait_mutex);
    }
    run_tasks(batch, 0);
    // Only active workers are waited for: one that is still waking up finds no batch.
    current_batch = NULL;
    wait_for_workers();
}

// Runs the batches in order. If another caller is using the pool, they run on the calling thread.
void od_run_batches(const TaskBatch *batches, int64_t count) {
    for (const TaskBatch *batch = batches; batch < batches + count; batch++) {
        if (batch->thread_count > 1 && !pthread_mutex_trylock(&pool_mutex)) {
            distribute_tasks(batch);
            pthread_mutex_unlock(&pool_mutex);
        } else {
            for (const Task *task = batch->tasks; task < batch->tasks + batch->task_count; task++)
                task->function(task->argument, task->index);
        }
    }
}

// Global reductions. `addresses` has a pair for each parameter: its operand, then its result.
void od_reduce_global_sum(double *const *addresses, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += *addresses[2 * i];
    for (int64_t i = 0; i < count; i++) *addresses[2 * i + 1] = sum;
}

void od_reduce_global_max(double *const *addresses, int64_t count) {
    double maximum = -INFINITY;
    for (int64_t i = 0; i < count; i++)
        if (*addresses[2 * i] > maximum || isnan(*addresses[2 * i])) maximum = *addresses[2 * i];
    for (int64_t i = 0; i < count; i++) *addresses[2 * i + 1] = maximum;
}
