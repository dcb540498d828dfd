/* Convolution and matrix product, written once for floats and bytes, plain and fused. */

#include "nn_tile.inc"

NN_NOINLINE void conv_run(const conv_pass *pass, conv_split split, ptrdiff_t vectors) {
  WITH_VECTORS(vectors, conv_pixels(pass, split, v))
}

/* Takes one panel through its passes, and returns the next panel's weights. */
NN_INLINE const weight *conv_panel(const conv_pass *panel, ptrdiff_t pixels, ptrdiff_t vectors) {
  const nn_window *const window = panel->window;
  const conv_split split = split_pixels(pixels, vectors);
  const int32_t word_bytes = (int32_t)vectors * NN_LANES * DEPTH * (int32_t)sizeof(weight);
  conv_pass pass = *panel;
  pass.ahead_step = (word_bytes - 1) / split.tiles + 1;
  for (ptrdiff_t run = 0; run < window->runs; run += pass.runs) {
    pass.offsets = window->offsets + run;
    pass.runs = nn_min(window->runs_per_pass, window->runs - run);
    const weight *const next = pass.weights + pass.runs * window->run_length * vectors * NN_LANES;
    pass.ahead = (uintptr_t)next;
#ifdef EPILOGUE
    pass.outputs.epilogue = run + pass.runs == window->runs ? panel->outputs.epilogue : NULL;
#endif
    conv_run(&pass, split, vectors);
    pass.weights = next;
    pass.starts = NULL;
  }
  return pass.weights;
}

#define PANEL (NN_VECTORS * NN_LANES)
/* In one panel, a lone pixel's float sums would wait for each other, and memory would have only one
 * stream to fetch. So it takes several side by side. */
#define PANELS (NN_FUSED && DEPTH == 1 ? 8 / NN_VECTORS : 0)
#define EACH_PANEL NN_UNROLL for (int p = 0; p < PANELS; p++)

/* Returns the next panel's weights. */
NN_INLINE const weight *conv_panels(const nn_window *window, const input *band,
                                    const weight *weights, const sum *starts,
                                    OP(vector) sums[][NN_VECTORS]) {
  const ptrdiff_t size = window->runs * window->run_length * PANEL;
  EACH_PANEL NN_UNROLL for (int v = 0; v < NN_VECTORS; v++)
    sums[p][v] = OP(load)(starts + p * PANEL + v * NN_LANES);
  for (ptrdiff_t run = 0; run < window->runs; run++)
    NN_ROLLED for (ptrdiff_t k = 0; k < window->run_length; k++, weights += PANEL) {
      const OP(word) x = OP(broadcast)(band + window->offsets[run] + k);
      EACH_PANEL NN_UNROLL for (int v = 0; v < NN_VECTORS; v++)
        sums[p][v] = OP(dot)(sums[p][v], x, OP(load_weights)(weights + p * size + v * NN_LANES));
    }
  return weights + (PANELS - 1) * size;
}

#ifndef EPILOGUE
void KERNEL(conv)(const nn_window *window, const input *band, const weight *weights,
                  const sum *starts, sum *sums, ptrdiff_t pixels, ptrdiff_t channels) {
  ptrdiff_t c = 0;
  for (; PANELS && pixels == 1 && c + PANELS * PANEL <= channels; c += PANELS * PANEL) {
    OP(vector) own[PANELS + 1][NN_VECTORS];
    weights = conv_panels(window, band, weights, starts + c, own);
    __builtin_memcpy(sums + c, own, PANELS * sizeof *own);
  }
  for (; c < channels; c += PANEL) {
    const conv_pass panel = {
        .window = window, .band = band, .weights = weights, .starts = starts + c, .sums = sums + c};
    weights = conv_panel(&panel, pixels, nn_min(NN_VECTORS, (channels - c) / NN_LANES));
  }
}
#elif !OWN_STARTS && !OWN_ENTRY
void KERNEL(conv_fused)(const nn_window *window, const nn_epilogue *epilogue, const input *band,
                        const weight *weights, const sum *starts, sum *sums, ptrdiff_t pixels,
                        ptrdiff_t channels, const float *scales, const output *residual,
                        output *outputs) {
  ptrdiff_t c = 0;
  for (; PANELS && pixels == 1 && c + PANELS * PANEL <= channels; c += PANELS * PANEL) {
    OP(vector) own[PANELS + 1][NN_VECTORS];
    weights = conv_panels(window, band, weights, starts + c, own);
    EACH_PANEL {
      const ptrdiff_t first = c + p * PANEL;
      const nn_outputs to = outputs_from(first, first + PANEL, epilogue, scales, residual, outputs);
      apply_epilogue(&to, own + p, 0, 1, NN_VECTORS);
    }
  }
  for (; c < channels; c += PANEL) {
    const nn_outputs to = outputs_from(c, channels, epilogue, scales, residual, outputs);
    const conv_pass panel = {
        .window = window, .band = band, .weights = weights, .starts = starts + c, .sums = sums,
        .outputs = to};
    weights = conv_panel(&panel, pixels, to.vectors);
  }
}
#endif
