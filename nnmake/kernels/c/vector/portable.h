/* A vector of one lane, in plain C. It also states what each vector header provides.
 *
 * For each of f32 and i8:
 *   vector            NN_LANES sums, with load and store
 *   word              for each lane, the inputs or weights that one dot product takes
 *   broadcast         the same word of inputs for all lanes
 *   dot               adds to each lane the product of its two words
 *   taps              an input or a weight for each lane, for depthwise multiply_add
 *
 * A header that defines NN_FUSED also provides, for the kernels of nn_fused.h:
 *   from_integers     sums as floats
 *   max, min          which keep a NaN
 *   sum_lanes         the sum of a vector of floats
 * and all that nn_partial.h lists.
 */
#pragma once

typedef float nn_f32_vector, nn_f32_word, nn_f32_taps;
NN_INLINE float nn_f32_load(const float *p) { return *p; }
NN_INLINE void nn_f32_store(float *p, float v) { *p = v; }
NN_INLINE float nn_f32_dot(float sum, float x, float w) { return sum + x * w; }
#define nn_f32_broadcast nn_f32_load

typedef int32_t nn_i8_vector, nn_i8_word, nn_i8_taps;
NN_INLINE int32_t nn_i8_load(const int32_t *p) { return *p; }
NN_INLINE void nn_i8_store(int32_t *p, int32_t v) { *p = v; }
NN_INLINE int32_t nn_i8_broadcast(const int8_t *p) { return *p; }
NN_INLINE int32_t nn_i8_dot(int32_t sum, int32_t x, int32_t w) { return nn_add_i32(sum, x * w); }
#define nn_i8_load_weights nn_i8_broadcast
#define nn_i8_load_taps nn_i8_broadcast
#define nn_i8_load_tap_weights nn_i8_broadcast
#define nn_i8_multiply_add nn_i8_dot
