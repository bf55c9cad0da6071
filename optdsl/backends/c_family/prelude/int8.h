// Rounds x to three mantissa bits. The result has the sign in bit 15, the quantization level in bits
// 4 to 14, and in bits 0 to 2 the dither that rounds the level again in a block with a shift. Only
// zero has level 0: a subnormal is raised to level 8. Infinity has level 0x7F8, and NaN 0x7FC.
OD_INLINE ushort od_quantize_int8(float x, uint rounding_bits) {
    const int bits = (int)(od_to_bits(x) & 0x7FFFFFFFu), normal = bits < 0x800000 ? 0x800000 : bits;
    const uint sum = (uint)(normal > 0x7FC00000 ? 0x7FC00000 : normal) + (rounding_bits << 4);
    const uint magnitude = x == 0.0f ? 0u : (sum >> 16 & 0x7FF0u) | (rounding_bits & 7u);
    return (ushort)(x < 0.0f ? magnitude | 0x8000u : magnitude);
}

// Rounds to nearest. A result of od_stochastic_round_int8 has its dither in its lowest three bits.
OD_INLINE ushort od_quantize_int8_nearest(float x) {
    const uint remainder = od_to_bits(x) & 0xFFFFFu;
    return od_quantize_int8(x, remainder < 8u ? 0x8000u | remainder : 0x8000u);
}

OD_INLINE ushort od_get_int8_level(ushort quantized) {
    return (ushort)(quantized >> 4 & 0x7FF);
}

// Returns the lowest level that is still 5 binary orders of magnitude inside the range of a signed
// block, or 10 inside that of an unsigned block.
OD_INLINE short od_compute_int8_threshold(ushort max_level, ushort is_signed, ushort shift) {
    return (short)((short)max_level - (short)((128 << shift) - 40) * (is_signed ? 1 : 2));
}

// A block needs a larger shift unless the sum of these terms over its elements is positive. Levels
// up to 8 have underflowed in float32 too, and are not counted.
OD_INLINE short od_compare_int8_level(short level, short threshold) {
    return (short)(level <= 8 ? 0 : level < threshold ? -1 : 1);
}

// `max_level` is the largest finite level. The lowest four bits are 0 in a basic block, and 8 plus
// the shift in an extended block.
OD_INLINE ushort od_compute_int8_scale(ushort max_level, ushort is_signed, ushort shift, ushort is_finite) {
    const ushort top = (ushort)((max_level + (1 << shift) - 1) >> shift << shift);
    return (ushort)(is_signed << 15 | top << 4 | (shift || !is_finite ? 8 | shift : 0));
}

// On underflow, the code is 0 in a signed block and 1 in an unsigned block. This function and
// od_from_int8 use 16-bit arithmetic, so that a vector holds twice as many elements.
OD_INLINE ushort od_to_int8(ushort quantized, ushort scale) {
    const short max_code = scale >> 15 ? 127 : 255, min_code = scale >> 15 ? 0 : 1;
    const short shift = scale & 3, level = (short)od_get_int8_level(quantized);
    const short offset = (short)(max_code - (scale & 8 ? 2 : 0) - (od_get_int8_level(scale) >> shift));
    const short dither = (short)(((quantized & 7) ^ 3) >> (3 - shift));
    const short code = (short)(((short)(level + dither) >> shift) + offset);
    const short finite = level == 0 ? 0 : code < min_code ? min_code : code;
    const short non_finite = (short)(level == 0x7F8 ? max_code - 1 : max_code);
    const short min_non_finite_level = scale & 8 ? 0x7F8 : 0x800;
    return (ushort)((level >= min_non_finite_level ? non_finite : finite) | (quantized >> 8 & 128));
}

// Returns the bits of the bfloat16 that `code` represents.
OD_INLINE ushort od_from_int8(ushort code, ushort scale) {
    const ushort max_code = scale >> 15 ? 127 : 255, zero_bits = scale == 0x7FC0 ? scale : 0;
    const ushort top_code = (ushort)(max_code - (scale & 8 ? 2 : 0)), stride = (ushort)(16 << (scale & 3));
    const ushort magnitude = code & max_code, offset = (ushort)((scale & 0x7FF0) - top_code * stride);
    const ushort finite = (ushort)(magnitude * stride + offset);
    const ushort non_finite = magnitude == max_code ? 0x7FC0 : 0x7F80;
    const ushort bits = ((scale & 8) != 0) & (magnitude > top_code) ? non_finite : finite;
    return magnitude == 0 ? zero_bits : (ushort)(bits + ((code - magnitude) << 8));
}

OD_INLINE float od_stochastic_round_int8(float x, uint rounding_bits) {
    const uint rounded = (od_to_bits(x) + (rounding_bits << 4)) & 0xFFF00000u;
    const uint dither = od_abs(od_from_bits(rounded)) < INFINITY ? rounding_bits & 7u : 0u;
    return od_abs(x) >= 1.17549435e-38f ? od_from_bits(rounded | dither) : x;
}
