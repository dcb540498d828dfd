/* AVX-512, with VNNI where NN_DEPTH is 4. */
#pragma once

#if !defined(__AVX512BW__) || !defined(__AVX512VL__) || (NN_DEPTH == 4 && !defined(__AVX512VNNI__))
#error "These kernels need the flags that manifest.json lists under cflags."
#endif
#include <immintrin.h>

typedef __m512 nn_f32_vector, nn_f32_word, nn_f32_taps;
NN_INLINE __m512 nn_f32_load(const float *p) { return _mm512_loadu_ps(p); }
NN_INLINE void nn_f32_store(float *p, __m512 v) { _mm512_storeu_ps(p, v); }
NN_INLINE __m512 nn_f32_broadcast(const float *p) { return _mm512_set1_ps(*p); }
NN_INLINE __m512 nn_f32_dot(__m512 sum, __m512 x, __m512 w) { return _mm512_fmadd_ps(x, w, sum); }

typedef __m512i nn_i8_vector, nn_i8_word, nn_i8_taps;
NN_INLINE __m512i nn_i8_load(const void *p) { return _mm512_loadu_si512(p); }
NN_INLINE void nn_i8_store(void *p, __m512i v) { _mm512_storeu_si512(p, v); }
NN_INLINE __m512i nn_i8_broadcast(const void *p) { return _mm512_set1_epi32(nn_load_word(p)); }

#if NN_DEPTH == 4
#define nn_i8_load_weights nn_i8_load
#define nn_i8_dot _mm512_dpbusd_epi32
#define nn_i8_multiply_add _mm512_dpwssd_epi32
#else
NN_INLINE __m512i nn_i8_load_weights(const void *p) {
  return _mm512_cvtepi8_epi16(_mm256_loadu_si256(p));
}
NN_INLINE __m512i nn_i8_dot(__m512i sum, __m512i x, __m512i w) {
  return _mm512_add_epi32(sum, _mm512_madd_epi16(x, w));
}
#define nn_i8_multiply_add nn_i8_dot

/* Unsigned inputs of at most 128: see nn_clipped_i8.c. */
NN_INLINE __m512i nn_u8_products(__m512i x, __m512i w) {
  return _mm512_madd_epi16(_mm512_maddubs_epi16(x, w), _mm512_set1_epi16(1));
}
#define nn_u8_dot(sum, x, w) _mm512_add_epi32(sum, nn_u8_products(x, w))
#define nn_u8_minus _mm512_subs_epu8
NN_INLINE uint32_t nn_u8_nonzero_words(__m512i x) { return _mm512_test_epi32_mask(x, x); }
#endif

/* With its upper half zero, a weight makes the product of 16-bit pairs a plain one. */
#define nn_i8_load_taps nn_i8_load
NN_INLINE __m512i nn_i8_load_tap_weights(const void *p) {
  return _mm512_and_si512(_mm512_cvtepi8_epi32(_mm_loadu_si128(p)), _mm512_set1_epi32(0xffff));
}

#define NN_FUSED 1
#define nn_f32_from_integers _mm512_cvtepi32_ps
NN_INLINE __m512 nn_f32_max(__m512 x, __m512 bound) { return _mm512_max_ps(bound, x); }
NN_INLINE __m512 nn_f32_min(__m512 x, __m512 bound) { return _mm512_min_ps(bound, x); }
#define nn_f32_sum_lanes _mm512_reduce_add_ps

#define NN_MASKS 1
#define NN_FIRST(lanes) (~0ull >> (64 - (lanes)))
NN_INLINE __m512 nn_f32_load_some(const float *p, int lanes) {
  return _mm512_maskz_loadu_ps(NN_FIRST(lanes), p);
}
NN_INLINE void nn_f32_store_some(float *p, __m512 v, int lanes) {
  _mm512_mask_storeu_ps(p, NN_FIRST(lanes), v);
}

NN_INLINE __m512 nn_f32_load_bytes(const void *p, int lanes, int flip) {
  const __m128i bytes =
      _mm_xor_si128(_mm_maskz_loadu_epi8(NN_FIRST(lanes), p), _mm_set1_epi8((char)flip));
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
}

