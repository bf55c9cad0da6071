// Finds the addresses of arrays through Python's buffer protocol. Requires operands.h.
// native/buffer_resolver.py builds the structures that it reads.
#include <stddef.h>
#include <stdlib.h>

// Py_buffer and these functions are part of Python's stable ABI from 3.11. They are declared here,
// and the functions passed in, so that the build needs neither Python's headers nor its library.
typedef struct {
    void *address, *object;
    ptrdiff_t bytes, item_size;
    int read_only, rank;
    void *format, *shape, *strides, *suboffsets, *internal;
} BufferView;
typedef struct {
    void *(*get_item)(void *, ptrdiff_t);
    int (*get_buffer)(void *, BufferView *, int);
    int (*is_contiguous)(const BufferView *, char);
    void (*release_buffer)(BufferView *);
    ptrdiff_t (*get_length)(void *);
    int (*append_item)(void *, void *);
    int (*get_next_item)(void *, ptrdiff_t *, void **, void **);
    int (*compare_objects)(void *, void *, int);
} PythonApi;
enum { PY_BUF_STRIDES = 0x18, PY_EQ = 2 };

// The expected size and use of an array. `*target` receives its address.
typedef struct { int64_t bytes, use, *target, overlaps; } BufferRequest;
typedef struct { int64_t start, end; } AddressRange;
typedef struct {
    PythonApi python;
    BufferRequest *requests;
    AddressRange *updated_ranges;
    int64_t request_count, updated_count;
    int64_t moved_uses;  // a bit for each use that has a new address; the caller clears it
} ResolverState;

static void record_address(ResolverState *state, const BufferRequest *request, int64_t address) {
    if (request->use == OUTPUT) request_huge_pages(address, request->bytes);
    state->moved_uses |= (*request->target != address) << request->use;
    *request->target = address;
}

// Records the address of each array of `list` from `first_index` on. Returns the index of the first
// array that has the wrong size or needs a copy, or the request count if there is none.
int64_t od_resolve_addresses(ResolverState *state, void *list, int64_t first_index) {
    const PythonApi *python = &state->python;
    for (int64_t i = first_index; i < state->request_count; i++) {
        const BufferRequest *request = state->requests + i;
        BufferView view;
        if (python->get_buffer(python->get_item(list, i), &view, PY_BUF_STRIDES)) return i;
        const int64_t address = (intptr_t)view.address;
        const int is_usable = view.bytes == request->bytes && address % view.item_size == 0 &&
                              !(view.read_only && request->use != READ) && python->is_contiguous(&view, 'C');
        python->release_buffer(&view);
        if (!is_usable) return i;
        record_address(state, request, address);
    }
    return state->request_count;
}

static int compare_starts(const void *first, const void *second) {
    const int64_t a = ((const AddressRange *)first)->start, b = ((const AddressRange *)second)->start;
    return (a > b) - (a < b);
}

// Marks each array that shares memory with another, UPDATED array. Returns how many it marked.
int64_t od_mark_overlaps(ResolverState *state) {
    BufferRequest *const begin = state->requests, *const end = begin + state->request_count;
    AddressRange *ranges = state->updated_ranges;
    if (state->moved_uses >> UPDATED & 1) {
        state->updated_count = 0;
        for (const BufferRequest *request = begin; request < end; request++)
            if (request->use == UPDATED)
                ranges[state->updated_count++] = (AddressRange){*request->target, *request->target + request->bytes};
        qsort(ranges, state->updated_count, sizeof(AddressRange), compare_starts);
    }
    int64_t overlap_count = 0;
    for (BufferRequest *request = begin; request < end; request++) {
        request->overlaps = 0;
        if (request->use == OUTPUT || !(state->moved_uses & (1 << request->use | 1 << UPDATED))) continue;
        // A binary search for the number of ranges that start before the array's end.
        int64_t low = 0;
        for (int64_t high = state->updated_count; low < high;) {
            const int64_t middle = (low + high) / 2;
            if (ranges[middle].start < *request->target + request->bytes) low = middle + 1;
            else high = middle;
        }
        // An UPDATED array's own range is one of them.
        low -= request->use == UPDATED;
        overlap_count += request->overlaps = low > 0 && ranges[low - 1].end > *request->target;
    }
    return overlap_count;
}
