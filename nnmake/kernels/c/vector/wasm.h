/* WebAssembly's 128-bit SIMD, which has a dot product of 16-bit pairs and no fused multiply-add. */
#pragma once

#if !defined(__wasm_simd128__)
#error "These kernels need the flags that manifest.json lists under cflags."
#endif
#include <wasm_simd128.h>

typedef float nn_f32_vector __attribute__((vector_size(16)));
typedef nn_f32_vector nn_f32_word, nn_f32_taps;
NN_INLINE nn_f32_vector nn_f32_load(const float *p) { return (nn_f32_vector)wasm_v128_load(p); }
NN_INLINE void nn_f32_store(float *p, nn_f32_vector v) { wasm_v128_store(p, (v128_t)v); }
NN_INLINE nn_f32_word nn_f32_broadcast(const float *p) { return (nn_f32_word){*p, *p, *p, *p}; }
NN_INLINE nn_f32_vector nn_f32_dot(nn_f32_vector sum, nn_f32_word x, nn_f32_word w) {
  return sum + x * w;
}

typedef v128_t nn_i8_vector, nn_i8_word, nn_i8_taps;
#define nn_i8_load wasm_v128_load
#define nn_i8_store wasm_v128_store
#define nn_i8_broadcast wasm_v128_load32_splat
#define nn_i8_load_weights wasm_i16x8_load8x8
NN_INLINE v128_t nn_i8_dot(v128_t sum, v128_t x, v128_t w) {
  return wasm_i32x4_add(sum, wasm_i32x4_dot_i16x8(x, w));
}

NN_INLINE v128_t nn_i32_from_bytes(v128_t bytes) {
  return wasm_i32x4_extend_low_i16x8(wasm_i16x8_extend_low_i8x16(bytes));
}

/* With its upper half zero, a weight makes the product of 16-bit pairs a plain one. */
#define nn_i8_load_taps nn_i8_load
#define nn_i8_multiply_add nn_i8_dot
NN_INLINE v128_t nn_i8_load_tap_weights(const int8_t *p) {
  return wasm_u32x4_extend_low_u16x8(wasm_i16x8_extend_low_i8x16(wasm_v128_load32_zero(p)));
}

#define NN_FUSED 1
#define nn_f32_from_integers(x) ((nn_f32_vector)wasm_f32x4_convert_i32x4(x))
/* These are one instruction on x86, where the plain maximum is eight. */
#define nn_f32_max(x, bound) ((nn_f32_vector)wasm_f32x4_pmax((v128_t)(x), (v128_t)(bound)))
#define nn_f32_min(x, bound) ((nn_f32_vector)wasm_f32x4_pmin((v128_t)(x), (v128_t)(bound)))
NN_INLINE float nn_f32_sum_lanes(nn_f32_vector x) { return (x[0] + x[2]) + (x[1] + x[3]); }

NN_INLINE nn_f32_vector nn_f32_load_bytes(const void *p, int flip) {
  const v128_t bytes = wasm_v128_load32_zero(p) ^ wasm_i8x16_splat((int8_t)flip);
  return nn_f32_from_integers(nn_i32_from_bytes(bytes));
}

#define NN_NEIGHBOURS 2
NN_INLINE v128_t nn_i8_neighbours(const void *const pixels[2], int flip, int zero) {
  const v128_t pairs =
      wasm_i8x16_shuffle(wasm_v128_load32_zero(pixels[0]), wasm_v128_load32_zero(pixels[1]),
                         0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  return wasm_i16x8_sub(wasm_u16x8_extend_low_u8x16(pairs ^ wasm_i8x16_splat((int8_t)flip)),
                        wasm_i16x8_splat((int16_t)zero));
}

/* It rounds as nn_nearest does. Beyond its range, the bits of a positive float still grow. */
NN_INLINE v128_t nn_i32_nearest(nn_f32_vector x) {
  const nn_f32_vector moved = nn_f32_max(x + 0x1.8p23f, (v128_t){0});
  return wasm_i32x4_sub((v128_t)moved, wasm_i32x4_splat(nn_bits_of(0x1.8p23f)));
}

NN_INLINE v128_t nn_i32_high_words(v128_t a, v128_t b, int64_t more) {
  const v128_t low = wasm_i64x2_add(wasm_i64x2_extmul_low_i32x4(a, b), wasm_i64x2_splat(more)),
      high = wasm_i64x2_add(wasm_i64x2_extmul_high_i32x4(a, b), wasm_i64x2_splat(more));
  return wasm_i32x4_shuffle(low, high, 1, 3, 5, 7);
}

typedef v128_t nn_bytes;
NN_INLINE v128_t nn_bytes_of(const v128_t x[4], int zero_point, int flip) {
  v128_t words[2];
  NN_UNROLL for (int i = 0; i < 2; i++)
    words[i] = wasm_i16x8_add_sat(wasm_i16x8_narrow_i32x4(x[2 * i], x[2 * i + 1]),
                                  wasm_i16x8_splat((int16_t)zero_point));
  return wasm_i8x16_narrow_i16x8(words[0], words[1]) ^ wasm_i8x16_splat((int8_t)flip);
}
