/* The most arithmetic that one core can do: independent sums, held in registers. */

#define SUMS 12
#define EACH _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++)

#if defined(__AVX2__)
#include <immintrin.h>
#define OPAQUE(x) __asm__ volatile("" : "+v"(x))
#ifdef __AVX512BW__
#define V(name) _mm512_##name
typedef __m512 Floats;
typedef __m512i Integers;
#else
#define V(name) _mm256_##name
typedef __m256 Floats;
typedef __m256i Integers;
#endif
#define MULTIPLY_ADD(sum, a, b) V(fmadd_ps)(a, b, sum)
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define DOT(sum, a, b) V(dpbusd_epi32)(sum, a, b)
#define DOT_MACS sizeof(Integers)
#else /* The byte instruction saturates, so exact sums go through 16 bits. */
#define DOT(sum, a, b) V(add_epi32)(sum, V(madd_epi16)(a, b))
#define DOT_MACS (sizeof(Integers) / 2)
#endif

#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define OPAQUE(x) __asm__ volatile("" : "+w"(x))
typedef float32x4_t Floats;
typedef int32x4_t Integers;
#define MULTIPLY_ADD(sum, a, b) vfmaq_f32(sum, a, b)
#define DOT(sum, a, b) vdotq_s32(sum, vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b))
#define DOT_MACS sizeof(Integers)

#else
#error "The peak is measured with AVX2, AVX-512 or NEON dot products."
#endif

/* OPAQUE hides from the compiler that the operands never change and the sums are never read. */
#define REPEAT(Vector, STEP)                      \
    Vector sums[SUMS] = {0}, a = {0}, b = {0};    \
    for (int round = 0; round < rounds; round++)  \
        EACH {                                    \
            OPAQUE(a);                            \
            OPAQUE(b);                            \
            sums[i] = STEP(sums[i], a, b);        \
            OPAQUE(sums[i]);                      \
        }

/* Each returns the MACs of one round. */
int peak_float32(int rounds) {
    REPEAT(Floats, MULTIPLY_ADD)
    return SUMS * sizeof(Floats) / sizeof(float);
}

int peak_int8(int rounds) {
    REPEAT(Integers, DOT)
    return SUMS * DOT_MACS;
}

/* Two threads, each with its own `side`, count to `end` in turns. That times a cache line's way
 * between their cores. */
void bounce(int *count, int side, int end) {
    for (int now; (now = __atomic_load_n(count, __ATOMIC_RELAXED)) < end;)
        if (now % 2 == side) __atomic_store_n(count, now + 1, __ATOMIC_RELAXED);
}
