#include "engine/reduce.h"

#include <math.h>

#include "engine/ieee_mode.h"

/* An output is an input or lies apart from it, so no element depends on another. */
#if defined(__clang__)
#define EACH(i, count) _Pragma("clang loop vectorize(assume_safety)") for (size_t i = 0; i < (count); i++)
#else
#define EACH(i, count) _Pragma("GCC ivdep") _Pragma("GCC unroll 4") for (size_t i = 0; i < (count); i++)
#endif

/* The tree is evaluated a tile at a time, so that its inner values never leave the first-level cache. */
#define TILE_BYTES 2048

typedef void Combine(void *out, void *also, const void *left, const void *right, size_t count);
typedef void Convert(void *out, const void *in, size_t count);
typedef void Divide(void *out, const void *in, size_t count, int ranks);

/* Writes the result twice. For one target, `also` is NULL. */
#define COMBINE(name, T, value)                                                                           \
    static inline T name##_of(T a, T b) { return (value); }                                               \
    VECTORISED static void name(void *out, void *also, const void *left, const void *right, size_t count) \
    {                                                                                                     \
        const T *a = left, *b = right;                                                                    \
        if (also) {                                                                                       \
            EACH(i, count) {                                                                              \
                T result = name##_of(a[i], b[i]);                                                         \
                ((T *)out)[i] = result;                                                                   \
                ((T *)also)[i] = result;                                                                  \
            }                                                                                             \
        } else {                                                                                          \
            EACH(i, count) ((T *)out)[i] = name##_of(a[i], b[i]);                                         \
        }                                                                                                 \
    }

