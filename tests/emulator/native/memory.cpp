// Checks every load and store of a kernel before it happens.
//
// Kernels are built with the compiler's sanitizer instrumentation but without its libraries; the
// hooks are defined here. Pointers stay plain pointers, so the kernel source needs no rewriting.
#include <dlfcn.h>

#include <cstring>

#include "runtime.h"

namespace emulator {
namespace {

constexpr size_t max_threadgroup_bytes = 32768;
constexpr unsigned max_variables = 64;

struct SharedVariable {
  const char* data;
  size_t size, first_flag;
};

Dispatch active_dispatch;
Buffer* buffer_cache[64];  // Hashed by address, so that most accesses skip the search.
SharedVariable shared[max_variables];
unsigned shared_count;
size_t shared_size;
unsigned char shared_written[max_threadgroup_bytes];

inline bool contains_range(const char* data, size_t size, const char* address, size_t width) {
  size_t offset = uintptr_t(address) - uintptr_t(data);
  return offset < size && offset + width <= size;
}

Buffer* find_buffer(const char* address, size_t width, bool is_write) {
  Buffer* nearest = nullptr;
  size_t min_distance = SIZE_MAX;
  for (Buffer* b = active_dispatch.buffers;
       b != active_dispatch.buffers + active_dispatch.buffer_count; ++b) {
    if (contains_range(b->data, b->size, address, width)) return b;
    size_t distance = address < b->data ? b->data - address : address + width - b->data - b->size;
    if (distance < min_distance) min_distance = distance, nearest = b;
  }
  report_fault("out-of-bounds %s at byte %td of '%s', which has %zu bytes",
               is_write ? "write" : "read", address - nearest->data, nearest->name, nearest->size);
}

void check_outside_buffers(const char* address, size_t width, bool is_write) {
  if (is_on_current_stack(address)) return;
  for (SharedVariable* s = shared; s != shared + shared_count; ++s) {
    if (!contains_range(s->data, s->size, address, width)) continue;
    unsigned char* flags = shared_written + s->first_flag + (address - s->data);
    if (is_write) memset(flags, 1, width);
    if (memchr(flags, 0, width))
      report_fault("read of threadgroup memory that was not written yet");
    return;
  }
  // Program-scope constants live in the kernel's own library.
  Dl_info address_info, kernel_info;
  if (!is_write && dladdr(address, &address_info) &&
      dladdr((void*)active_dispatch.entry, &kernel_info) &&
      address_info.dli_fbase == kernel_info.dli_fbase)
    return;
  report_fault("out-of-bounds %s far from every buffer", is_write ? "write" : "read");
}

__attribute__((always_inline)) inline void check_access(const char* address, size_t width,
                                                        bool is_write) {
  if (!contains_range(active_dispatch.arena, active_dispatch.arena_size, address, width))
    return check_outside_buffers(address, width, is_write);
  Buffer*& b = buffer_cache[(uintptr_t(address) >> 16) * 0x9e3779b97f4a7c15u >> 58];
  if (!contains_range(b->data, b->size, address, width)) b = find_buffer(address, width, is_write);
  size_t offset = address - b->data;
  if (is_write == b->is_output)
    memset(b->accessed + offset, 1, width);
  else if (is_write)
    report_fault("write to the input '%s' at byte %zu", b->name, offset);
  else if (!b->is_initialized && memchr(b->accessed + offset, 0, width))
    report_fault("read of the output '%s' at byte %zu before it was written", b->name, offset);
}

}  // namespace

void start_memory_checks(const Dispatch& dispatch) {
  active_dispatch = dispatch;
  for (Buffer*& b : buffer_cache) b = dispatch.buffers;
  shared_count = shared_size = 0;
}

void reset_threadgroup_memory() { memset(shared_written, 0, shared_size); }

void register_shared(const void* variable, unsigned long size) {
  for (unsigned i = 0; i < shared_count; ++i)
    if (shared[i].data == variable) return;
  if (shared_count == max_variables || shared_size + size > max_threadgroup_bytes)
    report_fault("more than %zu bytes or %u variables of threadgroup memory", max_threadgroup_bytes,
                 max_variables);
  shared[shared_count++] = {static_cast<const char*>(variable), size, shared_size};
  memset(shared_written + shared_size, 0, size);
  shared_size += size;
}

extern "C" {

#define HOOKS(width)                                                              \
  void __tsan_read##width(char* address) { check_access(address, width, false); } \
  void __tsan_write##width(char* address) { check_access(address, width, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(char* address, size_t width) { check_access(address, width, false); }
void __tsan_write_range(char* address, size_t width) { check_access(address, width, true); }
void __tsan_init() {}

void __ubsan_handle_out_of_bounds(void*, long index) {
  report_fault("out-of-bounds index %ld into a local or threadgroup array", index);
}
void __ubsan_handle_divrem_overflow() { report_fault("integer division by zero"); }
void __ubsan_handle_missing_return() { report_fault("a function ended without returning a value"); }
void __ubsan_handle_type_mismatch_v1() {
  report_fault(
      "unaligned vector access: an input may be a slice, so check its address or use packed loads");
}

}  // extern "C"
}  // namespace emulator
