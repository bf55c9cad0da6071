// The subset of Metal's standard library that kernels may use. No other name compiles.
// No system header is included: they would dominate compile time and leak names Metal lacks.
#pragma once
#include "types.h"

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__

namespace metal {

// The deleted templates catch every argument that is not a float: Metal would pick a narrower
// overload for it, or find the call ambiguous.
#define EMULATOR_UNARY(Result, name, value)     \
  inline Result name(float x) { return value; } \
  template <typename A> void name(A) = delete;
#define EMULATOR_BINARY(name, value)                   \
  inline float name(float x, float y) { return value; } \
  template <typename A, typename B> void name(A, B) = delete;

#define EMULATOR_EXACT_FUNCTIONS                           \
  EMULATOR_UNARY(float, abs, __builtin_fabsf(x))           \
  EMULATOR_UNARY(float, fabs, __builtin_fabsf(x))          \
  EMULATOR_UNARY(float, floor, __builtin_floorf(x))        \
  EMULATOR_UNARY(float, ceil, __builtin_ceilf(x))          \
  EMULATOR_UNARY(float, rint, __builtin_rintf(x))          \
  EMULATOR_UNARY(float, round, __builtin_roundf(x))        \
  EMULATOR_UNARY(float, trunc, __builtin_truncf(x))        \
  EMULATOR_BINARY(max, x != x ? y : x < y ? y : x)         \
  EMULATOR_BINARY(min, x != x ? y : y < x ? y : x)         \
  EMULATOR_BINARY(fmax, max(x, y))                         \
  EMULATOR_BINARY(fmin, min(x, y))

EMULATOR_EXACT_FUNCTIONS
EMULATOR_UNARY(bool, isnan, __builtin_isnan(x))
EMULATOR_UNARY(bool, isinf, __builtin_isinf(x))
EMULATOR_UNARY(bool, isfinite, __builtin_isfinite(x))
EMULATOR_UNARY(bool, signbit, as_type<int>(x) < 0)
EMULATOR_BINARY(copysign, __builtin_copysignf(x, y))

inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
template <typename A, typename B, typename C> void fma(A, B, C) = delete;
inline float clamp(float x, float low, float high) { return min(max(x, low), high); }
template <typename A, typename B, typename C> void clamp(A, B, C) = delete;
template <typename T> inline T select(T a, T b, bool condition) { return condition ? b : a; }

inline int abs(int x) { return x < 0 ? -x : x; }
inline uint mulhi(uint x, uint y) { return ulong(x) * y >> 32; }
#define EMULATOR_ORDERED(T)                        \
  inline T max(T x, T y) { return x < y ? y : x; } \
  inline T min(T x, T y) { return y < x ? y : x; } \
  inline T clamp(T x, T low, T high) { return min(max(x, low), high); }
EMULATOR_ORDERED(int)
EMULATOR_ORDERED(uint)
EMULATOR_ORDERED(ushort)
EMULATOR_ORDERED(long)
EMULATOR_ORDERED(ulong)

namespace precise {
EMULATOR_EXACT_FUNCTIONS
EMULATOR_UNARY(float, sqrt, __builtin_sqrtf(x))
// Metal rounds this once, so it is not always the reciprocal of a rounded root.
EMULATOR_UNARY(float, rsqrt, float(1.0 / __builtin_sqrt(x)))
EMULATOR_UNARY(float, exp, __builtin_expf(x))
EMULATOR_UNARY(float, exp2, __builtin_exp2f(x))
EMULATOR_UNARY(float, log, __builtin_logf(x))
EMULATOR_UNARY(float, log2, __builtin_log2f(x))
EMULATOR_UNARY(float, log10, __builtin_log10f(x))
EMULATOR_UNARY(float, sin, __builtin_sinf(x))
EMULATOR_UNARY(float, cos, __builtin_cosf(x))
EMULATOR_UNARY(float, tan, __builtin_tanf(x))
EMULATOR_UNARY(float, tanh, __builtin_tanhf(x))
EMULATOR_BINARY(atan2, __builtin_atan2f(x, y))
EMULATOR_BINARY(pow, __builtin_powf(x, y))
EMULATOR_BINARY(fmod, __builtin_fmodf(x, y))
EMULATOR_BINARY(divide, x / y)
}  // namespace precise

#define EMULATOR_LINE int line = __builtin_LINE()
#define EMULATOR_COLLECTIVE(T, scalar_type, collective, source)                         \
  {                                                                                     \
    return as_type<T>(emulator::run_collective(emulator::collective, line, scalar_type, \
                                               as_type<uint>(x), source));              \
  }
#define EMULATOR_SIMD(T, scalar_type)                                                     \
  inline T simd_sum(T x, EMULATOR_LINE) EMULATOR_COLLECTIVE(T, scalar_type, sum, 0)       \
  inline T simd_max(T x, EMULATOR_LINE) EMULATOR_COLLECTIVE(T, scalar_type, maximum, 0)   \
  inline T simd_min(T x, EMULATOR_LINE) EMULATOR_COLLECTIVE(T, scalar_type, minimum, 0)   \
  inline T simd_shuffle(T x, ushort source, EMULATOR_LINE)                                \
      EMULATOR_COLLECTIVE(T, scalar_type, shuffle, source)                                \
  inline T simd_shuffle_xor(T x, ushort mask, EMULATOR_LINE)                              \
      EMULATOR_COLLECTIVE(T, scalar_type, shuffle, emulator::get_lane() ^ mask)           \
  inline T simd_shuffle_down(T x, ushort delta, EMULATOR_LINE)                            \
      EMULATOR_COLLECTIVE(T, scalar_type, shuffle,                                        \
          emulator::get_lane() + (emulator::get_lane() + delta < emulator::simd_width) * delta)
EMULATOR_SIMD(float, emulator::floating)
EMULATOR_SIMD(int, emulator::signed_integer)
EMULATOR_SIMD(uint, emulator::unsigned_integer)
// Metal has no bool or 64-bit reductions; C++ would implicitly convert the argument.
template <typename T> void simd_sum(T) = delete;
template <typename T> void simd_max(T) = delete;
template <typename T> void simd_min(T) = delete;
void simd_shuffle_xor(bool, ushort) = delete;

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
inline mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags, EMULATOR_LINE) {
  emulator::run_collective(emulator::threadgroup_sync, line, emulator::floating, 0, 0);
}
inline void simdgroup_barrier(mem_flags, EMULATOR_LINE) {
  emulator::run_collective(emulator::simdgroup_sync, line, emulator::floating, 0, 0);
}

}  // namespace metal

using namespace metal;

#ifdef EMULATOR_TYPE_CHECK
#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#else
#define device
#define constant
#define threadgroup
#endif
#define thread
