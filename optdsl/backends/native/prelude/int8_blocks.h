// Decodes a block to bfloat16 bits. Masking the scale lets the compiler simplify the basic case.
OD_INLINE void od_decode_int8_block(ushort *restrict bits, const uint8_t *restrict block) {
    const ushort scale = (ushort)(block[128] | block[129] << 8);
    if (__builtin_expect(scale & 15, 0)) {
        for (int lane = 0; lane < 128; lane++) bits[lane] = od_from_int8(block[lane], scale);
    } else {
        for (int lane = 0; lane < 128; lane++) bits[lane] = od_from_int8(block[lane], scale & 0xFFF0);
    }
}

OD_INLINE ushort od_choose_int8_scale(const ushort *quantized, ushort is_signed, ushort is_finite) {
    short max_level = 0, shift = 0;
    for (int lane = 0; lane < 128; lane++) {
        const short level = od_get_int8_level(quantized[lane]), finite = level & -(level < 0x7F8);
        max_level = finite > max_level ? finite : max_level;
    }
    _Pragma("GCC unroll 1") for (; shift < 3 && max_level > 8; shift++) {
        const short threshold = od_compute_int8_threshold(max_level, is_signed, shift);
        short total = 0;
        for (int lane = 0; lane < 128; lane++)
            total += od_compare_int8_level(od_get_int8_level(quantized[lane]), threshold);
        if (total > 0) break;
    }
    return od_compute_int8_scale(max_level, is_signed, shift, is_finite);
}

// Encodes the first `width` results of od_quantize_int8, padded with zeros.
OD_INLINE void od_encode_int8_block(uint8_t *restrict block, ushort *restrict quantized, int width) {
    if (__builtin_expect(width < 128, 0)) memset(quantized + width, 0, (128 - width) * sizeof *quantized);
    ushort max_quantized = 0, max_magnitude = 0;
    for (int lane = 0; lane < 128; lane++) {
        const ushort magnitude = quantized[lane] & 0x7FFF;
        max_quantized = quantized[lane] > max_quantized ? quantized[lane] : max_quantized;
        max_magnitude = magnitude > max_magnitude ? magnitude : max_magnitude;
    }
    const ushort max_level = od_get_int8_level(max_magnitude), is_signed = max_quantized >> 15;
    // Most blocks are basic, and counting their codes shows that faster than od_choose_int8_scale.
    ushort scale = od_compute_int8_scale(max_level, is_signed, 0, 1) & 0xFFF0;
    const uint8_t min_code = od_compute_int8_threshold(is_signed ? 127 : 255, is_signed, 0);
    const uint8_t code_mask = is_signed ? 127 : 255;
    uint8_t in_range_count = 0;
    // In a single loop, GCC would narrow the signs and the magnitudes to bytes separately.
    ushort codes[128];
    for (int lane = 0; lane < 128; lane++) codes[lane] = od_to_int8(quantized[lane], scale);
    for (int lane = 0; lane < 128; lane++) block[lane] = (uint8_t)codes[lane];
    for (int lane = 0; lane < 128; lane++) in_range_count += (uint8_t)(block[lane] & code_mask) >= min_code;
    const int is_counted = od_compute_int8_threshold(max_level, is_signed, 0) > 8;
    const int is_basic = in_range_count > 64 && is_counted && max_level < 0x7F8;
    if (__builtin_expect(!is_basic && max_level > 0, 0)) {
        scale = od_choose_int8_scale(quantized, is_signed, max_level < 0x7F8);
        if (scale & 15)
            for (int lane = 0; lane < 128; lane++) block[lane] = od_to_int8(quantized[lane], scale);
    }
    block[128] = scale & 0xFFu;
    block[129] = scale >> 8;
}
