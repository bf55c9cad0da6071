#include <math.h>
#include <stdint.h>
#include <string.h>

#define OD_INLINE static inline __attribute__((always_inline))
// OD_INDEPENDENT: each element is read and written by only one iteration.
// OD_STRIDED: vectorizing this loop would need gathers or scatters, which are slow.
#ifdef __clang__
#define OD_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define OD_STRIDED _Pragma("clang loop vectorize(disable) unroll(disable)")
#else
#define OD_INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#define OD_STRIDED
#endif
#define od_sqrt sqrtf
#define od_abs fabsf
#define od_floor floorf
#define od_rint rintf
#define od_copysign copysignf
typedef uint32_t uint;
typedef uint16_t ushort;
OD_INLINE uint od_to_bits(float x) { uint bits; memcpy(&bits, &x, 4); return bits; }
OD_INLINE float od_from_bits(uint bits) { float x; memcpy(&x, &bits, 4); return x; }

// The data of one parameter. Every generated function takes a pointer to one.
typedef struct {
    void **buffers;
    const int64_t *layout;    // axis lengths, tile counts and the shapes of partial results
    double *scalars;          // passed from stage to stage
    const double *arguments;  // the group's hyperparameters, schedule values and scalar inputs
    int64_t slot;             // the parameter's index in the vectors of counters and scalar states
    int64_t rng_key0, rng_key1;
} Parameter;
