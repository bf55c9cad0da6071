OD_INLINE float od_fmod_floor(float a, float b) {
    const float truncated = od_fmod(a, b);
    return truncated == 0.0f ? od_copysign(0.0f, b) : (truncated < 0.0f) != (b < 0.0f) ? truncated + b : truncated;
}

// A counter from 2^24 on is stored as the bits of a negative normal float, which no device flushes.
OD_INLINE float od_encode_count(int count) {
    return count < 0x1000000 ? (float)count : od_from_bits((uint)count + 0x7F800000u);
}

OD_INLINE int od_decode_count(float x) { return x < 0.0f ? (int)(od_to_bits(x) - 0x7F800000u) : (int)x; }

OD_INLINE float od_count_to_float(float x) { return x < 0.0f ? (float)od_decode_count(x) : x; }

// The number of the packed elements from `start` that lie before `end`.
OD_INLINE uint od_count_elements(uint start, uint end) {
    return start >= end ? 0u : end - start < 4u ? end - start : 4u;
}

// Reads `count` of packed consecutive elements, or all packed in one access if `is_full`.
template <typename T>
OD_INLINE void od_load(thread T* values, const device T* source, uint count, bool is_full) {
    if (is_full) {
        const od_vector<T> packed = *reinterpret_cast<const device od_vector<T>*>(source);
        values[0] = packed.x;
        values[1] = packed.y;
        values[2] = packed.z;
        values[3] = packed.w;
    } else {
        #pragma unroll
        for (uint k = 0u; k < 4u; k++) values[k] = k < count ? source[k] : T(0);
    }
}

template <typename T>
OD_INLINE void od_store(const thread T* values, device T* target, uint count, bool is_full) {
    if (is_full) {
        od_vector<T> packed;
        packed.x = values[0];
        packed.y = values[1];
        packed.z = values[2];
        packed.w = values[3];
        *reinterpret_cast<device od_vector<T>*>(target) = packed;
    } else {
        #pragma unroll
        for (uint k = 0u; k < 4u; k++) {
            if (k < count) target[k] = values[k];
        }
    }
}

// The threads of a warp copy the quantized block that has their elements.
OD_INLINE void od_copy_block(const device uchar* source, device uchar* target, uint index, uint block_bytes) {
    const uint start = index / 128u * block_bytes;
    for (uint offset = index % 128u / 4u; offset < block_bytes; offset += 32u) target[start + offset] = source[start + offset];
}

// Decodes the packed elements from `index`, a multiple of 4. A block always has all 128 codes.
OD_INLINE void od_load_int8(thread float* values, const device uchar* blocks, uint index, bool is_full) {
    const device uchar* block = blocks + index / 128u * 130u;
    uchar codes[4];
    od_load(codes, block + index % 128u, 4u, is_full);
    const uint scale = block[128] | block[129] << 8;
    #pragma unroll
    for (uint k = 0u; k < 4u; k++) values[k] = od_from_bits(od_from_int8(codes[k], scale) << 16);
}

// Returns the scale of the block whose elements the threads of the warp hold.
OD_INLINE uint od_choose_int8_scale(const thread uint* quantized) {
    int max_finite_level = 0, counts = 0;
    #pragma unroll
    for (uint k = 0u; k < 4u; k++) {
        const int level = (int)od_get_int8_level(quantized[k]);
        max_finite_level = level > max_finite_level && level < 0x7F8 ? level : max_finite_level;
        // The low byte counts the negative elements, and the next byte the non-finite ones.
        counts += (int)(quantized[k] >> 15) + (level < 0x7F8 ? 0 : 256);
    }
    const uint max_level = (uint)simd_max(max_finite_level), block_counts = (uint)simd_sum(counts);
    const uint is_signed = block_counts % 256u == 0u ? 0u : 1u;
    uint shift = 0u;
    for (; shift < 3u && max_level > 8u; shift++) {
        const int threshold = od_compute_int8_threshold(max_level, is_signed, shift);
        int total = 0;
        #pragma unroll
        for (uint k = 0u; k < 4u; k++) total += od_compare_int8_level(od_get_int8_level(quantized[k]), threshold);
        if (simd_sum(total) > 0) break;
    }
    return od_compute_int8_scale(max_level, is_signed, shift, block_counts < 256u ? 1u : 0u);
}

