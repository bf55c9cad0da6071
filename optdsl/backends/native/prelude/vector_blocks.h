// Prefetches `bytes` bytes, `distance` bytes after `address`. Prefetching past an array is harmless.
OD_INLINE void od_prefetch(const void *address, int distance, int bytes) {
    for (int offset = 0; offset < bytes; offset += 64)
        __builtin_prefetch((const void *)((uintptr_t)address + distance + offset));
}

// Computes both Threefry words for the indices `index + 16 * chain`, of four chains. A CPU cannot
// overlap the dependency chains of whole calls, so each round is applied to all four.
OD_INLINE void od_threefry_chains(uint key0, uint key1, uint counter, uint index, uint round_count, uint *x0, uint *x1) {
#define OD_FOR_CHAINS _Pragma("GCC unroll 4") for (int chain = 0; chain < 4; chain++)
    const uint keys[3] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDAu};
    const uint rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    OD_FOR_CHAINS x0[chain] = index + (16u * chain + key0), x1[chain] = counter + key1;
    _Pragma("GCC unroll 20") for (uint i = 0; i < round_count; i++) OD_FOR_CHAINS {
        const uint block = i / 4 + 1;
        x0[chain] += x1[chain];
        x1[chain] = od_rotate_left(x1[chain], rotations[i % 8]) ^ x0[chain];
        if (i % 4 == 3) x0[chain] += keys[block % 3], x1[chain] += keys[(block + 1) % 3] + block;
    }
}

// od_sample_uniform for `width` indices from `first_index`, and for up to 63 more.
OD_INLINE void od_sample_uniform_block(uint key0, uint key1, uint counter, uint first_index, int width, float *samples) {
    for (int start = 0; start < width; start += 64) {
        OD_INDEPENDENT
        for (int lane = 0; lane < 16; lane++) {
            uint x0[4], x1[4];
            od_threefry_chains(key0, key1, counter, first_index + start + lane, 20, x0, x1);
            OD_FOR_CHAINS samples[start + 16 * chain + lane] = od_to_unit_interval(x0[chain]);
        }
    }
}

// od_sample_normal for `width` indices from `first_index`, and for up to 128 more.
OD_INLINE void od_sample_normal_block(uint key0, uint key1, uint counter, uint first_index, int width, float *samples) {
    const int offset = first_index & 1;
    for (int start = 0; start < offset + width; start += 128) {
        const uint first_pair = (first_index + start) >> 1;
        OD_INDEPENDENT
        for (int lane = 0; lane < 16; lane++) {
            uint x0[4], x1[4];
            float radii[4];
            od_threefry_chains(key0, key1, counter, first_pair + lane, 13, x0, x1);
            OD_FOR_CHAINS radii[chain] = od_compute_radius((float)(int)((x0[chain] & 0x7FFFFFFFu) | 1u));
            OD_FOR_CHAINS {
                const float radius = od_from_bits(od_to_bits(radii[chain]) ^ (x0[chain] & 0x80000000u));
                const float angle = (float)(int)x1[chain] * 0x1p-31f;
                float *pair = samples + start + 32 * chain + 2 * lane;
                pair[0] = radius * od_sin_quarter_turns(angle);
                pair[1] = radius * od_sin_quarter_turns(1.0f - od_abs(angle));
            }
        }
    }
    if (offset) memmove(samples, samples + 1, width * sizeof *samples);
}

// od_sample_normal for rules that compute in float64.
OD_INLINE double od_sample_normal_double(uint key0, uint key1, uint counter, uint index) {
    const uint radius_bits = od_threefry(key0, key1, index >> 1, counter, 13u, 0u);
    const double angle = (int)od_threefry(key0, key1, index >> 1, counter, 13u, 1u) * 0x1p-31;
    const double radius = sqrt(-2.0 * log(((radius_bits & 0x7FFFFFFFu) | 1u) * 0x1p-31));
    const double sine = sin(1.5707963267948966 * (index & 1u ? 1.0 - fabs(angle) : angle));
    return (radius_bits >> 31 ? -radius : radius) * sine;
}
