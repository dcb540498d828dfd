#include "nn_conv.h"
#include "nn_vector.h"

typedef float input, weight, sum;
#define DEPTH 1
#define OP(name) nn_f32_##name
#define ADD nn_add_f32
#define sum_lanes nn_f32_sum_lanes
#define nn_f32_load_weights nn_f32_load
#define nn_specialized_dots_f32 specialized_dots

#include "nn_specialized_dots.inc"
