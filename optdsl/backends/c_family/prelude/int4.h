// An additive sequence in the index and in the step. An element's consecutive rounding errors partly
// cancel, which independent random bits would not do.
OD_INLINE uint od_generate_dither(uint key0, uint key1, uint site, uint counter, uint index) {
    return index * 0xC13FA9A9u + (counter * 0x9E3779B9u + (od_hash_bits(key0 ^ site) ^ key1));
}

// Returns x as a bfloat16 in the high half, rounded by the low half of `dither`, and the high half of
// `dither` in the low half.
OD_INLINE uint od_quantize_int4(float x, uint dither) {
    return x != x ? 0x7FC00000u : ((od_to_bits(x) + (dither & 0xFFFFu)) & 0xFFFF0000u) | dither >> 16;
}

// Takes the dither from the low half of x, where od_stochastic_round_int4 leaves it. A bfloat16 value
// is rounded to nearest.
OD_INLINE uint od_quantize_int4_nearest(float x) {
    return od_quantize_int4(x, (od_to_bits(x) << 16) ^ 0x80000000u);
}

OD_INLINE float od_stochastic_round_int4(float x, uint dither) {
    const uint quantized = od_quantize_int4(x, dither);
    return od_from_bits((quantized & 0x7FFF0000u) < 0x7F800000u ? quantized ^ 0x8000u : quantized & 0xFFFF0000u);
}

// Orders bfloat16 values by magnitude, then by sign. Keys from 0xFF00 on are not finite.
OD_INLINE ushort od_get_int4_key(ushort bits, int is_signed) {
    return (ushort)(((bits + bits) & 0xFFFF) | (is_signed ? bits >> 15 : 0));
}

// Rotates the keys so that those that are finite and less than `peak_key` come last.
OD_INLINE ushort od_rotate_int4_key(ushort key, ushort peak_key) {
    return (ushort)((key - (peak_key < 0xFF00 ? peak_key : 0xFF00)) & 0xFFFF);
}

// Returns the largest finite magnitude beside the peak, from the largest rotated key.
OD_INLINE ushort od_get_int4_max_magnitude(uint max_rotated_key, uint peak_key) {
    const uint key = max_rotated_key + (peak_key < 0xFF00u ? peak_key : 0xFF00u);
    return (ushort)(key < 0x10000u ? 0u : (key - 0x10000u) >> 1);
}

// Returns the scale whose top level is the first at or above `max_magnitude`. The bounds keep every level,
// and every product in od_compute_int4_threshold, finite and normal.
OD_INLINE ushort od_compute_int4_scale(ushort max_magnitude, ushort shift, int is_signed, int is_divisor) {
    const int step = 64 << shift, offset = is_divisor ? 16 : 0;
    const int top = ((int)max_magnitude - offset + step - 1) & -step;
    const int bottom = (top < 0x7C00 ? top : 0x7C00) - (is_signed ? 6 : 13) * step;
    const int min_bottom = is_divisor ? 0x200 : 0xC00;
    return (ushort)(((bottom > min_bottom ? bottom : min_bottom) + offset) | (int)shift);
}

OD_INLINE uint od_pack_int4_header(uint scale, uint peak_key) {
    return scale | peak_key >> 1 << 16 | peak_key << 31;
}

// A block needs a larger shift if the sum of these terms over its elements is negative.
OD_INLINE short od_compare_int4_key(ushort key, ushort scale, int is_signed, int is_divisor) {
    const ushort threshold = (ushort)(((scale & 0xFFF0) + (is_signed ? 0 : 64 << (scale & 3))) << 1);
    const short weight = is_divisor ? 7 : 1;
    return (short)((key >= threshold ? weight + 1 : 0) - (key >= 2 ? weight : 0));
}

// Returns a float whose high half is a rounding threshold, uniform from `start` to `start + gap`. The
// product is exact, so a fused multiply-add would not change the result.
OD_INLINE uint od_compute_int4_threshold(uint quantized, float start, float gap) {
    return od_to_bits((float)(int)(quantized & 0xFFFFu) * (gap * 1.52587890625e-5f) + start);
}

// The threshold between the levels 1 and 1.5, 2, 4 or 16. A divisor's is uniform in the bit pattern,
// which is close to the logarithm, and its high half is only a fraction.
OD_INLINE uint od_compute_int4_level_threshold(uint quantized, uint scale, int is_divisor) {
    const float gap = (float)(int)(0x1E060201u >> (8u * (scale & 3u)) & 0xFFu) * 0.5f;
    return is_divisor ? quantized << 16 : od_compute_int4_threshold(quantized, 1.0f, gap);
}

// The threshold between zero and the bottom level.
OD_INLINE uint od_compute_int4_zero_threshold(uint quantized, uint scale) {
    return od_compute_int4_threshold(quantized, -0.0f, od_from_bits((scale & 0xFFF0u) << 16));
}

// A magnitude above its threshold is rounded up. This function and od_from_int4 use 16-bit arithmetic,
// so that a vector holds twice as many elements. A variable shift would be widened to 32 bits.
OD_INLINE ushort od_to_int4(ushort bits, ushort level_threshold, ushort zero_threshold, ushort scale, int is_signed, int is_divisor) {
    const ushort step = (ushort)(64 << (scale & 3)), multiplier = (ushort)(8 >> (scale & 3));
    const ushort bottom = scale & 0xFFF0, top = (ushort)(bottom + (is_signed ? 6 : 13) * step);
    const ushort magnitude = bits & 0x7FFF, clamped = magnitude > bottom ? magnitude : bottom;
    const ushort offset = (ushort)(2 * step - 1 - bottom + 0x3F80), divisor_offset = (ushort)(1023 - bottom * multiplier);
    // The code, with 9 fraction bits.
    const ushort position = is_divisor ? (ushort)(clamped * multiplier + divisor_offset - (level_threshold >> 7))
                                       : (ushort)((clamped + offset - level_threshold) * multiplier);
    const ushort underflow = (ushort)(bottom - 0x201);
    const ushort threshold = is_divisor ? 0 : zero_threshold > underflow ? zero_threshold : underflow;
    const ushort code = (ushort)(position >> 9 | (is_signed ? bits >> 12 & 8 : 0)) & (ushort)-(magnitude > threshold);
    return magnitude > top ? (is_signed ? 8 : 15) : code;
}

// Returns the bits of the bfloat16 that `code` represents.
OD_INLINE ushort od_from_int4(ushort code, ushort scale, ushort peak, int is_signed, int is_divisor) {
    const ushort step = (ushort)(64 << (scale & 3)), offset = (ushort)((scale & 0xFFF0) - step);
    const ushort magnitude = is_signed ? code & 7 : code, sign = is_signed ? (ushort)(code << 12) & 0x8000 : 0;
    const ushort bits = (ushort)((magnitude * step + offset) | sign) & (ushort)-(code != 0);
    return code == (is_signed ? 8 : 15) ? peak : bits;
}
