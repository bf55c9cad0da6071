// 2^n, for n from -126 to 127.
OD_INLINE float od_exp2_int(int n) {
    return od_from_bits(((uint)n + 127u) << 23);
}

// Rounds to the nearest integer, for |x| < 2^51. Unlike rint, this is never a library call.
OD_INLINE double od_rint_double(double x) {
    return (x + 0x1.8p52) - 0x1.8p52;
}

// Computes 2^n e^r. All decimal polynomial coefficients are minimax fits over the reduced range.
// ln 2 is split so that n times its high part is exact; 2^n is split to reach infinity.
// A product that underflows is slow on x86, so an addition rounds a subnormal result instead.
OD_INLINE float od_exp(float x) {
    float bounded = od_abs(x) > 105.0f ? od_copysign(105.0f, x) : x;
    float shifted = bounded * 1.442695f + 0x1.8p23f;
    float n = shifted - 0x1.8p23f;
    float r = (bounded - n * 0x1.62e4p-1f) - n * 1.4286068e-06f;
    float p = 0.16666521f + r * (0.04166828f + r * (0.0083686905f + r * 0.0013819512f));
    p = 0.49999994f + r * p;
    int k = (int)(od_to_bits(shifted) - od_to_bits(0x1.8p23f));
    k += x < -87.33654f ? 64 : 0;
    float y = (1.0f + (r + r * r * p)) * od_exp2_int(k >> 1) * od_exp2_int(k - (k >> 1));
    return x < -87.33654f ? od_from_bits(od_to_bits(y + 0x1p-62f) - od_to_bits(0x1p-62f)) : y;
}

// Returns n such that x = m 2^n, for a positive x and m between sqrt(1/2) and sqrt(2).
OD_INLINE int od_get_exponent(float x) {
    int is_subnormal = x < 0x1p-126f;
    uint bits = od_to_bits(x * (is_subnormal ? 0x1p24f : 1.0f));
    return ((int)(bits - od_to_bits(0.70710677f)) >> 23) - (is_subnormal ? 24 : 0);
}

// Returns m such that x = m 2^n, for a positive x and m between sqrt(1/2) and sqrt(2).
OD_INLINE float od_get_significand(float x) {
    uint bits = od_to_bits(x * (x < 0x1p-126f ? 0x1p24f : 1.0f));
    return od_from_bits(((bits - od_to_bits(0.70710677f)) & 0x7fffffu) + od_to_bits(0.70710677f));
}

// With x = (1 + f) 2^n, log(1 + f) is 2 atanh(s), arranged so that the leading term f is exact
// and rounding affects only the higher-order terms.
OD_INLINE float od_log(float x) {
    float n = (float)od_get_exponent(x), f = od_get_significand(x) - 1.0f, s = f / (2.0f + f), z = s * s;
    float p = 0.66666776f + z * (0.39977553f + z * 0.29872137f);
    float y = n * 0x1.62e4p-1f + (f - (s * (f - z * p) - n * 1.4286068e-06f));
    y = x < INFINITY ? y : x;
    y = x == 0.0f ? -INFINITY : y;
    return x < 0.0f ? NAN : y;
}

// Uses double, because b magnifies the error of log2 a. A result representable as a float is exact.
// No condition depends on both a and b: GCC 12 does not vectorize that if either is loop-invariant.
OD_INLINE float od_pow(float a, float b) {
    float power = od_from_bits(od_to_bits(b) & (uint)-(a != 1.0f));
    power = od_abs(power) > 0x1p40f ? od_copysign(0x1p40f, b) : power;
    float magnitude = od_abs(a), exponent = (float)od_get_exponent(magnitude);
    exponent = magnitude < INFINITY ? exponent : magnitude;
    exponent = magnitude == 0.0f ? -INFINITY : exponent;
    double m = od_get_significand(magnitude), s = (m - 1.0) / (m + 1.0), z = s * s;
    double series = 1.0 / 7 + z * (1.0 / 9 + z * (1.0 / 11 + z * (1.0 / 13)));
    series = 1.0 + z * (1.0 / 3 + z * (1.0 / 5 + z * series));
    double t = power * (exponent + 2.8853900817779268 * s * series);
    double n = od_rint_double(t), r = t - n;
    double p = 0.009618037742 + r * (0.001333391546 + r * (0.0001546685974 + r * 1.520083835e-05));
    p = 0.6931471807 + r * (0.2402265107 + r * (0.05550410388 + r * p));
    float n_float = (float)n;
    int k = (int)(od_to_bits(n_float + 0x1.8p23f) - od_to_bits(0x1.8p23f));
    float y = (float)((1.0 + r * p) * od_exp2_int(k >> 1) * od_exp2_int(k - (k >> 1)));
    y = n_float > 200.0f ? INFINITY : y;
    y = n_float < -200.0f ? 0.0f : y;
    // 1 for the bit patterns of finite numbers below zero, else 0.
    float is_negative = (float)(od_to_bits(a) - od_to_bits(-0x1p-149f) < od_to_bits(0x1.fffffep127f));
    float fraction = power - od_rint(power), parity = power - 2.0f * od_rint(0.5f * power);
    y = fraction * is_negative != 0.0f ? NAN : y;
    y = od_copysign(y, od_abs(parity) == 1.0f ? a : 1.0f);
    return power == 0.0f ? 1.0f : y;
}

