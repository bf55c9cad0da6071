OD_INLINE uint od_rotate_left(uint x, uint shift) {
    return (x << shift) | (x >> (32u - shift));
}

// Threefry-2x32 (Salmon et al. 2011), for a `round_count` of 13 or 20. Its authors know no
// statistical flaw from 13 rounds on. Unrolled, so that loops that call it vectorize.
OD_INLINE uint od_threefry(uint key0, uint key1, uint x0, uint x1, uint round_count, uint word_index) {
    const uint key2 = key0 ^ key1 ^ 0x1BD11BDAu;
#define OD_ROUND(shift) x0 += x1; x1 = od_rotate_left(x1, shift) ^ x0;
#define OD_ODD OD_ROUND(13u) OD_ROUND(15u) OD_ROUND(26u) OD_ROUND(6u)
    x0 += key0; x1 += key1;
    OD_ODD x0 += key1; x1 += key2 + 1u;
    OD_ROUND(17u) OD_ROUND(29u) OD_ROUND(16u) OD_ROUND(24u) x0 += key2; x1 += key0 + 2u;
    OD_ODD x0 += key0; x1 += key1 + 3u;
    OD_ROUND(17u)
    if (round_count == 20u) {
        OD_ROUND(29u) OD_ROUND(16u) OD_ROUND(24u) x0 += key1; x1 += key2 + 4u;
        OD_ODD x0 += key2; x1 += key0 + 5u;
    }
    return word_index == 0u ? x0 : x1;
}

// A 23-bit integer plus 0.5 is exact in a float, so the result never rounds to 0 or 1.
OD_INLINE float od_to_unit_interval(uint bits) {
    return ((float)(int)(bits >> 9) + 0.5f) * 1.1920928955078125e-7f;
}

OD_INLINE float od_sample_uniform(uint key0, uint key1, uint counter, uint index) {
    return od_to_unit_interval(od_threefry(key0, key1, index, counter, 20u, 0u));
}

// Box-Muller with a signed radius and half a circle. Each counter yields two elements.
OD_INLINE float od_sample_normal(uint key0, uint key1, uint counter, uint index) {
    const uint radius_bits = od_threefry(key0, key1, index >> 1, counter, 13u, 0u);
    const uint angle_bits = od_threefry(key0, key1, index >> 1, counter, 13u, 1u);
    const float uniform = (float)(int)((radius_bits & 0x7FFFFFFFu) | 1u) * 4.656612873077393e-10f;
    const float radius = od_sqrt(-2.0f * od_log(uniform));
    const float angle = (float)(int)angle_bits * 4.656612873077393e-10f;
    const float sine = od_sin(1.5707964f * ((index & 1u) == 0u ? angle : 1.0f - od_abs(angle)));
    return od_from_bits(od_to_bits(radius * sine) ^ (radius_bits & 0x80000000u));
}

// A cheap hash, with the constants of Wellons's lowbias32.
OD_INLINE uint od_hash_bits(uint x) {
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x ^ (x >> 16);
}

// All stores of an element share one hash. Each derives its 16 bits with an odd multiplier.
OD_INLINE uint od_generate_rounding_bits(uint key0, uint key1, uint site, uint counter, uint index) {
    return od_hash_bits(index + (od_hash_bits(key0 + counter) ^ key1)) * (site | 1u) >> 16;
}

// NaN is handled separately, because the carry would turn some NaNs into zeros.
OD_INLINE float od_stochastic_round_bfloat16(float x, uint rounding_bits) {
    const float rounded = od_from_bits((od_to_bits(x) + rounding_bits) & 0xFFFF0000u);
    return x != x ? NAN : rounded;
}

// Rounds to a multiple of the float16 spacing at x, which is constant among the subnormals.
OD_INLINE float od_stochastic_round_float16(float x, uint rounding_bits) {
    const float normal = od_from_bits(od_to_bits(x) & 0x7F800000u) * 0.0009765625f;
    const float spacing = normal > 5.9604644775390625e-8f ? normal : 5.9604644775390625e-8f;
    const float multiple = od_floor(od_abs(x) / spacing + (float)(int)(rounding_bits >> 3) * 1.220703125e-4f);
    return od_abs(x) < INFINITY ? (x < 0.0f ? -multiple : multiple) * spacing : x;
}
