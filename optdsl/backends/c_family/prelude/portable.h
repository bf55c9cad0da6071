// exp(x) - 1 cancels near 0. All polynomial coefficients are minimax fits over their branch.
OD_INLINE float od_expm1(float x) {
    float p = 0.008332335f + x * (0.0013888113f + x * (0.0002014315f + x * 2.5079538e-05f));
    p = 0.5f + x * (0.16666676f + x * (0.04166667f + x * p));
    float general = od_exp(x) - 1.0f;
    return od_abs(x) < 0.75f ? x * (1.0f + x * p) : general;
}

// 1 + x loses the digits of a small x, so that branch computes 2 atanh(s). The usual correction,
// x - ((1 + x) - 1), would vanish under a compiler that reassociates. Below 1e-8 the result
// is x, and powers of x would be subnormal, which is slow on x86. GCC would compute them
// despite a select, so a mask replaces x with 0.
OD_INLINE float od_log1p(float x) {
    float f = od_from_bits(od_to_bits(x) & (0u - (uint)(od_abs(x) > 1e-8f)));
    float s = f / (2.0f + f), z = s * s;
    float p = 0.6666641f + z * (0.40021735f + z * (0.2799863f + z * 0.280267f));
    float general = od_log(1.0f + x);
    return od_abs(x - 0.25f) < 0.75f ? x - s * (f - z * p) : general;
}

// p fits erf(a) / a - 1 below 1. q fits log(erfc(a)) from 1 to 4, past which erf rounds to 1.
OD_INLINE float od_erf(float x) {
    float a = od_abs(x), z = a * a, t = (a > 4.0f ? 4.0f : a) - 1.0f;
    float p = -0.026855126f + z * (0.005190734f + z * (-0.00080307614f + z * 7.920368e-05f));
    p = 0.12837917f + z * (-0.3761263f + z * (0.11283618f + z * p));
    float q = -0.041279294f + t * (0.0094845295f + t * (-0.0015061275f + t * 9.6969874e-05f));
    q = -1.8496056f + t * (-2.638963f + t * (-0.8431687f + t * q));
    float general = 1.0f - od_exp(q);
    return od_copysign(a < 1.0f ? a + a * p : general, x);
}

// p and q fit erfinv(x) / x, in the variables of M. Giles, "Approximating the erfinv function"
// (GPU Computing Gems, 2011). For |x| > 1, the logarithm produces the NaN.
OD_INLINE float od_erfinv(float x) {
    float w = -od_log((1.0f - x) * (1.0f + x));
    float u = w - 2.5f, v = od_sqrt(od_abs(w)) - 3.0f;
    float p = -3.5230473e-06f + u * (4.6007315e-07f + u * (2.8138608e-08f + u * -8.246936e-09f));
    p = -0.0012527552f + u * (0.00021857496f + u * (-4.94393e-06f + u * p));
    p = 1.5014094f + u * (0.24664028f + u * (-0.004177666f + u * p));
    float q = -0.003674052f + v * (0.0013618094f + v * (0.00010185937f + v * -0.00020677358f));
    q = 0.009440655f + v * (-0.007622589f + v * (0.005731653f + v * q));
    q = 2.8329768f + v * (1.0016742f + v * q);
    float ratio = w < 5.0f ? p : q;
    return x * (od_abs(x) == 1.0f ? INFINITY : ratio);
}