// a^b for 0 < |b| <= 3/4, which neither overflows nor magnifies errors, so float is enough. The
// high part of b has few enough bits to multiply a's exponent exactly.
OD_INLINE float od_pow_small_exponent(float a, float b) {
    float n = (float)od_get_exponent(a), f = od_get_significand(a) - 1.0f, s = f / (2.0f + f), z = s * s;
    float b_high = od_from_bits(od_to_bits(b) & 0xffffff00u), high_part = b_high * n;
    float series = 2.88539f + z * (0.9617988f + z * (0.5767144f + z * 0.43173587f));
    float low_part = (b - b_high) * n + b * s * series;
    float shifted = (high_part + low_part) + 0x1.8p23f;
    float r = (high_part - (shifted - 0x1.8p23f)) + low_part, q = r * r;
    float p = (0.009618038f + r * 0.0013390863f) + q * 0.0001546686f;
    p = (0.2402265f + r * 0.05550357f) + q * p;
    float y = od_from_bits(od_to_bits(1.0f + (r * 0.6931472f + q * p)) + (od_to_bits(shifted) << 23));
    y = a > 0.0f ? y : NAN;
    y = a == 0.0f ? (b > 0.0f ? 0.0f : INFINITY) : y;
    return od_abs(a) == INFINITY ? (b > 0.0f ? INFINITY : 0.0f) : y;
}

// sin(x + pi phase). 1/pi is in three parts, the first two short enough to multiply x exactly.
// Above 1e13, where adjacent floats are 100,000 periods apart, a finite x is treated as 0.
OD_INLINE float od_shifted_sin(float x, double phase) {
    double x_double = x * (od_abs(x) <= 1e13f ? 1.0f : 0.0f);
    double high = x_double * 0x1.45f306dp-2, middle = x_double * 0x1.9391054p-31;
    double n = od_rint_double(high + middle + phase);
    double t = (high - (n - phase)) + middle + x_double * 0x1.4fe13abe8fa9ap-60, z = t * t;
    double p = -5.167709687 + z * (2.550069713 + z * (-0.5982418307 + z * 0.07755948064));
    p = 3.141592637 + z * p;
    double parity = n - 2.0 * od_rint_double(0.5 * n);
    return (float)(t * p * (1.0 - 2.0 * parity * parity));
}

OD_INLINE float od_sin(float x) {
    return od_shifted_sin(x, 0.0);
}

OD_INLINE float od_cos(float x) {
    return od_shifted_sin(x, 0.5);
}

// a b + c, with one rounding where that is a single instruction.
OD_INLINE float od_multiply_add(float a, float b, float c) {
    #if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return __builtin_fmaf(a, b, c);
    #else
    return a * b + c;
    #endif
}

// The Box-Muller radius sqrt(-2 log(x / 2^31)), for x from 1 to 2^31.
OD_INLINE float od_compute_radius(float x) {
    uint exponent_bits = (od_to_bits(x) - od_to_bits(0.70710677f * 0x1p31f)) & 0xff800000u;
    float f = od_multiply_add(od_from_bits(od_to_bits(x) - exponent_bits), 0x1p-31f, -1.0f);
    float p = od_multiply_add(f, od_multiply_add(f, 0.20165165f, -0.32362172f), 0.34486786f);
    p = od_multiply_add(f, od_multiply_add(f, p, -0.3981366f), 0.49942425f);
    p = od_multiply_add(f, od_multiply_add(f, p, -0.66669434f), 1.0000064f);
    float exponent_term = (float)(int)exponent_bits * (-1.3862944f * 0x1p-23f);
    return od_sqrt(od_multiply_add(f, od_multiply_add(f, p, -2.0f), exponent_term));
}

