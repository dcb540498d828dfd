/* For CPUs with caches and wide vectors. A kernel with an epilogue gives the results of the plain
 * kernel and the loop that it stands for, in integers to the bit. */
#pragma once

#include "nn_config.h"
#include "nn_scalar.h"

enum { NN_CLAMP_LOW = 1, NN_CLAMP_HIGH = 2 };
enum { NN_REQUANTIZE = 1, NN_RESCALE = 2 }; /* as in nn_fixed.h */

/* The commonest epilogue, which a kernel applies in its registers:
 *
 *   float  clamp(sum + residual)
 *   bytes  round(clamp(sum * scale + shift + (residual - its zero point) * its scale)) + zero point
 *   fixed  clamp(requantize or rescale(sum, scale, shift)) + zero point, all in integers
 *
 * Unsigned bytes are taken as signed ones with their top bit flipped, and zero points to match. */
typedef struct {
  int32_t pitch, residual_pitch; /* from one pixel to the next, in elements */
  int32_t shifts;                /* from a channel's scale to its shift, or 0 for none */
  int32_t residual_scales;       /* and to the scale of its residual */
  int32_t clamps;
  float low, high;
  int32_t zero_point, flip;
  float residual_zero_point;
  int32_t fixed, lowest, highest; /* the operation or 0, and its bounds in place of the floats */
} nn_epilogue;
