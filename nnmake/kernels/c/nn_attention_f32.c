/* Attention in float32. Keys go by in blocks. Each query keeps its largest score so far, and the
 * sums of its weights and weighted values, which shrink whenever a later block has a larger score.
 *
 * Many queries lie across the lanes of a panel. Both products then broadcast single keys and
 * values, so that neither is packed, and the softmax needs no sum across lanes. A few queries would
 * leave most lanes idle, so there the features lie across them. */
#include "nn_attention.h"
#include "nn_vector.h"

#if !NN_FUSED
_Static_assert(NN_LANES == 1, "a vector header must be a fused one");
#define nn_f32_max nn_max_f32
#define nn_f32_sum_lanes(x) (x)
#endif

#define PANEL (NN_LANES * NN_VECTORS)
#define MOST_PANELS (512 / PANEL)
#define LOWEST (-0x1.fffffep127f)
/* No product lifts a score with such a bias to where it has any weight beside a greater bias. */
#define HIDDEN (-1e38f)

typedef nn_f32_vector vector;
typedef uint32_t words __attribute__((vector_size(sizeof(vector))));

typedef struct {
  const float *first;
  ptrdiff_t row_step, column_step;
} matrix;

typedef struct {
  ptrdiff_t first, end;
} range;

typedef struct {
  const nn_attention *layer;
  ptrdiff_t length;
  matrix keys, values;
  const float *biases, *gains;
} context;

NN_INLINE vector splat(float x) { return nn_f32_broadcast(&x); }

/* e^x for x <= 0 is 2^n 2^r, with a whole n. At n = -127 the power's bits are those of 0. */
typedef struct {
  vector power, r;
} split;

NN_INLINE split split_exponent(vector x) {
  const vector log2_e = splat(1.44269504f), rounder = splat(0x1.8p23f + 127);
  x = nn_f32_max(x, splat(-88));
  union { vector value; words bits; } power = {nn_f32_dot(rounder, x, log2_e)};
  const vector r = nn_f32_dot(rounder - power.value, x, log2_e);
  power.bits <<= 23;
  return (split){power.value, r};
}

/* By Estrin's scheme, whose steps wait less for each other than Horner's. */
NN_INLINE vector exponential(split x) {
  const vector square = x.r * x.r, low = nn_f32_dot(splat(1), x.r, splat(6.9314700e-1f)),
      middle = nn_f32_dot(splat(2.4022242e-1f), x.r, splat(5.5507336e-2f)),
      high = nn_f32_dot(splat(9.6715129e-3f), x.r, splat(1.3264727e-3f));
  return nn_f32_dot(low, square, nn_f32_dot(middle, square, high)) * x.power;
}

/* The keys from the first to the last that some of these queries see. One that sees none weighs
 * them all, as the model does. */
static range visible(const context *c, ptrdiff_t query, ptrdiff_t count) {
  const ptrdiff_t pitch = c->layer->mask_pitch;
  if (!c->biases) return (range){0, c->length};
  if (pitch == 1) query = 0, count = 1;
  range seen = {c->length, 0};
  while (count--) {
    const float *const biases = c->biases + query + count;
    ptrdiff_t first = 0, end = c->length;
    while (first < end && biases[first * pitch] <= HIDDEN) first++;
    if (first == end) return (range){0, c->length};
    while (end > seen.end && biases[(end - 1) * pitch] <= HIDDEN) end--;
    seen = (range){nn_min(seen.first, first), end};
  }
  return seen;
}

static void bound(float *scores, ptrdiff_t count, float cap) {
  for (ptrdiff_t i = 0; i < count; i++) scores[i] = cap * nn_tanh_f32(scores[i] / cap);
}

NN_INLINE void write_output(const context *c, float *restrict output, const float *sums,
                            const int step, float total) {
  const nn_attention *const layer = c->layer;
  const float share = 1 / total;
  if (!c->length || (layer->zeroes_blind && total == 0) || (layer->zeroes_nan && total != total))
    for (ptrdiff_t f = 0; f < layer->width; f++) output[f] = 0;
  else
    for (ptrdiff_t f = 0; f < layer->width; f++) output[f] = sums[f * step] * share;
}

#include "nn_attention_panels.inc"
#include "nn_attention_rows.inc"

void nn_attention_f32(const nn_attention *layer, ptrdiff_t count, ptrdiff_t length,
                      const float *queries, ptrdiff_t query_head_step, ptrdiff_t query_step,
                      const float *keys, ptrdiff_t key_step, ptrdiff_t key_feature_step,
                      const float *values, ptrdiff_t value_step, ptrdiff_t value_feature_step,
                      const float *biases, const float *gains, float *scratch, float *outputs,
                      ptrdiff_t output_head_step, ptrdiff_t output_step) {
  const context c = {layer, length, {keys, key_step, key_feature_step},
                     {values, value_step, value_feature_step}, biases, gains};
  const int has_vectors = key_feature_step == 1 && value_feature_step == 1 &&
      layer->depth % NN_LANES == 0 && layer->width % NN_LANES == 0;
  if (has_vectors && count <= (NN_LANES + 1) / 2) {
    for (ptrdiff_t query = 0; query < count; query++)
      attend_in_rows(&c, query, queries + query * query_step, query_head_step, scratch,
                     outputs + query * output_step, output_head_step);
  } else {
    for (ptrdiff_t head = 0; head < layer->heads; head++)
      attend_in_panels(&c, count, queries + head * query_head_step, query_step, scratch,
                       outputs + head * output_head_step, output_step);
  }
}
