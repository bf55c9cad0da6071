OD_INLINE uint od_to_bits(float x) { return __float_as_uint(x); }

OD_INLINE float od_from_bits(uint bits) { return __uint_as_float(bits); }

OD_INLINE float od_from_float16(ushort stored) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(stored));
    return x;
}

OD_INLINE ushort od_to_float16(float x) {
    ushort stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(x));
    return stored;
}

template <typename T>
OD_INLINE bool od_is_aligned(const T* pointer) {
    return reinterpret_cast<unsigned long long>(pointer) % alignof(od_vector<T>) == 0;
}

OD_INLINE float od_abs(float x) { return fabsf(x); }

OD_INLINE float od_copysign(float x, float y) { return copysignf(x, y); }

OD_INLINE float od_floor(float x) { return floorf(x); }

OD_INLINE float od_rint(float x) { return rintf(x); }

OD_INLINE float od_sqrt(float x) { return sqrtf(x); }

OD_INLINE float od_exp(float x) { return expf(x); }

OD_INLINE float od_log(float x) { return logf(x); }

OD_INLINE float od_sin(float x) { return sinf(x); }

OD_INLINE float od_cos(float x) { return cosf(x); }

OD_INLINE float od_tanh(float x) { return tanhf(x); }

OD_INLINE float od_pow(float x, float y) { return powf(x, y); }

OD_INLINE float od_atan2(float y, float x) { return atan2f(y, x); }

OD_INLINE float od_fmod(float a, float b) { return fmodf(a, b); }

// The warp functions have Metal's names.
OD_INLINE float simd_shuffle_xor(float x, ushort mask) {
    return __shfl_xor_sync(0xFFFFFFFFu, x, mask);
}

OD_INLINE int simd_max(int x) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(0xFFFFFFFFu, x);
#else
    for (int mask = 1; mask < 32; mask *= 2) x = max(x, __shfl_xor_sync(0xFFFFFFFFu, x, mask));
    return x;
#endif
}

OD_INLINE int simd_sum(int x) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(0xFFFFFFFFu, x);
#else
    for (int mask = 1; mask < 32; mask *= 2) x += __shfl_xor_sync(0xFFFFFFFFu, x, mask);
    return x;
#endif
}
