/* Turns a tile of sums into outputs before it leaves the registers. See nn_epilogue. */

#include "nn_partial.h"

typedef struct {
  const nn_epilogue *epilogue;
  const float *scales;
  const output *residual;
  output *values;
  int vectors, last_lanes;
} nn_outputs;

/* Those of the panel that starts at `channel`. */
NN_INLINE nn_outputs outputs_from(ptrdiff_t channel, ptrdiff_t channels,
                                  const nn_epilogue *epilogue, const float *scales,
                                  const output *residual, output *values) {
  const int last = (int)nn_min(channels - channel, NN_VECTORS * NN_LANES) - 1;
  return (nn_outputs){epilogue, scales ? scales + channel : NULL,
                      residual ? residual + channel : NULL,
                      values ? values + channel : NULL, last / NN_LANES + 1, last % NN_LANES + 1};
}

#define EPILOGUE_PIXELS 16 /* pixels in a tile */
#define EACH_SUM NN_UNROLL for (int p = 0; p < pixels; p++) \
  NN_UNROLL for (int v = 0; v < vectors; v++)
#define LANES (v == vectors - 1 ? last_lanes : NN_LANES)
#define EPILOGUE 1

#define LINE_FLOATS 16 /* in a line of the cache */

NN_INLINE void expect_lines(const output *values, ptrdiff_t pitch, ptrdiff_t first_pixel,
                            const int pixels, const int vectors) {
  /* As a number, since the pixels may lie past the last. */
  const uintptr_t first = (uintptr_t)values + first_pixel * pitch * sizeof *values;
  NN_UNROLL for (int p = 0; p < pixels; p++)
    NN_UNROLL for (int c = 0; c < vectors * NN_LANES; c += LINE_FLOATS)
      __builtin_prefetch((const void *)(first + (p * pitch + c) * sizeof *values));
}

/* Fetches the lines that a tile's epilogue will touch, too far apart for a CPU to guess. */
NN_INLINE void expect_outputs(const nn_outputs *outputs, ptrdiff_t first_pixel, const int pixels,
                              const int vectors) {
  expect_lines(outputs->values, outputs->epilogue->pitch, first_pixel, pixels, vectors);
  if (outputs->residual)
    expect_lines(outputs->residual, outputs->epilogue->residual_pitch, first_pixel, pixels,
                 vectors);
}

NN_INLINE void apply_in_floats(const nn_outputs *outputs, OP(vector) sums[][NN_VECTORS],
                               ptrdiff_t first_pixel, const int pixels, const int vectors) {
  const nn_epilogue *const epilogue = outputs->epilogue;
  const int last_lanes = outputs->last_lanes;
  nn_f32_vector y[EPILOGUE_PIXELS][NN_VECTORS];
#if QUANTIZED
  EACH_SUM y[p][v] =
      nn_f32_from_integers(sums[p][v]) * nn_f32_load_some(outputs->scales + v * NN_LANES, LANES);
  if (epilogue->shifts)
    EACH_SUM y[p][v] += nn_f32_load_some(outputs->scales + epilogue->shifts + v * NN_LANES, LANES);
#else
  EACH_SUM y[p][v] = sums[p][v];
#endif

  if (outputs->residual) {
    const ptrdiff_t pitch = epilogue->residual_pitch;
    const output *const residual = outputs->residual + first_pixel * pitch;
#if QUANTIZED
    const nn_f32_vector zero = nn_f32_broadcast(&epilogue->residual_zero_point);
    const float *const scales = outputs->scales + epilogue->residual_scales;
    const int flip = epilogue->flip;
    EACH_SUM y[p][v] +=
        (nn_f32_load_bytes(residual + p * pitch + v * NN_LANES, LANES, flip) - zero) *
                        nn_f32_load_some(scales + v * NN_LANES, LANES);
#else
    EACH_SUM y[p][v] += nn_f32_load_some(residual + p * pitch + v * NN_LANES, LANES);
#endif
  }
  if (epilogue->clamps & NN_CLAMP_LOW)
    EACH_SUM y[p][v] = nn_f32_max(y[p][v], nn_f32_broadcast(&epilogue->low));
  if (epilogue->clamps & NN_CLAMP_HIGH)
    EACH_SUM y[p][v] = nn_f32_min(y[p][v], nn_f32_broadcast(&epilogue->high));
#if QUANTIZED
  EACH_SUM sums[p][v] = nn_i32_nearest(y[p][v]);
#else
  EACH_SUM sums[p][v] = y[p][v];
#endif
}

