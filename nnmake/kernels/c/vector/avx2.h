/* AVX2 with FMA, and AVX-VNNI where NN_DEPTH is 4. */
#pragma once

#if !defined(__AVX2__) || !defined(__FMA__) || (NN_DEPTH == 4 && !defined(__AVXVNNI__))
#error "These kernels need the flags that manifest.json lists under cflags."
#endif
#include <immintrin.h>

typedef __m256 nn_f32_vector, nn_f32_word, nn_f32_taps;
NN_INLINE __m256 nn_f32_load(const float *p) { return _mm256_loadu_ps(p); }
NN_INLINE void nn_f32_store(float *p, __m256 v) { _mm256_storeu_ps(p, v); }
NN_INLINE __m256 nn_f32_broadcast(const float *p) { return _mm256_set1_ps(*p); }
NN_INLINE __m256 nn_f32_dot(__m256 sum, __m256 x, __m256 w) { return _mm256_fmadd_ps(x, w, sum); }
/* The same where a tile takes all 16 registers. Left to itself, clang keeps a sum in memory. */
#define nn_f32_dot_in_place(sum, x, w) \
  __asm__ volatile("vfmadd231ps {%2, %1, %0|%0, %1, %2}" : "+x"(sum) : "x"(x), "x"(w))

typedef __m256i nn_i8_vector, nn_i8_word, nn_i8_taps;
NN_INLINE __m256i nn_i8_load(const void *p) { return _mm256_loadu_si256(p); }
NN_INLINE void nn_i8_store(void *p, __m256i v) { _mm256_storeu_si256(p, v); }
NN_INLINE __m256i nn_i8_broadcast(const void *p) { return _mm256_set1_epi32(nn_load_word(p)); }

#if NN_DEPTH == 4
#define nn_i8_load_weights nn_i8_load
#define nn_i8_dot _mm256_dpbusd_avx_epi32
#define nn_i8_multiply_add _mm256_dpwssd_avx_epi32
#else
NN_INLINE __m256i nn_i8_load_weights(const void *p) {
  return _mm256_cvtepi8_epi16(_mm_loadu_si128(p));
}
NN_INLINE __m256i nn_i8_dot(__m256i sum, __m256i x, __m256i w) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(x, w));
}
#define nn_i8_multiply_add nn_i8_dot

/* Unsigned inputs of at most 128: see nn_clipped_i8.c. A lane has two short sums, of 16 bits. */
#define NN_SHORT_SUMS 1
#define nn_u8_short_products _mm256_maddubs_epi16
#define nn_u8_short_add _mm256_add_epi16
NN_INLINE __m256i nn_u8_add_widened(__m256i sum, __m256i shorts) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(shorts, _mm256_set1_epi16(1)));
}
#define nn_u8_dot(sum, x, w) nn_u8_add_widened(sum, nn_u8_short_products(x, w))
#define nn_u8_minus _mm256_subs_epu8
NN_INLINE uint32_t nn_u8_nonzero_words(__m256i x) {
  const __m256i zeros = _mm256_cmpeq_epi32(x, _mm256_setzero_si256());
  return 0xff ^ _mm256_movemask_ps(_mm256_castsi256_ps(zeros));
}
#endif

/* With its upper half zero, a weight makes the product of 16-bit pairs a plain one. */
#define nn_i8_load_taps nn_i8_load
NN_INLINE __m256i nn_i8_load_tap_weights(const void *p) {
  return _mm256_and_si256(_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)), _mm256_set1_epi32(0xffff));
}

#define NN_FUSED 1
#define nn_f32_from_integers _mm256_cvtepi32_ps
NN_INLINE __m256 nn_f32_max(__m256 x, __m256 bound) { return _mm256_max_ps(bound, x); }
NN_INLINE __m256 nn_f32_min(__m256 x, __m256 bound) { return _mm256_min_ps(bound, x); }

NN_INLINE float nn_f32_sum_lanes(__m256 x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

#define NN_SPARSE 1
/* A bit for each lane. NaN is not zero. */
NN_INLINE uint32_t nn_f32_nonzero_lanes(__m256 x) {
  return (uint32_t)_mm256_movemask_ps(_mm256_cmp_ps(x, _mm256_setzero_ps(), _CMP_NEQ_UQ));
}

NN_INLINE __m256 nn_f32_load_bytes(const void *p, int flip) {
  const __m128i bytes = _mm_xor_si128(_mm_loadl_epi64(p), _mm_set1_epi8((char)flip));
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}

#define NN_NEIGHBOURS 2
NN_INLINE __m256i nn_i8_neighbours(const void *const pixels[2], int flip, int zero) {
  __m256i both[2];
  NN_UNROLL for (int i = 0; i < 2; i++) {
    both[i] = _mm256_broadcastq_epi64(_mm_loadl_epi64(pixels[i]));
    __asm__("" : "+x"(both[i])); /* Here and below, clang would choose more shuffles. */
  }
  __m256i bytes = _mm256_blend_epi32(both[0], both[1], 0xcc) ^ _mm256_set1_epi8((char)flip);
  __asm__("" : "+x"(bytes));
  const __m256i own = _mm256_setr_epi16(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
  bytes = _mm256_shuffle_epi8(bytes, own | _mm256_set1_epi16(INT16_MIN));
  return _mm256_sub_epi16(bytes, _mm256_set1_epi16((short)zero));
}

#define nn_i32_nearest _mm256_cvtps_epi32
NN_INLINE __m256i nn_i32_high_words(__m256i a, __m256i b, int64_t more) {
  const __m256i even = _mm256_mul_epi32(a, b) + _mm256_set1_epi64x(more),
      odd = _mm256_mul_epi32(_mm256_srli_epi64(a, 32), _mm256_srli_epi64(b, 32)) +
          _mm256_set1_epi64x(more);
  return _mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa);
}

typedef __m256i nn_bytes;
NN_INLINE __m256i nn_bytes_of(const __m256i x[4], int zero_point, int flip) {
  __m256i words[2];
  NN_UNROLL for (int i = 0; i < 2; i++) {
    words[i] = _mm256_packs_epi32(x[2 * i], x[2 * i + 1]);
    words[i] = _mm256_adds_epi16(words[i], _mm256_set1_epi16((short)(zero_point + 128)));
  }
  /* Packing works within each half of a register, and so transposes its words. */
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  return _mm256_permutevar8x32_epi32(_mm256_packus_epi16(words[0], words[1]), order) ^
      _mm256_set1_epi8((char)(flip ^ 128));
}

#if NN_DEPTH == 4
NN_INLINE __m256i nn_i8_stack(const uint8_t *const *rows, const int count, int flip) {
  const __m256i own = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  __m256i words = _mm256_set1_epi8((char)flip);
  NN_UNROLL for (int r = 0; r < count; r++) {
    const __m256i zero_the_others = _mm256_set1_epi32((int32_t)(0x80808080u ^ 0x80u << 8 * r));
    const __m256i row = _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)rows[r]));
    words ^= _mm256_shuffle_epi8(row, _mm256_slli_epi32(own, 8 * r) | zero_the_others);
  }
  return words;
}
#endif
