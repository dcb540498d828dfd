#include "nn_stencil.h"
#include "nn_vector.h"

typedef int8_t output;
typedef int32_t sum;
typedef int16_t tap;
#define QUANTIZED 1
#define OP(name) nn_i8_##name
#define NEIGHBOURS NN_NEIGHBOURS
#define load_pixels(shape, pixels) \
  nn_i8_neighbours(pixels, (shape)->flip ^ 128, (shape)->zero_point + ((shape)->flip ^ 128))
#define nn_specialized_stencil_i8 specialized_stencil

#include "nn_specialized_stencil.inc"