#if QUANTIZED
typedef int32_t nn_i32_lanes __attribute__((vector_size(sizeof(nn_i8_vector))));

/* The two operations differ in terms that a mask leaves out. */
NN_INLINE void apply_in_integers(const nn_outputs *outputs, nn_i8_vector sums[][NN_VECTORS],
                                 const int pixels, const int vectors) {
  const nn_epilogue *const epilogue = outputs->epilogue;
  const int32_t last_lanes = outputs->last_lanes, rescales = -(epilogue->fixed == NN_RESCALE);
  EACH_SUM {
    const float *const words = outputs->scales + v * NN_LANES;
    const nn_i8_vector scale = (nn_i8_vector)nn_f32_load_some(words, LANES);
    const nn_i32_lanes shift = (nn_i32_lanes)nn_f32_load_some(words + epilogue->shifts, LANES);
    nn_i32_lanes y = (nn_i32_lanes)nn_i32_high_words(sums[p][v], scale, rescales & 0x80000000u);
    y += (nn_i32_lanes)sums[p][v] & rescales;
    sums[p][v] = (nn_i8_vector)((((y + (y >> 31 & rescales)) >> shift) + 1) >> 1);
  }
  if (epilogue->clamps) EACH_SUM {
    nn_i32_lanes y = (nn_i32_lanes)sums[p][v];
    y ^= (y ^ epilogue->lowest) & (y < epilogue->lowest);
    sums[p][v] = (nn_i8_vector)(y ^ ((y ^ epilogue->highest) & (y > epilogue->highest)));
  }
}
#endif

NN_INLINE void store_outputs(const nn_outputs *outputs, OP(vector) sums[][NN_VECTORS],
                             ptrdiff_t first_pixel, const int pixels, const int vectors) {
  const nn_epilogue *const epilogue = outputs->epilogue;
  const ptrdiff_t pitch = epilogue->pitch;
  const int last_lanes = outputs->last_lanes;
  output *const to = outputs->values + first_pixel * pitch;
#if QUANTIZED
  const int zero_point = epilogue->zero_point, flip = epilogue->flip;
  const int together = 4 / vectors, count = (vectors - 1) * NN_LANES + last_lanes;
  NN_UNROLL for (int first = 0; first < pixels; first += together) {
    nn_i8_vector four[4]; /* Where there are fewer, the last stands in for the rest. */
    NN_UNROLL for (int i = 0; i < 4; i++) {
      const int at = nn_min(i, nn_min(together, pixels - first) * vectors - 1);
      four[i] = sums[first + at / vectors][at % vectors];
    }
    const nn_bytes bytes = nn_bytes_of(four, zero_point, flip);
    NN_UNROLL for (int p = first; p < nn_min(first + together, pixels); p++)
      nn_bytes_store(to + p * pitch, bytes, (p - first) * vectors, vectors, count);
  }
#else
  EACH_SUM nn_f32_store_some(to + p * pitch + v * NN_LANES, sums[p][v], LANES);
#endif
}

NN_INLINE void apply_epilogue(const nn_outputs *outputs, OP(vector) sums[][NN_VECTORS],
                              ptrdiff_t first_pixel, const int pixels, const int vectors) {
#if QUANTIZED
  if (outputs->epilogue->fixed) apply_in_integers(outputs, sums, pixels, vectors);
  else
#endif
  apply_in_floats(outputs, sums, first_pixel, pixels, vectors);
  store_outputs(outputs, sums, first_pixel, pixels, vectors);
}
