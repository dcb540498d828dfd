/* What avx2.h offers, in the SSE2 that every x86-64 has. A vector is two registers. */
#pragma once

#include <emmintrin.h>

#pragma GCC diagnostic ignored "-Wpsabi" /* No vector is passed: all these are inlined. */

#undef NN_PIXELS
#define NN_PIXELS 2

typedef float nn_f32_vector __attribute__((vector_size(32), aligned(1), may_alias));
typedef long long nn_i8_vector __attribute__((vector_size(32), aligned(1), may_alias));
typedef nn_f32_vector nn_f32_word, nn_f32_taps;
typedef nn_i8_vector nn_i8_word, nn_i8_taps, nn_bytes;

typedef union {
  nn_f32_vector f32;
  nn_i8_vector i8;
  __m128 floats[2];
  __m128i words[2];
} nn_halves;

/* Gives a vector whose half `h` is the expression. */
#define NN_FLOATS(half) __extension__({ nn_halves y_; \
  NN_UNROLL for (int h = 0; h < 2; h++) y_.floats[h] = (half); y_.f32; })
#define NN_WORDS(half) __extension__({ nn_halves y_; \
  NN_UNROLL for (int h = 0; h < 2; h++) y_.words[h] = (half); y_.i8; })
#define NN_FLOATS_OF(x) ((nn_halves){.f32 = (x)}.floats[h])
#define NN_WORDS_OF(x) ((nn_halves){.i8 = (x)}.words[h])

NN_INLINE nn_f32_vector nn_f32_load(const float *p) { return *(const nn_f32_vector *)p; }
NN_INLINE void nn_f32_store(float *p, nn_f32_vector v) { *(nn_f32_vector *)p = v; }
NN_INLINE nn_f32_word nn_f32_broadcast(const float *p) { return NN_FLOATS(_mm_set1_ps(*p)); }
NN_INLINE nn_f32_vector nn_f32_dot(nn_f32_vector sum, nn_f32_word x, nn_f32_word w) {
  return sum + x * w;
}

NN_INLINE nn_i8_vector nn_i8_load(const void *p) { return *(const nn_i8_vector *)p; }
NN_INLINE void nn_i8_store(void *p, nn_i8_vector v) { *(nn_i8_vector *)p = v; }
NN_INLINE nn_i8_word nn_i8_broadcast(const void *p) {
  return NN_WORDS(_mm_set1_epi32(nn_load_word(p)));
}

/* Eight signed bytes in 16 bits each. */
NN_INLINE __m128i nn_widened(__m128i bytes) {
  return _mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8);
}

NN_INLINE nn_i8_word nn_i8_load_weights(const void *p) {
  return NN_WORDS(nn_widened(_mm_loadl_epi64((const void *)((const char *)p + 8 * h))));
}

NN_INLINE nn_i8_vector nn_i8_dot(nn_i8_vector sum, nn_i8_word x, nn_i8_word w) {
  return NN_WORDS(_mm_add_epi32(NN_WORDS_OF(sum), _mm_madd_epi16(NN_WORDS_OF(x), NN_WORDS_OF(w))));
}
#define nn_i8_multiply_add nn_i8_dot

/* The even bytes and the odd ones, as pairs of 16 bits. */
NN_INLINE __m128i nn_u8_products(__m128i x, __m128i w) {
  const __m128i even =
      _mm_madd_epi16(x & _mm_set1_epi16(0xff), _mm_srai_epi16(_mm_slli_epi16(w, 8), 8));
  return _mm_add_epi32(even, _mm_madd_epi16(_mm_srli_epi16(x, 8), _mm_srai_epi16(w, 8)));
}
NN_INLINE nn_i8_vector nn_u8_dot(nn_i8_vector sum, nn_i8_word x, nn_i8_word w) {
  return NN_WORDS(_mm_add_epi32(NN_WORDS_OF(sum), nn_u8_products(NN_WORDS_OF(x), NN_WORDS_OF(w))));
}
NN_INLINE nn_i8_word nn_u8_minus(nn_i8_word a, nn_i8_word b) {
  return NN_WORDS(_mm_subs_epu8(NN_WORDS_OF(a), NN_WORDS_OF(b)));
}
NN_INLINE uint32_t nn_u8_nonzero_words(nn_i8_word x) {
  const nn_halves zeros = {.i8 = NN_WORDS(_mm_cmpeq_epi32(NN_WORDS_OF(x), _mm_setzero_si128()))};
  return 0xff ^ (_mm_movemask_ps(zeros.floats[0]) | _mm_movemask_ps(zeros.floats[1]) << 4);
}