/* Unsigned arithmetic wraps, and gives the right bits for signed values too. */
#define INTEGERS(bits)                                  \
    COMBINE(sum_##bits, uint##bits##_t, a + b)          \
    COMBINE(prod_##bits, uint##bits##_t, 1u * a * b)    \
    COMBINE(and_##bits, uint##bits##_t, a & b)          \
    COMBINE(or_##bits, uint##bits##_t, a | b)           \
    COMBINE(xor_##bits, uint##bits##_t, a ^ b)          \
    COMBINE(min_i##bits, int##bits##_t, a < b ? a : b)  \
    COMBINE(max_i##bits, int##bits##_t, a > b ? a : b)  \
    COMBINE(min_u##bits, uint##bits##_t, a < b ? a : b) \
    COMBINE(max_u##bits, uint##bits##_t, a > b ? a : b)

INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
COMBINE(both, uint8_t, (a != 0) & (b != 0))
COMBINE(either, uint8_t, (a != 0) | (b != 0))
COMBINE(differ, uint8_t, (a != 0) ^ (b != 0))

/* A value and its location. NaN beats every number, as in NumPy's argmin, and the lower location breaks a tie. */
#define BEATS(a, b, order) ((a.value order b.value) | ((a.value != a.value) & (b.value == b.value)))
#define WINNER(order) (BEATS(b, a, order) | (!BEATS(a, b, order) & (b.location < a.location)) ? b : a)
#define PAIRS(P, T)                                  \
    typedef struct { T value; int64_t location; } P; \
    COMBINE(min_##P, P, WINNER(<))                   \
    COMBINE(max_##P, P, WINNER(>))

PAIRS(float_pair, double)
PAIRS(integer_pair, int64_t)

#define FLOATS(F, C, T, Bits)                                                                                     \
    static inline Bits bits_##F(T value) { return (union { T value; Bits bits; }){.value = value}.bits; }         \
    static inline T from_bits_##F(Bits bits) { return (union { T value; Bits bits; }){.bits = bits}.value; }      \
    static inline T canonical_##F(T value) { return value == value ? value : (T)NAN; }                            \
    /* Equal values differ at most in the sign of zero. */                                                        \
    static inline T lower_tie_##F(T a, T b) { return from_bits_##F(bits_##F(a) | bits_##F(b)); }                  \
    static inline T upper_tie_##F(T a, T b) { return from_bits_##F(bits_##F(a) & bits_##F(b)); }                  \
    COMBINE(sum_##F, T, canonical_##F(a + b))                                                                     \
    COMBINE(prod_##F, T, canonical_##F(a * b))                                                                    \
    COMBINE(min_##F, T, a < b ? a : b < a ? b : a == b ? lower_tie_##F(a, b) : (T)NAN)                            \
    COMBINE(max_##F, T, a > b ? a : b > a ? b : a == b ? upper_tie_##F(a, b) : (T)NAN)                            \
    VECTORISED static void divide_##F(void *out, const void *in, size_t count, int ranks)                         \
    {                                                                                                             \
        EACH(i, count) ((T *)out)[i] = canonical_##F(((const T *)in)[i] / (T)ranks);                              \
    }                                                                                                             \
                                                                                                                  \
    typedef struct { T real, imag; } C;                                                                           \
    static inline C canonical_##C(T real, T imag) { return (C){canonical_##F(real), canonical_##F(imag)}; }       \
    static inline C extreme_##C(C a, C b, bool upper)                                                             \
    {                                                                                                             \
        if (a.real != a.real || a.imag != a.imag)                                                                 \
            return canonical_##C(a.real, a.imag);                                                                 \
        if (b.real != b.real || b.imag != b.imag)                                                                 \
            return canonical_##C(b.real, b.imag);                                                                 \
        if (a.real == b.real && a.imag == b.imag)                                                                 \
            return upper ? (C){upper_tie_##F(a.real, b.real), upper_tie_##F(a.imag, b.imag)}                      \
                         : (C){lower_tie_##F(a.real, b.real), lower_tie_##F(a.imag, b.imag)};                     \
        return (a.real == b.real ? a.imag > b.imag : a.real > b.real) == upper ? a : b;                           \
    }                                                                                                             \
    COMBINE(sum_##C, C, canonical_##C(a.real + b.real, a.imag + b.imag))                                          \
    COMBINE(prod_##C, C, canonical_##C(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real))     \
    COMBINE(min_##C, C, extreme_##C(a, b, false))                                                                 \
    COMBINE(max_##C, C, extreme_##C(a, b, true))                                                                  \
    /* NumPy's complex division, with a divisor whose imaginary part is zero. */                                  \
    VECTORISED static void divide_##C(void *out, const void *in, size_t count, int ranks)                         \
    {                                                                                                             \
        T scale = 1 / (T)ranks;                                                                                   \
        EACH(i, count) {                                                                                          \
            C a = ((const C *)in)[i];                                                                             \
            ((C *)out)[i] = canonical_##C((a.real + a.imag * 0) * scale, (a.imag - a.real * 0) * scale);          \
        }                                                                                                         \
    }

FLOATS(f32, c64, float, uint32_t)
FLOATS(f64, c128, double, uint64_t)

VECTORISED static void widen_bf16(void *out, const void *in, size_t count)
{
    EACH(i, count) ((float *)out)[i] = from_bits_f32((uint32_t)((const uint16_t *)in)[i] << 16);
}

/* Drops `dropped` low bits, rounding to nearest and ties to even. */
static inline uint32_t shift_rounding(uint32_t bits, int dropped)
{
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

/* NaN is canonical by now, so rounding cannot turn it into anything else. */
VECTORISED static void narrow_bf16(void *out, const void *in, size_t count)
{
    EACH(i, count) ((uint16_t *)out)[i] = shift_rounding(bits_f32(((const float *)in)[i]), 16);
}

#define F16_REBIAS ((127u - 15) << 23)
#define F16_INFINITY 0x7c00u
#define F16_NAN 0x7e00u

VECTORISED static void widen_f16(void *out, const void *in, size_t count)
{
    EACH(i, count) {
        uint32_t half = ((const uint16_t *)in)[i], magnitude = half & 0x7fff;
        uint32_t normal = (magnitude << 13) + (magnitude >= F16_INFINITY ? 2 * F16_REBIAS : F16_REBIAS);
        uint32_t subnormal = bits_f32((float)(int32_t)magnitude * 0x1p-24f);
        ((float *)out)[i] = from_bits_f32((half & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
    }
}

VECTORISED static void narrow_f16(void *out, const void *in, size_t count)
{
    EACH(i, count) {
        float value = ((const float *)in)[i], magnitude = fabsf(value);
        /* The last place of 0.5 is worth one subnormal step, so the addition does the rounding. */
        uint32_t subnormal = bits_f32(magnitude + 0.5f) - bits_f32(0.5f);
        uint32_t normal = shift_rounding(bits_f32(magnitude) - F16_REBIAS, 13);
        uint32_t half = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : F16_INFINITY;
        ((uint16_t *)out)[i] = value == value ? (bits_f32(value) >> 16 & 0x8000) | half : F16_NAN;
    }
}

typedef struct {
    size_t size;
    Combine *combine[REDUCTION_COUNT];
    Divide *divide;
    Convert *widen, *narrow;
} Kernels;

#define INTEGER_KERNELS(sign, bits) \
    {bits / 8, {sum_##bits, NULL, prod_##bits, min_##sign##bits, max_##sign##bits, and_##bits, or_##bits, xor_##bits}}
#define FLOAT_KERNELS(size, F, ...) {size, {sum_##F, sum_##F, prod_##F, min_##F, max_##F}, divide_##F, __VA_ARGS__}

static const Kernels kernels_of[DTYPE_COUNT] = {
    [BOOL] = {1, {NULL, NULL, both, both, either, both, either, differ}},
    [INT8] = INTEGER_KERNELS(i, 8),
    [INT16] = INTEGER_KERNELS(i, 16),
    [INT32] = INTEGER_KERNELS(i, 32),
    [INT64] = INTEGER_KERNELS(i, 64),
    [UINT8] = INTEGER_KERNELS(u, 8),
    [UINT16] = INTEGER_KERNELS(u, 16),
    [UINT32] = INTEGER_KERNELS(u, 32),
    [UINT64] = INTEGER_KERNELS(u, 64),
    [FLOAT16] = FLOAT_KERNELS(2, f32, widen_f16, narrow_f16),
    [BFLOAT16] = FLOAT_KERNELS(2, f32, widen_bf16, narrow_bf16),
    [FLOAT32] = FLOAT_KERNELS(4, f32, NULL),
    [FLOAT64] = FLOAT_KERNELS(8, f64, NULL),
    [COMPLEX64] = FLOAT_KERNELS(8, c64, NULL),
    [COMPLEX128] = {16, {sum_c128, sum_c128, prod_c128, min_c128, max_c128, [MINLOC] = min_float_pair, max_float_pair,
                         min_integer_pair, max_integer_pair}, divide_c128},
};

bool arithmetic_exists(int dtype, int reduction)
{
    return dtype >= 0 && dtype < DTYPE_COUNT && reduction >= 0 && reduction < REDUCTION_COUNT &&
           kernels_of[dtype].combine[reduction];
}

size_t item_size(int dtype, bool partial)
{
    return partial && kernels_of[dtype].widen ? sizeof(float) : kernels_of[dtype].size;
}

void reduce(const Arithmetic *arithmetic, const Operand *operands, int operand_count, char *const *targets,
            int target_count, bool partial, size_t count)
{
    const Kernels *kernels = &kernels_of[arithmetic->dtype];
    Combine *combine = kernels->combine[arithmetic->reduction];
    size_t wide_size = item_size(arithmetic->dtype, true), target_size = item_size(arithmetic->dtype, partial);
    bool divides = !partial && arithmetic->reduction == MEAN, narrows = !partial && kernels->narrow;
    _Alignas(64) char tiles[DEEPEST_TREE + 1][TILE_BYTES];
    const char *pending[DEEPEST_TREE + 1];
    int depths[DEEPEST_TREE + 1];
    bool needs_tiles = operand_count > 2 || target_count > 2 || kernels->widen || divides;
    size_t longest = needs_tiles ? (size_t)TILE_BYTES >> __builtin_ctzl(wide_size) : count;
    Mode mode = enter_ieee_mode();

    for (size_t first = 0, length; first < count; first += length) {
        length = least(count - first, longest);
        char *target = targets[0] + first * target_size, *root = narrows ? tiles[0] : target;
        char *also = target_count > 1 && !divides && !narrows ? targets[1] + first * target_size : NULL;
        int top = 0;
        for (const Operand *operand = operands; operand < operands + operand_count; operand++) {
            const char *value = operand->start + first * (operand->partial ? wide_size : kernels->size);
            if (kernels->widen && !operand->partial) {
                kernels->widen(tiles[top], value, length);
                value = tiles[top];
            }
            int depth = operand->depth;
            while (top && depths[top - 1] == depth) {
                top--;
                char *into = --depth ? tiles[top] : root;
                combine(into, depth ? NULL : also, pending[top], value, length);
                value = into;
            }
            pending[top] = value;
            depths[top++] = depth;
        }
        if (divides)
            kernels->divide(root, root, length, arithmetic->ranks);
        if (narrows)
            kernels->narrow(target, root, length);
        for (int other = also ? 2 : 1; other < target_count; other++)
            copy(targets[other] + first * target_size, target, length * target_size);
    }
    leave_ieee_mode(mode);
}
