// The subset of NVRTC's built-in declarations that kernels may use. No other name compiles.
#pragma once
#include "interface.h"

#define __CUDA_ARCH__ 900
#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(threads)

// The entry point takes the running thread as a parameter.
#define blockIdx (emulator_thread.threadgroup_position_in_grid)
#define blockDim (emulator_thread.dispatch_threads_per_threadgroup)
#define threadIdx (emulator_thread.thread_position_in_threadgroup)

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

#define EMULATOR_UNARY(name) inline float name(float x) { return __builtin_##name(x); }
#define EMULATOR_BINARY(name) inline float name(float x, float y) { return __builtin_##name(x, y); }
namespace cuda_math {
EMULATOR_UNARY(fabsf) EMULATOR_UNARY(floorf) EMULATOR_UNARY(rintf) EMULATOR_UNARY(sqrtf)
EMULATOR_UNARY(expf) EMULATOR_UNARY(logf) EMULATOR_UNARY(sinf) EMULATOR_UNARY(cosf)
EMULATOR_UNARY(tanhf)
EMULATOR_BINARY(copysignf) EMULATOR_BINARY(powf) EMULATOR_BINARY(atan2f) EMULATOR_BINARY(fmodf)
}  // namespace cuda_math
using namespace cuda_math;

// Only whole warps are modelled, so any other mask selects an invalid lane.
inline float __shfl_xor_sync(unsigned lanes, float x, int mask, int line = __builtin_LINE()) {
  unsigned source = lanes == ~0u ? emulator::get_lane() ^ mask : ~0u;
  return __uint_as_float(emulator::run_collective(emulator::shuffle, line, emulator::floating,
                                                  __float_as_uint(x), source));
}

inline int __reduce_add_sync(unsigned lanes, int x, int line = __builtin_LINE()) {
  return emulator::run_collective(emulator::sum, line, emulator::signed_integer, x, ~lanes);
}

inline int __reduce_max_sync(unsigned lanes, int x, int line = __builtin_LINE()) {
  return emulator::run_collective(emulator::maximum, line, emulator::signed_integer, x, ~lanes);
}
