// Decodes a block to bfloat16 bits. In a single loop, GCC would compare bytes and widen the masks.
OD_INLINE void od_decode_int4_block(ushort *restrict bits, const uint8_t *restrict block, int is_signed, int is_divisor) {
    const ushort scale = (ushort)(block[64] | block[65] << 8), peak = (ushort)(block[66] | block[67] << 8);
    ushort codes[128];
    for (int lane = 0; lane < 64; lane++) codes[lane] = block[lane] & 15, codes[lane + 64] = block[lane] >> 4;
    for (int lane = 0; lane < 128; lane++) bits[lane] = od_from_int4(codes[lane], scale, peak, is_signed, is_divisor);
}

// Unlike a conversion to 16-bit lanes in order, this needs no shuffle.
OD_INLINE uint od_pair_high_halves(uint first, uint second) {
    return first >> 16 | (second & 0xFFFF0000u);
}

// Encodes the first `width` results of od_quantize_int4, padded with zeros. Each pair of 16-bit lanes
// has the two elements of one byte.
OD_INLINE void od_encode_int4_block(uint8_t *restrict block, uint *restrict quantized, int width, int is_signed, int is_divisor) {
    if (__builtin_expect(width < 128, 0)) memset(quantized + width, 0, (128 - width) * sizeof *quantized);
    const uint *low = quantized, *high = quantized + 64;
    union { uint pairs[64]; ushort lanes[128]; } bits, level_thresholds, zero_thresholds, codes;
    ushort keys[128], peak_key = 0, max_rotated_key = 0, scale;
    for (int byte = 0; byte < 64; byte++) bits.pairs[byte] = od_pair_high_halves(low[byte], high[byte]);
    for (int lane = 0; lane < 128; lane++) {
        keys[lane] = od_get_int4_key(bits.lanes[lane], is_signed);
        peak_key = keys[lane] > peak_key ? keys[lane] : peak_key;
    }
    for (int lane = 0; lane < 128; lane++) {
        const ushort key = od_rotate_int4_key(keys[lane], peak_key);
        max_rotated_key = key > max_rotated_key ? key : max_rotated_key;
    }
    const ushort max_magnitude = od_get_int4_max_magnitude(max_rotated_key, peak_key);
    _Pragma("GCC unroll 1") for (ushort shift = 0; shift < 4; shift++) {
        scale = od_compute_int4_scale(max_magnitude, shift, is_signed, is_divisor);
        short total = 0;
        for (int lane = 0; lane < 128; lane++) total += od_compare_int4_key(keys[lane], scale, is_signed, is_divisor);
        if (total >= 0) break;
    }
    for (int byte = 0; byte < 64; byte++) {
        level_thresholds.pairs[byte] = od_pair_high_halves(od_compute_int4_level_threshold(low[byte], scale, is_divisor), od_compute_int4_level_threshold(high[byte], scale, is_divisor));
        zero_thresholds.pairs[byte] = od_pair_high_halves(od_compute_int4_zero_threshold(low[byte], scale), od_compute_int4_zero_threshold(high[byte], scale));
    }
    for (int lane = 0; lane < 128; lane++)
        codes.lanes[lane] = od_to_int4(bits.lanes[lane], level_thresholds.lanes[lane], zero_thresholds.lanes[lane], scale, is_signed, is_divisor);
    for (int byte = 0; byte < 64; byte++) block[byte] = (uint8_t)(codes.pairs[byte] | codes.pairs[byte] >> 12);
    const uint header = od_pack_int4_header(scale, peak_key);
    memcpy(block + 64, &header, 4);
}