// Encodes one block from the packed results of od_quantize_int8 in each thread of the warp.
OD_INLINE void od_store_int8(const thread uint* quantized, device uchar* blocks, uint index, bool is_full) {
    device uchar* block = blocks + index / 128u * 130u;
    const uint scale = od_choose_int8_scale(quantized);
    uchar codes[4];
    #pragma unroll
    for (uint k = 0u; k < 4u; k++) codes[k] = (uchar)od_to_int8(quantized[k], scale);
    od_store(codes, block + index % 128u, 4u, is_full);
    if (index % 128u == 0u) {
        block[128] = (uchar)(scale & 0xFFu);
        block[129] = (uchar)(scale >> 8);
    }
}

// Decodes the four elements from `index`, a multiple of 4.
OD_INLINE void od_load_int4(thread float* values, const device uchar* blocks, uint index, bool is_full, int is_signed, int is_divisor) {
    const device uchar* block = blocks + index / 128u * 68u;
    uchar codes[4], header[4];
    od_load(codes, block + index % 64u, 4u, is_full);
    od_load(header, block + 64, 4u, is_full);
    const uint scale = header[0] | header[1] << 8, peak = header[2] | header[3] << 8;
    #pragma unroll
    for (uint k = 0u; k < 4u; k++)
        values[k] = od_from_bits(od_from_int4(codes[k] >> (index / 16u & 4u) & 15u, scale, peak, is_signed, is_divisor) << 16);
}

// Encodes one block from the four results of od_quantize_int4 in each thread of the warp.
OD_INLINE void od_store_int4(const thread uint* quantized, device uchar* blocks, uint index, bool is_full, int is_signed, int is_divisor) {
    uint keys[4], peak_key = 0u, max_rotated_key = 0u, scale = 0u, codes = 0u;
    #pragma unroll
    for (uint k = 0u; k < 4u; k++) {
        keys[k] = od_get_int4_key(quantized[k] >> 16, is_signed);
        peak_key = keys[k] > peak_key ? keys[k] : peak_key;
    }
    peak_key = (uint)simd_max((int)peak_key);
    #pragma unroll
    for (uint k = 0u; k < 4u; k++) {
        const uint key = od_rotate_int4_key(keys[k], peak_key);
        max_rotated_key = key > max_rotated_key ? key : max_rotated_key;
    }
    const uint max_magnitude = od_get_int4_max_magnitude((uint)simd_max((int)max_rotated_key), peak_key);
    for (uint shift = 0u; shift < 4u; shift++) {
        scale = od_compute_int4_scale(max_magnitude, shift, is_signed, is_divisor);
        int total = 0;
        #pragma unroll
        for (uint k = 0u; k < 4u; k++) total += od_compare_int4_key(keys[k], scale, is_signed, is_divisor);
        if (simd_sum(total) >= 0) break;
    }
    #pragma unroll
    for (uint k = 0u; k < 4u; k++) {
        const uint level_threshold = od_compute_int4_level_threshold(quantized[k], scale, is_divisor) >> 16;
        const uint zero_threshold = od_compute_int4_zero_threshold(quantized[k], scale) >> 16;
        codes |= od_to_int4(quantized[k] >> 16, level_threshold, zero_threshold, scale, is_signed, is_divisor) << (8u * k);
    }
    // The upper half of the warp has the high four bits of each byte. Bit 30 makes the float normal.
    const uint high_codes = od_to_bits(simd_shuffle_xor(od_from_bits(codes | 0x40000000u), 16)) << 4;
    const uint offset = index % 128u, word = offset < 64u ? codes | high_codes : od_pack_int4_header(scale, peak_key);
    const uchar bytes[4] = {(uchar)word, (uchar)(word >> 8), (uchar)(word >> 16), (uchar)(word >> 24)};
    if (offset <= 64u) od_store(bytes, blocks + index / 128u * 68u + offset, 4u, is_full);
}
