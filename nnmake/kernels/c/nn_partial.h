/* What the fused kernels ask of a vector header beyond the plain ones' needs:
 *
 *   nn_f32_load_bytes   a vector of floats from signed bytes, after a flip of their bits
 *   nn_f32_store_bytes  the way back, rounded and saturated
 *   nn_i32_nearest      integers from floats, with ties to even
 *   nn_i32_high_words   (a * b + more) >> 32 for each lane
 *   nn_bytes_of         four vectors of integers as one of bytes, moved, saturated and flipped
 *   nn_bytes_store      `count` of those bytes, which make up `vectors` vectors from the `first` on
 *   nn_i8_neighbours    taps from NN_NEIGHBOURS pixels: unsigned after a flip, less a zero point
 *   nn_i8_stack         each lane's word from that lane's byte in up to four rows
 *
 * With NN_MASKS, a layer's last vector may have fewer lanes than the others. Else it never has. */
#pragma once

#include "nn_vector.h"

#if NN_FUSED && !NN_MASKS
#define nn_f32_load_some(p, lanes) ((void)(lanes), nn_f32_load(p))
#define nn_f32_store_some(p, v, lanes) ((void)(lanes), nn_f32_store(p, v))
#define nn_f32_load_bytes(p, lanes, flip) ((void)(lanes), nn_f32_load_bytes(p, flip))

NN_INLINE void nn_bytes_store(void *p, nn_bytes bytes, const int first, const int vectors,
                              int count) {
  (void)count;
  __builtin_memcpy(p, (const char *)&bytes + first * NN_LANES, vectors * NN_LANES);
}

NN_INLINE void nn_f32_store_bytes(void *p, nn_f32_vector x, int lanes, int zero_point, int flip) {
  const nn_i8_vector y = nn_i32_nearest(x);
  nn_bytes_store(p, nn_bytes_of((const nn_i8_vector[]){y, y, y, y}, zero_point, flip), 0, 1, lanes);
}
#endif
