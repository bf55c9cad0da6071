OD_INLINE uint od_to_bits(float x) { return as_type<uint>(x); }

OD_INLINE float od_from_bits(uint bits) { return as_type<float>(bits); }

OD_INLINE float od_from_float16(ushort stored) { return float(as_type<half>(stored)); }

OD_INLINE ushort od_to_float16(float x) { return as_type<ushort>(half(x)); }

// Packed vectors need only the alignment of their elements.
template <typename T>
OD_INLINE bool od_is_aligned(const device T* pointer) { return true; }

// Bit operations, because Metal's fast forms of these two may assume finite arguments.
OD_INLINE float od_abs(float x) { return od_from_bits(od_to_bits(x) & 0x7FFFFFFFu); }

OD_INLINE float od_copysign(float x, float y) {
    return od_from_bits((od_to_bits(x) & 0x7FFFFFFFu) | (od_to_bits(y) & 0x80000000u));
}

OD_INLINE float od_floor(float x) { return metal::precise::floor(x); }

OD_INLINE float od_rint(float x) { return metal::precise::rint(x); }

// MLX leaves Metal's library functions on their fast forms, so these call the precise ones.
OD_INLINE float od_sqrt(float x) { return metal::precise::sqrt(x); }

OD_INLINE float od_exp(float x) { return metal::precise::exp(x); }

OD_INLINE float od_log(float x) { return metal::precise::log(x); }

OD_INLINE float od_sin(float x) { return metal::precise::sin(x); }

OD_INLINE float od_cos(float x) { return metal::precise::cos(x); }

OD_INLINE float od_tanh(float x) { return metal::precise::tanh(x); }

OD_INLINE float od_pow(float x, float y) { return metal::precise::pow(x, y); }

OD_INLINE float od_atan2(float y, float x) { return metal::precise::atan2(y, x); }

OD_INLINE float od_fmod(float a, float b) { return metal::precise::fmod(a, b); }
