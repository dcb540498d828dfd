#include "nn_conv.h"
#include "nn_vector.h"

typedef nn_i8_input input;
typedef int8_t weight;
typedef int32_t sum;
#define DEPTH NN_DEPTH
#define OP(name) nn_i8_##name
#define ADD nn_add_i32
#define nn_specialized_dots_i8 specialized_dots

NN_INLINE sum sum_lanes(nn_i8_vector x) {
  sum lanes[NN_LANES], total = 0;
  nn_i8_store(lanes, x);
  NN_UNROLL for (int i = 0; i < NN_LANES; i++) total = ADD(total, lanes[i]);
  return total;
}

#include "nn_specialized_dots.inc"
