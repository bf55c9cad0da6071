OD_INLINE float od_from_bfloat16(ushort stored) {
    return od_from_bits((uint)stored << 16);
}

// Rounding would carry some NaNs into infinity or zero, so a NaN is made quiet and truncated.
OD_INLINE ushort od_to_bfloat16(float x) {
    uint bits = od_to_bits(x);
    return (ushort)((x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}