/* With its upper half zero, a weight makes the product of 16-bit pairs a plain one. */
#define nn_i8_load_taps nn_i8_load
NN_INLINE nn_i8_taps nn_as_lower_halves(__m128i x) {
  const __m128i zero = _mm_setzero_si128();
  return NN_WORDS(h ? _mm_unpackhi_epi16(x, zero) : _mm_unpacklo_epi16(x, zero));
}
NN_INLINE nn_i8_taps nn_i8_load_tap_weights(const void *p) {
  return nn_as_lower_halves(nn_widened(_mm_loadl_epi64(p)));
}

#define NN_FUSED 1
NN_INLINE nn_f32_vector nn_f32_from_integers(nn_i8_vector x) {
  return NN_FLOATS(_mm_cvtepi32_ps(NN_WORDS_OF(x)));
}
NN_INLINE nn_f32_vector nn_f32_max(nn_f32_vector x, nn_f32_vector bound) {
  return NN_FLOATS(_mm_max_ps(NN_FLOATS_OF(bound), NN_FLOATS_OF(x)));
}
NN_INLINE nn_f32_vector nn_f32_min(nn_f32_vector x, nn_f32_vector bound) {
  return NN_FLOATS(_mm_min_ps(NN_FLOATS_OF(bound), NN_FLOATS_OF(x)));
}
NN_INLINE float nn_f32_sum_lanes(nn_f32_vector x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

NN_INLINE nn_f32_vector nn_f32_load_bytes(const void *p, int flip) {
  const __m128i bytes = _mm_loadl_epi64(p) ^ _mm_set1_epi8((char)flip);
  const __m128i twice = _mm_unpacklo_epi8(bytes, bytes);
  return NN_FLOATS(_mm_cvtepi32_ps(
      _mm_srai_epi32(h ? _mm_unpackhi_epi16(twice, twice) : _mm_unpacklo_epi16(twice, twice), 24)));
}

#define NN_NEIGHBOURS 2
NN_INLINE nn_i8_taps nn_i8_neighbours(const void *const pixels[2], int flip, int zero) {
  const __m128i pairs = _mm_unpacklo_epi8(_mm_loadl_epi64(pixels[0]), _mm_loadl_epi64(pixels[1])),
      bytes = pairs ^ _mm_set1_epi8((char)flip), none = _mm_setzero_si128();
  return NN_WORDS(_mm_sub_epi16(h ? _mm_unpackhi_epi8(bytes, none) : _mm_unpacklo_epi8(bytes, none),
                                _mm_set1_epi16((short)zero)));
}

NN_INLINE nn_i8_vector nn_i32_nearest(nn_f32_vector x) {
  return NN_WORDS(_mm_cvtps_epi32(NN_FLOATS_OF(x)));
}

/* Its multiply is unsigned, so a negative factor adds the other to the high word. */
NN_INLINE __m128i nn_high_words(__m128i a, __m128i b, int64_t more) {
  const __m128i even = _mm_add_epi64(_mm_mul_epu32(a, b), _mm_set1_epi64x(more)),
      odd = _mm_add_epi64(_mm_mul_epu32(_mm_srli_epi64(a, 32), _mm_srli_epi64(b, 32)),
                          _mm_set1_epi64x(more)),
      excess = _mm_add_epi32(_mm_srai_epi32(a, 31) & b, _mm_srai_epi32(b, 31) & a);
  return _mm_sub_epi32(_mm_srli_epi64(even, 32) | (odd & _mm_setr_epi32(0, -1, 0, -1)), excess);
}
NN_INLINE nn_i8_vector nn_i32_high_words(nn_i8_vector a, nn_i8_vector b, int64_t more) {
  return NN_WORDS(nn_high_words(NN_WORDS_OF(a), NN_WORDS_OF(b), more));
}

NN_INLINE nn_bytes nn_bytes_of(const nn_i8_vector x[4], int zero_point, int flip) {
  __m128i words[4];
  NN_UNROLL for (int i = 0; i < 4; i++) {
    const nn_halves whole = {.i8 = x[i]};
    words[i] = _mm_packs_epi32(whole.words[0], whole.words[1]);
    words[i] = _mm_adds_epi16(words[i], _mm_set1_epi16((short)zero_point));
  }
  return NN_WORDS(_mm_packs_epi16(words[2 * h], words[2 * h + 1]) ^ _mm_set1_epi8((char)flip));
}
