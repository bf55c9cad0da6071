// The interface between a compiled kernel and the emulator's runtime.
#pragma once

namespace emulator {

struct Dim3 {
  unsigned x, y, z;
};

// Fields are named after Metal's attributes, so the generated entry point needs no table.
struct Thread {
  Dim3 thread_position_in_grid, thread_position_in_threadgroup, threadgroup_position_in_grid;
  Dim3 threads_per_grid, threadgroups_per_grid;
  Dim3 threads_per_threadgroup, dispatch_threads_per_threadgroup;
  unsigned thread_index_in_threadgroup, thread_index_in_simdgroup;
  unsigned simdgroup_index_in_threadgroup, simdgroups_per_threadgroup;
  unsigned threads_per_simdgroup, thread_execution_width;
};

constexpr unsigned simd_width = 32;
enum Collective { sum, maximum, minimum, shuffle, simdgroup_sync, threadgroup_sync };
enum ScalarType { floating, signed_integer, unsigned_integer };

// Waits for the rest of the group. `line` distinguishes lanes that took different branches.
unsigned run_collective(Collective collective, int line, ScalarType scalar_type, unsigned bits,
                        unsigned source_lane);
unsigned get_lane();
void register_shared(const void* threadgroup_variable, unsigned long size);

unsigned short narrow_to_half(float value);
float widen_half(unsigned short bits);

}  // namespace emulator