NN_INLINE void nn_f32_store_bytes(void *p, __m512 x, int lanes, int zero_point, int flip) {
  const __m512i steps = _mm512_add_epi32(_mm512_cvtps_epi32(x), _mm512_set1_epi32(zero_point));
  _mm_mask_storeu_epi8(p, NN_FIRST(lanes),
                       _mm512_cvtsepi32_epi8(steps) ^ _mm_set1_epi8((char)flip));
}

#define nn_i32_nearest _mm512_cvtps_epi32
NN_INLINE __m512i nn_i32_high_words(__m512i a, __m512i b, int64_t more) {
  const __m512i even = _mm512_mul_epi32(a, b) + _mm512_set1_epi64(more),
      odd = _mm512_mul_epi32(_mm512_srli_epi64(a, 32), _mm512_srli_epi64(b, 32)) +
          _mm512_set1_epi64(more);
  return _mm512_mask_blend_epi32(0xaaaa, _mm512_srli_epi64(even, 32), odd);
}

typedef __m512i nn_bytes;
NN_INLINE __m512i nn_bytes_of(const __m512i x[4], int zero_point, int flip) {
  __m512i words[2];
  NN_UNROLL for (int i = 0; i < 2; i++) {
    words[i] = _mm512_packs_epi32(x[2 * i], x[2 * i + 1]);
    words[i] = _mm512_adds_epi16(words[i], _mm512_set1_epi16((short)zero_point));
  }
  /* Packing works within each quarter of a register, and so transposes its words. */
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return _mm512_permutexvar_epi32(order, _mm512_packs_epi16(words[0], words[1])) ^
      _mm512_set1_epi8((char)flip);
}

NN_INLINE void nn_bytes_store(void *p, __m512i bytes, const int first, const int vectors,
                              int count) {
  const union { __m512i all; __m256i halves[2]; __m128i quarters[4]; } x = {bytes};
  /* Where it knows that a mask has one byte, clang 22 stores four. */
  if (__builtin_constant_p(count) && count == 1) __builtin_memcpy(p, &x.quarters[first], 1);
  else if (vectors == 1) _mm_mask_storeu_epi8(p, NN_FIRST(count), x.quarters[first]);
  else if (vectors == 2) _mm256_mask_storeu_epi8(p, NN_FIRST(count), x.halves[first / 2]);
  else _mm512_mask_storeu_epi8(p, NN_FIRST(count), bytes);
}

/* For a shuffle that gives each lane its own byte, from 16 that every quarter holds. */
NN_INLINE __m512i nn_own_bytes(void) {
  const __m512i own = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  __m512i spread = _mm512_mullo_epi32(own, _mm512_set1_epi32(0x01010101));
#ifdef __clang__
  __asm__("" : "+v"(spread)); /* Else clang rewrites these shuffles into twice as many. */
#endif
  return spread;
}

#define NN_NEIGHBOURS 2
NN_INLINE __m512i nn_i8_neighbours(const void *const pixels[2], int flip, int zero) {
  __m512i words = _mm512_setzero_si512();
  NN_UNROLL for (int i = 0; i < 2; i++) {
    const __m512i pixel = _mm512_broadcast_i32x4(_mm_loadu_si128(pixels[i]));
    words = _mm512_mask_shuffle_epi8(words, 0x1111111111111111u << 2 * i, pixel, nn_own_bytes());
  }
  return _mm512_sub_epi16(words ^ _mm512_set1_epi16((short)flip), _mm512_set1_epi16((short)zero));
}

#if NN_DEPTH == 4
NN_INLINE __m512i nn_i8_stack(const uint8_t *const *rows, const int count, int flip) {
  const __m512i spread = nn_own_bytes();
  __m512i words = _mm512_setzero_si512();
  NN_UNROLL for (int r = 0; r < count; r++) {
    const __m512i row = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)rows[r]));
    words = _mm512_mask_shuffle_epi8(words, r ? 0x1111111111111111u << r : ~0ull, row, spread);
  }
  return words ^ _mm512_set1_epi8((char)flip);
}
#endif
