/* Arm NEON of 64 or 32 bits, with dot products where NN_DEPTH is 4. */
#pragma once

#if !defined(__ARM_NEON) || (NN_DEPTH == 4 && !defined(__ARM_FEATURE_DOTPROD))
#error "These kernels need the flags that manifest.json lists under cflags."
#endif
#include <arm_neon.h>

typedef float32x4_t nn_f32_vector, nn_f32_word, nn_f32_taps;
#define nn_f32_load vld1q_f32
#define nn_f32_store vst1q_f32
#define nn_f32_broadcast vld1q_dup_f32
#if defined(__ARM_FEATURE_FMA)
#define nn_f32_dot vfmaq_f32
#else
#define nn_f32_dot vmlaq_f32
#endif

typedef int32x4_t nn_i8_vector;
typedef int16x4_t nn_i8_taps;
#define nn_i8_store vst1q_s32
NN_INLINE int32x4_t nn_i8_load(const void *p) { return vreinterpretq_s32_s8(vld1q_s8(p)); }
NN_INLINE int8x8_t nn_four_bytes(const void *p) {
  return vreinterpret_s8_s32(vdup_n_s32(nn_load_word(p)));
}

#if NN_DEPTH == 4
typedef int8x16_t nn_i8_word;
#define nn_i8_load_weights vld1q_s8
#define nn_i8_dot vdotq_s32
NN_INLINE int8x16_t nn_i8_broadcast(const int8_t *p) {
  return vreinterpretq_s8_s32(vdupq_n_s32(nn_load_word(p)));
}
#else
/* A word of weights has each lane's first in its lower half, and each one's second in the upper. */
typedef int32x4_t nn_i8_word;
NN_INLINE int32x4_t nn_i8_broadcast(const void *p) { return vdupq_n_s32(nn_load_word(p)); }
NN_INLINE int32x4_t nn_i8_load_weights(const int8_t *p) {
  const int8x8_t halves = {0, 2, 4, 6, 1, 3, 5, 7};
  return vreinterpretq_s32_s16(vmovl_s8(vtbl1_s8(vld1_s8(p), halves)));
}
NN_INLINE int32x4_t nn_i8_dot(int32x4_t sum, int32x4_t x, int32x4_t w) {
  const int16x4_t pair = vreinterpret_s16_s32(vget_low_s32(x));
  sum = vmlal_lane_s16(sum, vget_low_s16(vreinterpretq_s16_s32(w)), pair, 0);
  return vmlal_lane_s16(sum, vget_high_s16(vreinterpretq_s16_s32(w)), pair, 1);
}
#endif

#define nn_i8_load_taps vld1_s16
#define nn_i8_multiply_add vmlal_s16
NN_INLINE int16x4_t nn_i8_load_tap_weights(const int8_t *p) {
  return vget_low_s16(vmovl_s8(nn_four_bytes(p)));
}

#define NN_FUSED 1
#define nn_f32_from_integers vcvtq_f32_s32
#define nn_f32_max vmaxq_f32
#define nn_f32_min vminq_f32

#if defined(__aarch64__)
#define nn_f32_sum_lanes vaddvq_f32
#define nn_i32_nearest vcvtnq_s32_f32
#else
NN_INLINE float nn_f32_sum_lanes(float32x4_t x) { return (x[0] + x[1]) + (x[2] + x[3]); }
/* Its own conversion truncates. Beyond the range of nn_nearest, a large value is all that counts. */
NN_INLINE int32x4_t nn_i32_nearest(float32x4_t x) {
  const float32x4_t shift = vdupq_n_f32(0x1.8p23f);
  return vcvtq_s32_f32(vsubq_f32(vaddq_f32(x, shift), shift));
}
#endif

NN_INLINE float32x4_t nn_f32_load_bytes(const void *p, int flip) {
  const int8x8_t bytes = veor_s8(nn_four_bytes(p), vdup_n_s8((int8_t)flip));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

#define NN_NEIGHBOURS 1
NN_INLINE int16x4_t nn_i8_neighbours(const void *const pixels[1], int flip, int zero) {
  const int8x8_t bytes = veor_s8(nn_four_bytes(pixels[0]), vdup_n_s8((int8_t)(flip ^ 128)));
  return vget_low_s16(vsubl_s8(bytes, vdup_n_s8((int8_t)(zero - 128))));
}

NN_INLINE int32x4_t nn_i32_high_words(int32x4_t a, int32x4_t b, int64_t more) {
  const int64x2_t low = vmlal_s32(vdupq_n_s64(more), vget_low_s32(a), vget_low_s32(b)),
      high = vmlal_s32(vdupq_n_s64(more), vget_high_s32(a), vget_high_s32(b));
  return vuzpq_s32(vreinterpretq_s32_s64(low), vreinterpretq_s32_s64(high)).val[1];
}

typedef int8x16_t nn_bytes;
NN_INLINE int8x16_t nn_bytes_of(const int32x4_t x[4], int zero_point, int flip) {
  int8x8_t halves[2];
  NN_UNROLL for (int i = 0; i < 2; i++) {
    const int16x8_t words = vcombine_s16(vqmovn_s32(x[2 * i]), vqmovn_s32(x[2 * i + 1]));
    halves[i] = vqmovn_s16(vqaddq_s16(words, vdupq_n_s16((int16_t)zero_point)));
  }
  return veorq_s8(vcombine_s8(halves[0], halves[1]), vdupq_n_s8((int8_t)flip));
}

#if NN_DEPTH == 4
NN_INLINE int8x16_t nn_i8_stack(const uint8_t *const *rows, const int count, int flip) {
  int32x4_t words = vdupq_n_s32(nn_load_word(rows[0]));
  NN_UNROLL for (int r = 1; r < count; r++) words[r] = nn_load_word(rows[r]);
  const uint8x16_t transposed = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return veorq_s8(vqtbl1q_s8(vreinterpretq_s8_s32(words), transposed), vdupq_n_s8((int8_t)flip));
}
#endif
