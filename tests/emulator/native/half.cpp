// Conversions between float and half, written out because older compilers have no _Float16.
#include <cmath>

#include "interface.h"

namespace emulator {

unsigned short narrow_to_half(float value) {
  unsigned wide = __builtin_bit_cast(unsigned, value);
  unsigned sign = wide >> 16 & 0x8000, magnitude = wide & 0x7fffffff;
  if (std::isnan(value)) return sign | 0x7e00;
  if (std::fabs(value) >= 65520.0f) return sign | 0x7c00;
  if (std::fabs(value) < 0x1p-14f) return sign | unsigned(std::rint(std::fabs(value) * 0x1p24f));
  return sign | (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

float widen_half(unsigned short bits) {
  unsigned abs_bits = bits & 0x7fff;
  unsigned exponent_shift = abs_bits >= 0x7c00 ? 255 - 31 : 127 - 15;
  float magnitude = abs_bits < 0x400
                        ? abs_bits * 0x1p-24f
                        : __builtin_bit_cast(float, (abs_bits << 13) + (exponent_shift << 23));
  return bits & 0x8000 ? -magnitude : magnitude;
}

}  // namespace emulator
