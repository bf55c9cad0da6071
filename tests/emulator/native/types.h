// Metal's scalar and vector types, in two forms.
//
// libclang checks address spaces, which C++ classes cannot live in, so it gets built-in types.
// g++ runs the kernel and gets classes, which can reject the conversions that Metal rejects.
#pragma once
#include "interface.h"

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;

template <typename To, typename From>
inline To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of one size");
  return __builtin_bit_cast(To, value);
}

#ifdef EMULATOR_TYPE_CHECK

typedef _Float16 half;
typedef __bf16 bfloat;
#define EMULATOR_VECTOR(T, N)                                 \
  typedef T T##N __attribute__((ext_vector_type(N))); \
  typedef T##N packed_##T##N;

#else

struct half {
  ushort bits;
  half() = default;
  half(float value) : bits(emulator::narrow_to_half(value)) {}
  operator float() const { return emulator::widen_half(bits); }
};

struct bfloat {
  ushort bits;
  bfloat() = default;
  explicit bfloat(float value) {
    uint wide = as_type<uint>(value);
    // The rounding carry would turn some NaNs into infinity or zero.
    bool is_nan = (wide & 0x7fffffffu) > 0x7f800000u;
    bits = is_nan ? 0x7fc0u : (wide + 0x7fffu + (wide >> 16 & 1u)) >> 16;
  }
  operator float() const { return as_type<float>(uint(bits) << 16); }
};

namespace emulator {

// Arithmetic stays narrow unless the other operand is a float or the other narrow type.
template <typename A, typename B> struct Narrow {};
#define EMULATOR_NARROW(T)                                 \
  template <> struct Narrow<T, T> { typedef T type; };     \
  template <> struct Narrow<T, int> { typedef T type; };   \
  template <> struct Narrow<int, T> { typedef T type; };
EMULATOR_NARROW(half)
EMULATOR_NARROW(bfloat)

template <typename T, int N, int Alignment> struct Vector;
template <typename T, int Alignment>
struct alignas(Alignment) Vector<T, 2, Alignment> {
  T x, y;
  Vector() = default;
  Vector(T x, T y) : x(x), y(y) {}
};
template <typename T, int Alignment>
struct alignas(Alignment) Vector<T, 3, Alignment> {
  T x, y, z;
  Vector() = default;
  Vector(T x, T y, T z) : x(x), y(y), z(z) {}
};
template <typename T, int Alignment>
struct alignas(Alignment) Vector<T, 4, Alignment> {
  T x, y, z, w;
  Vector() = default;
  Vector(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
};

}  // namespace emulator

#define EMULATOR_OPERATOR(symbol)                                                    \
  template <typename A, typename B, typename T = typename emulator::Narrow<A, B>::type> \
  inline T operator symbol(A a, B b) { return T(float(a) symbol float(b)); }
EMULATOR_OPERATOR(+)
EMULATOR_OPERATOR(-)
EMULATOR_OPERATOR(*)
EMULATOR_OPERATOR(/)

#define EMULATOR_VECTOR(T, N)                                         \
  typedef emulator::Vector<T, N, sizeof(T) * (N == 3 ? 4 : N)> T##N;  \
  typedef emulator::Vector<T, N, sizeof(T)> packed_##T##N;

#endif

#define EMULATOR_VECTORS(T) EMULATOR_VECTOR(T, 2) EMULATOR_VECTOR(T, 3) EMULATOR_VECTOR(T, 4)
EMULATOR_VECTORS(float)
EMULATOR_VECTORS(half)
EMULATOR_VECTORS(bfloat)
EMULATOR_VECTORS(int)
EMULATOR_VECTORS(uint)
EMULATOR_VECTORS(ushort)
EMULATOR_VECTORS(uchar)

typedef half float16_t;
typedef bfloat bfloat16_t;
