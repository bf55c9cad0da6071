// State shared by memory.cpp and scheduler.cpp.
#pragma once
#include <cstddef>
#include <cstdint>

#include "interface.h"

namespace emulator {

// These two mirror the ctypes structures in execute.py.
struct Buffer {
  const char* name;
  char* data;
  unsigned char* accessed;  // One flag per byte: read for an input, written for an output.
  size_t size;
  bool is_output, is_initialized;
};

struct Dispatch {
  void (*entry)(void* const* buffers, const Thread* thread);
  Buffer* buffers;
  unsigned buffer_count;
  char* arena;
  size_t arena_size;
  Dim3 grid, threadgroup;
  bool needs_fibers, is_reversed, flushes_subnormals;
};

// Aborts the dispatch from any stack, and returns the message to Python.
[[noreturn]] void report_fault(const char* format, ...) __attribute__((format(printf, 1, 2)));
bool is_on_current_stack(const char* address);

void start_memory_checks(const Dispatch& dispatch);
void reset_threadgroup_memory();

}  // namespace emulator