// sin(x pi / 2), for |x| <= 1.
OD_INLINE float od_sin_quarter_turns(float x) {
    float z = x * x, p = od_multiply_add(z, 0.00015148414f, -0.004673765f);
    p = od_multiply_add(z, od_multiply_add(z, p, 0.0796897f), -0.6459638f);
    return x * od_multiply_add(z, p, 1.5707964f);
}

// The form with exp cancels near 0, so a polynomial is used there.
OD_INLINE float od_tanh(float x) {
    float a = od_abs(x), z = a * a;
    float p = 0.13331486f + z * (-0.053743172f + z * (0.020649709f + z * -0.005716203f));
    p = -0.33333284f + z * p;
    float general = 1.0f - 2.0f / (od_exp(2.0f * a) + 1.0f);
    return od_copysign(a < 0.625f ? a + a * z * p : general, x);
}

// Computes the angle in the first octant, then reflects it. 0/0 and inf/inf follow C99.
OD_INLINE float od_atan2(float y, float x) {
    float abs_x = od_abs(x), abs_y = od_abs(y);
    float t = (abs_y > abs_x ? abs_x : abs_y) / (abs_y > abs_x ? abs_y : abs_x);
    t = abs_y == abs_x ? (abs_y == 0.0f ? 0.0f : 1.0f) : t;
    float z = t * t;
    float p = -0.07581154f + z * (0.04356009f + z * (-0.016585084f + z * 0.002975537f));
    p = 0.19994147f + z * (-0.14214285f + z * (0.10679223f + z * p));
    p = -0.33333167f + z * p;
    float angle = t + t * z * p;
    angle = abs_y > abs_x ? 1.5707964f - angle : angle;
    return od_copysign((int)od_to_bits(x) < 0 ? 3.1415927f - angle : angle, y);
}

// NumPy's a % b, bit for bit. Long division in digits of 28 bits, whose products with b are exact
// in double; ten digits cover every quotient of two floats.
OD_INLINE float od_fmod_floor(float a, float b) {
    double residual = a, divisor = b * 0x1p252, inverse = 1.0 / divisor;
    _Pragma("GCC unroll 10") for (int digit = 0; digit < 10; digit++) {
        residual -= od_rint_double(residual * inverse) * divisor;
        divisor *= 0x1p-28;
        inverse *= 0x1p28;
    }
    float r = (float)residual;
    r = od_abs(a) < od_abs(b) ? a : r;
    return od_copysign(r * od_copysign(1.0f, b) < 0.0f ? r + b : r, b);
}

OD_INLINE float od_from_float16(ushort stored) {
    uint magnitude = stored & 0x7fffu;
    uint bits = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
    uint subnormal = od_to_bits((float)(int)magnitude * 0x1p-24f);
    return od_from_bits((magnitude < 0x400u ? subnormal : bits) | (stored & 0x8000u) << 16);
}

// Floats just above 0.5 have the spacing of float16 subnormals, so adding 0.5 rounds a subnormal.
OD_INLINE ushort od_to_float16(float x) {
    float magnitude = od_abs(x);
    uint bits = od_to_bits(magnitude);
    uint stored = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
    stored = magnitude < 0x1p-14f ? od_to_bits(magnitude + 0.5f) - od_to_bits(0.5f) : stored;
    stored = magnitude >= 65520.0f ? 0x7c00u : stored;
    stored = x != x ? 0x7e00u : stored;
    return (ushort)(stored | (od_to_bits(x) >> 16 & 0x8000u));
}

// Halley's method from an asymptotic guess. Near 1, only erfc keeps the digits of the residual.
OD_INLINE double od_erfinv_double(double x) {
    double a = fabs(x), w = -log1p(-a * a);
    if (!(a < 1.0)) return a == 1.0 ? x * INFINITY : NAN;
    double y = sqrt(w - 0.5 * log1p(0.5 * w));
    for (int iteration = 0; iteration < 4; iteration++) {
        double residual = a < 0.5 ? a - erf(y) : erfc(y) - (1.0 - a);
        double newton_step = residual * 0.886226925452758 * exp(y * y);
        y += newton_step / (1.0 - y * newton_step);
    }
    return copysign(y, x);
}

OD_INLINE double od_fmod_floor_double(double a, double b) {
    const double residual = fmod(a, b);
    return residual == 0 ? copysign(0, b) : (residual < 0) != (b < 0) ? residual + b : residual;
}
