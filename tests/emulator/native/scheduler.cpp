// Runs the threads of one dispatch: in a plain loop, or as fibers if they wait for each other.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cstdarg>
#include <cstdio>

#include "runtime.h"

namespace emulator {
namespace {

constexpr unsigned max_threads = 1024;
// Not a power of two, or the tops of all stacks would compete for the same cache sets.
constexpr size_t stack_size = 65536 + 320;

enum State { waiting, finished };

struct Fiber {
  jmp_buf resume;  // Switching with swapcontext would cost a system call each time.
  Thread thread;
  State state;
  Collective collective;
  ScalarType scalar_type;
  int line;
  unsigned bits, source_lane;
};

const Dispatch* dispatch;
void* pointers[512];
Fiber fibers[max_threads];
Fiber* current;
alignas(64) char stacks[max_threads][stack_size];
const char* stack_top;
jmp_buf scheduler, abort_point;
char message[512];

unsigned count_elements(Dim3 t) { return t.x * t.y * t.z; }
unsigned divide_round_up(unsigned a, unsigned b) { return (a + b - 1) / b; }
unsigned order_index(unsigned i, unsigned count) {
  return dispatch->is_reversed ? count - 1 - i : i;
}

Dim3 unravel_index(size_t index, Dim3 size) {
  if (index < size.x) return {unsigned(index), 0, 0};
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

void set_thread_position(Thread& thread, unsigned index) {
  Dim3 local = unravel_index(index, thread.threads_per_threadgroup);
  Dim3 group = thread.threadgroup_position_in_grid, full_size = dispatch->threadgroup;
  thread.thread_position_in_threadgroup = local;
  thread.thread_position_in_grid = {group.x * full_size.x + local.x,
                                    group.y * full_size.y + local.y,
                                    group.z * full_size.z + local.z};
  thread.thread_index_in_threadgroup = index;
  thread.thread_index_in_simdgroup = index % simd_width;
  thread.simdgroup_index_in_threadgroup = index / simd_width;
}

__attribute__((noinline)) void yield_fiber() {
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) void resume_fiber(Fiber* fiber) {
  current = fiber;
  stack_top = stacks[fiber - fibers] + stack_size;
  if (!_setjmp(scheduler)) _longjmp(fiber->resume, 1);
}

void run_fiber_loop() {
  for (;;) {
    yield_fiber();
    dispatch->entry(pointers, &current->thread);
    current->state = finished;
  }
}

__attribute__((noinline)) void start_fiber(unsigned index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[index], 0, stack_size};
  makecontext(&context, run_fiber_loop, 0);
  current = fibers + index;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Metal leaves the order of a reduction unspecified; a tree is the most likely.
template <typename T>
unsigned reduce_lanes(const Fiber* lanes) {
  T values[simd_width];
  for (unsigned i = 0; i < simd_width; ++i) values[i] = __builtin_bit_cast(T, lanes[i].bits);
  for (unsigned step = simd_width / 2; step; step /= 2)
    for (unsigned i = 0; i < step; ++i) {
      T a = values[i], b = values[i + step];
      bool takes_b = a != a || (lanes->collective == maximum ? a < b : b < a);
      values[i] = lanes->collective == sum ? a + b : takes_b ? b : a;
    }
  return __builtin_bit_cast(unsigned, values[0]);
}

void complete_collective(Fiber* lanes, unsigned count) {
  if (count < simd_width)
    report_fault("SIMD call on line %d in a partial SIMD group of %u lanes", lanes->line, count);
  unsigned results[simd_width];
  if (lanes->collective == shuffle) {
    for (unsigned i = 0; i < simd_width; ++i) results[i] = lanes[lanes[i].source_lane].bits;
  } else {
    std::fill_n(results, simd_width,
                lanes->scalar_type == floating         ? reduce_lanes<float>(lanes)
                : lanes->scalar_type == signed_integer ? reduce_lanes<int>(lanes)
                                                  : reduce_lanes<unsigned>(lanes));
  }
  for (unsigned i = 0; i < simd_width; ++i) lanes[i].bits = results[i];
}

// Returns whether the threads wait at one call; false means that all of them have finished.
bool is_converged(Fiber* threads, unsigned count) {
  Fiber* end = threads + count;
  Fiber* first = std::find_if(threads, end, [](Fiber& f) { return f.state == waiting; });
  if (first == end) return false;
  for (Fiber* f = threads; f != end; ++f)
    if (f->state != waiting || f->collective != first->collective || f->line != first->line) {
      current = f;
      report_fault("divergence: this thread missed the %s on line %d",
                   first->collective == threadgroup_sync ? "barrier" : "SIMD call", first->line);
    }
  return true;
}

// A SIMD group runs as far ahead of the others as it may, which exposes missing barriers.
void run_simdgroup(Fiber* lanes, unsigned count) {
  for (;;) {
    for (unsigned i = 0; i < count; ++i) resume_fiber(lanes + order_index(i, count));
    if (!is_converged(lanes, count) || lanes->collective == threadgroup_sync) return;
    complete_collective(lanes, count);
  }
}

void run_threadgroup(const Thread& common) {
  unsigned count = count_elements(common.threads_per_threadgroup);
  reset_threadgroup_memory();
  if (!dispatch->needs_fibers) {
    current->thread = common;
    for (unsigned i = 0; i < count; ++i) {
      set_thread_position(current->thread, order_index(i, count));
      dispatch->entry(pointers, &current->thread);
    }
    return;
  }
  for (unsigned i = 0; i < count; ++i) set_thread_position(fibers[i].thread = common, i);
  do {
    for (unsigned i = 0; i < common.simdgroups_per_threadgroup; ++i) {
      unsigned first = order_index(i, common.simdgroups_per_threadgroup) * simd_width;
      run_simdgroup(fibers + first, std::min(simd_width, count - first));
    }
  } while (is_converged(fibers, count));
}

__attribute__((noinline)) void run_grid() {
  Dim3 grid = dispatch->grid, full_size = dispatch->threadgroup;
  Dim3 groups = {divide_round_up(grid.x, full_size.x), divide_round_up(grid.y, full_size.y),
                 divide_round_up(grid.z, full_size.z)};
  Thread common{};
  common.threads_per_grid = grid;
  common.threadgroups_per_grid = groups;
  common.dispatch_threads_per_threadgroup = full_size;
  common.threads_per_simdgroup = common.thread_execution_width = simd_width;
  current = fibers;
  stack_top = static_cast<char*>(__builtin_frame_address(0));
  if (dispatch->needs_fibers)
    for (unsigned i = 0; i < count_elements(full_size); ++i) start_fiber(i);
  for (unsigned i = 0; i < count_elements(groups); ++i) {
    Dim3 position = unravel_index(order_index(i, count_elements(groups)), groups);
    common.threadgroup_position_in_grid = position;
    common.threads_per_threadgroup = {std::min(full_size.x, grid.x - position.x * full_size.x),
                                      std::min(full_size.y, grid.y - position.y * full_size.y),
                                      std::min(full_size.z, grid.z - position.z * full_size.z)};
    common.simdgroups_per_threadgroup =
        divide_round_up(count_elements(common.threads_per_threadgroup), simd_width);
    run_threadgroup(common);
  }
}

// Apple GPUs are reported to treat float32 subnormals as zero.
void flush_subnormals() {
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1u << 24);
#endif
}

}  // namespace

void report_fault(const char* format, ...) {
  Dim3 position = current->thread.thread_position_in_grid;
  int used = snprintf(message, sizeof message, "thread (%u, %u, %u): ", position.x, position.y,
                      position.z);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
  _longjmp(abort_point, 1);
}

bool is_on_current_stack(const char* address) {
  return address >= __builtin_frame_address(0) && address < stack_top;
}

unsigned get_lane() { return current->thread.thread_index_in_simdgroup; }

unsigned run_collective(Collective collective, int line, ScalarType scalar_type, unsigned bits,
                        unsigned source_lane) {
  if (source_lane >= simd_width) report_fault("shuffle from lane %u on line %d", source_lane, line);
  current->state = waiting;
  current->collective = collective;
  current->line = line;
  current->scalar_type = scalar_type;
  current->bits = bits;
  current->source_lane = source_lane;
  yield_fiber();
  return current->bits;
}

// Returns the fault, or null.
extern "C" const char* emulator_run(const Dispatch* requested) {
  dispatch = requested;
  for (unsigned i = 0; i < dispatch->buffer_count; ++i) pointers[i] = dispatch->buffers[i].data;
  start_memory_checks(*dispatch);
  message[0] = 0;
  static fenv_t environment;
  fegetenv(&environment);
  if (dispatch->flushes_subnormals) flush_subnormals();
  if (!_setjmp(abort_point)) run_grid();
  fesetenv(&environment);
  return message[0] ? message : nullptr;
}

}  // namespace emulator
