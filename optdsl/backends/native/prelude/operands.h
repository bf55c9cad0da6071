// Declarations that the thread pool, the buffer resolver, the tree guard and the MLX primitive share.
#define _DEFAULT_SOURCE 1
#include <stdint.h>
#include <sys/mman.h>

typedef struct { void (*function)(const void *, int64_t); const void *argument; int64_t index; } Task;
// Tasks that can run in any order.
typedef struct { const Task *tasks; int64_t task_count, thread_count; } TaskBatch;

// How a step uses an array. CHECKED arrays only have to keep their shape and dtype, and SCALARS
// are copied into the table of a group's arguments.
enum { READ, UPDATED, OUTPUT, CHECKED, SCALARS };
// The status of an array. That of several arrays is the maximum of their statuses.
enum { USABLE, UNUSABLE, LAZY, MISMATCHED };
enum { MAX_RANK = 64 };
typedef struct { int64_t address, dtype, rank, shape[MAX_RANK]; } ArrayInfo;

// The first write to each small page of a new buffer causes a page fault, which costs more than
// the kernel's work on that page.
static inline void request_huge_pages(int64_t address, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    if (bytes >= 1 << 22)
        madvise((void *)((address + 0xFFFF) & ~0xFFFF), bytes - 0x10000, MADV_HUGEPAGE);
#endif
}
