/* Convolution for a model's own code to inline, with all but its pointers and row count constant.
 *
 * Where a window is short or a panel narrow, the shared kernel spends as long on finding its pixels
 * as on their sums. Here each lies at a fixed distance from the first, and a tile can hold more. */

#if NN_VECTORS == 2 /* A panel may have three, where two would leave one over. */
#undef NN_VECTORS
#define NN_VECTORS 3
#endif

#include "nn_epilogue.inc"

typedef struct {
  const nn_window *window;
  const weight *weights;
  const sum *starts;
  nn_outputs to;
  uintptr_t ahead, ahead_step; /* the weights to fetch from memory meanwhile */
} specialized_panel;

NN_INLINE void specialized_tile(specialized_panel *panel, const input *corner, ptrdiff_t first,
                                const int pixels, const int vectors) {
  const nn_window *const window = panel->window;
  const nn_epilogue *const epilogue = panel->to.epilogue;
  const weight *from = panel->weights;
  OP(vector) sums[EPILOGUE_PIXELS][NN_VECTORS];
  EACH_SUM sums[p][v] = OP(load)(panel->starts + v * NN_LANES);

  /* A short tile is over too soon to fetch its own outputs. */
  if (!QUANTIZED && epilogue && epilogue->pitch > vectors * NN_LANES)
    expect_outputs(&panel->to, first + (panel->ahead_step ? 0 : 2 * pixels), pixels, vectors);

  NN_ROLLED for (int run = 0; run < window->runs; run++) {
    const input *const x = corner + window->offsets[run];
    _Pragma("GCC unroll 2") for (ptrdiff_t k = 0; k < window->run_length; k += DEPTH) {
      if (panel->ahead_step)
        __builtin_prefetch((const void *)(panel->ahead += panel->ahead_step), 0, 2);
      OP(word) w[NN_VECTORS];
      NN_UNROLL for (int v = 0; v < vectors; v++, from += NN_LANES * DEPTH)
        w[v] = OP(load_weights)(from);
      NN_UNROLL for (int p = 0; p < pixels; p++) {
        const OP(word) one = OP(broadcast)(x + p * window->pixel_step + k);
        NN_UNROLL for (int v = 0; v < vectors; v++) {
#if defined(nn_f32_dot_in_place) && !QUANTIZED
          if (vectors % 2 || panel->ahead_step) nn_f32_dot_in_place(sums[p][v], one, w[v]);
          else
#endif
          sums[p][v] = OP(dot)(sums[p][v], one, w[v]);
        }
      }
    }
  }

  if (epilogue) apply_epilogue(&panel->to, sums, first, pixels, vectors);
  else EACH_SUM OP(store)((sum *)panel->to.values + (first + p) * window->pitch + v * NN_LANES,
                          sums[p][v]);
}

/* One panel of `channels`, for `rows` of `width` pixels. Without an epilogue, `outputs` are raw sums.
 *
 * A row's last tile overlaps the one before. A long window repays more care, and has an `ahead` that
 * is not 0. Each word then fetches so many bytes of the next panel, the last tiles take a pixel
 * less, and a row may be shorter than a tile. */
NN_INLINE void specialized_conv(const nn_window *window, const nn_epilogue *epilogue,
                                const input *band, const weight *weights, const sum *starts,
                                ptrdiff_t rows, ptrdiff_t width, const int pixels,
                                const int channels, const int ahead, const float *scales,
                                const output *residual, void *outputs) {
  const nn_outputs to = outputs_from(0, channels, epilogue, scales, residual, outputs);
  const weight *const end = weights + window->runs * window->run_length * to.vectors * NN_LANES;
  specialized_panel panel = {window, weights, starts, to, (uintptr_t)end, ahead};
  NN_ROLLED for (ptrdiff_t row = 0; row < rows; row++) {
#define TILE(count) do {                                                                      \
    const ptrdiff_t column = nn_min(next, width - (count));                                   \
    specialized_tile(&panel, band + row * window->row_step + column * window->pixel_step,     \
                     row * width + column, count, to.vectors);                                \
  } while (0)
    const ptrdiff_t fewer = ahead ? (pixels - width % pixels) % pixels * (pixels - 1) : 0;
    ptrdiff_t next = 0;
    if (ahead && width < pixels - 1) NN_ROLLED for (; next < width; next++) TILE(1);
    NN_ROLLED for (; next < width - fewer; next += pixels) TILE(pixels);
    if (fewer) NN_ROLLED for (; next < width; next += pixels - 1) TILE(pixels - 1);
  }
}
