/* Depthwise convolution for a model's own code to inline, with a constant window.
 *
 * A tile is some neighbouring pixels of one vector of channels. Each input is loaded once for each
 * row of the window, and taps that lie in the padding are left out. One multiply takes a word of
 * NEIGHBOURS pixels. The file that includes this one defines that number, the types output, sum and
 * tap, QUANTIZED, OP, and load_pixels, which gives a word less its zero point. */

#include "nn_epilogue.inc"

#define MOST_SIZE 9
#define WORD (NEIGHBOURS * NN_LANES)
/* A row of weights has a word that ends at each tap, and at each place past the last. */
#define WORDS(shape) ((shape)->size + NEIGHBOURS - 1)
#define EACH(i, count) _Pragma("GCC unroll 64") for (int i = 0; i < (count); i++)

typedef struct {
  const nn_stencil *shape;
  const nn_epilogue *epilogue;
  const output *input, *residual;
  const tap *weights;
  const sum *starts;
  const float *scales;
  void *outputs;
  ptrdiff_t top, height, rows;
} stencil_call;

/* Adds one row of the window. Only an edge tile may meet padding, and where its place and the
 * width are constants, finding that costs nothing. */
NN_INLINE void stencil_row(const nn_stencil *g, const output *row, const tap *weights,
                           OP(vector) sums[][NN_VECTORS], ptrdiff_t column, const int pixels,
                           const int is_edge) {
  const ptrdiff_t first = column * g->stride - g->left;
  const int inputs = (pixels - 1) * g->stride + g->size;
  output padding[NN_LANES];
  __builtin_memset(padding, g->zero_point, sizeof padding);
  OP(taps) w[MOST_SIZE + NEIGHBOURS - 1];
  EACH(k, WORDS(g)) w[k] = OP(load_taps)(weights + k * WORD);
  EACH(word, (inputs - 1) / NEIGHBOURS + 1) {
    const void *from[NEIGHBOURS];
    int is_inside = 0;
    EACH(n, NEIGHBOURS) {
      const ptrdiff_t at = first + nn_min(word * NEIGHBOURS + n, inputs - 1);
      if (is_edge && (size_t)at >= (size_t)g->width) from[n] = padding;
      else from[n] = row + at * g->pixel_step, is_inside = 1;
    }
    if (!is_inside) continue;
    const OP(taps) x = load_pixels(g, from);
    EACH(p, pixels) {
      const int k = (word + 1) * NEIGHBOURS - 1 - p * g->stride;
      if (k >= 0 && k < WORDS(g)) sums[p][0] = OP(multiply_add)(sums[p][0], x, w[k]);
    }
  }
}

/* The tiles at one column. Channels go innermost, so that all of a cache line is used at once. */
NN_INLINE void stencil_strip(const stencil_call *call, ptrdiff_t column, const int pixels,
                             const int is_edge) {
  const nn_stencil *const g = call->shape;
  const int row_taps = WORDS(g) * WORD, last = g->channels - NN_LANES;
  NN_ROLLED for (ptrdiff_t row = 0; row < call->rows; row++) {
    const ptrdiff_t top = call->top + row * g->stride, pixel = row * g->outputs + column;
    const ptrdiff_t above = nn_max(-top, 0), end = nn_min(g->size, call->height - top);
    const tap *weights = call->weights;
    NN_ROLLED for (ptrdiff_t next = 0; next < g->channels; next += NN_LANES) {
      const ptrdiff_t c = last % NN_LANES ? nn_min(next, last) : next; /* The last may overlap. */
      OP(vector) sums[EPILOGUE_PIXELS][NN_VECTORS];
      EACH(p, pixels) sums[p][0] = OP(load)(call->starts + c);
      ptrdiff_t r = above;
      NN_ROLLED do
        stencil_row(g, call->input + (top + r) * g->row_step + c, weights + r * row_taps, sums,
                    column, pixels, is_edge);
      while (++r < end);
      weights += g->size * row_taps;

      if (call->epilogue) {
        const nn_outputs to = outputs_from(c, c + NN_LANES, call->epilogue, call->scales,
                                           call->residual, call->outputs);
        apply_epilogue(&to, sums, pixel, pixels, 1);
      } else {
        sum *const to = (sum *)call->outputs + pixel * g->channels + c;
        EACH(p, pixels) OP(store)(to + p * g->channels, sums[p][0]);
      }
    }
  }
}

/* The last tile overlaps the one before it. */
NN_INLINE void stencil_any_width(const stencil_call *call, const int pixels) {
  const nn_stencil *const g = call->shape;
  if (g->outputs < pixels) {
    NN_ROLLED for (ptrdiff_t column = 0; column < g->outputs; column++)
      stencil_strip(call, column, 1, 1);
    return;
  }
  NN_ROLLED for (ptrdiff_t next = 0; next < g->outputs; next += pixels) {
    const ptrdiff_t column = nn_min(next, g->outputs - pixels), first = column * g->stride - g->left;
    if (first >= 0 && first + (pixels - 1) * g->stride + g->size <= g->width)
      stencil_strip(call, column, pixels, 0);
    else stencil_strip(call, column, pixels, 1);
  }
}

/* As nn_stencil_kernel. A row has tiles of `pixels`, and a last one of `last_pixels`, which is 0
 * if the width varies. `weights` come as [vector][row][word][lane][neighbour]. Without an epilogue,
 * `outputs` are dense sums. */
NN_INLINE void specialized_stencil(const nn_stencil *shape, const nn_epilogue *epilogue,
                                   const void *input, const tap *weights, const sum *starts,
                                   const float *scales, const void *residual, void *outputs,
                                   ptrdiff_t top, ptrdiff_t height, ptrdiff_t rows,
                                   const int pixels, const int last_pixels) {
  const stencil_call call =
      {shape, epilogue, input, residual, weights, starts, scales, outputs, top, height, rows};
  const ptrdiff_t last = shape->outputs - last_pixels;
  if (!last_pixels) {
    stencil_any_width(&call, pixels);
    return;
  }
  if (last) stencil_strip(&call, 0, pixels, 1);
  NN_ROLLED for (ptrdiff_t column = pixels; column < last; column += pixels)
    stencil_strip(&call, column, pixels, 0);
  stencil_strip(&call, last, last_pixels, 1);
}
