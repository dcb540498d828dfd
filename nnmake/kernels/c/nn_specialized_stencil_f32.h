#include "nn_stencil.h"
#include "nn_vector.h"

typedef float output, sum, tap;
#define QUANTIZED 0
#define OP(name) nn_f32_##name
#define NEIGHBOURS 1
#define nn_f32_load_taps nn_f32_load
#define nn_f32_multiply_add nn_f32_dot
#define load_pixels(shape, pixels) nn_f32_load(*(pixels))
#define nn_specialized_stencil_f32 specialized_stencil

#include "nn_specialized_stencil.inc"
