/* Convolution and matrix product, written once for floats and bytes, plain and fused. */

#include "nn_tile.inc"

NN_NOINLINE void conv_run(const conv_pass *pass, conv_split split, ptrdiff_t vectors) {
  WITH_VECTORS(vectors, conv_pixels(pass, split, v))
}

#if defined(EPILOGUE) && QUANTIZED
/* Within a tile of every size, this would add half to the code, and crowd its registers. */
NN_INLINE void finish_in_integers(const conv_pass *panel, ptrdiff_t count, const int vectors) {
  const nn_epilogue epilogue = *panel->outputs.epilogue; /* Copies, which no store can change. */
  const sum *const from = panel->sums;
  const ptrdiff_t pitch = panel->window->pitch;
  nn_outputs to = panel->outputs;
  to.epilogue = &epilogue;
  NN_ROLLED for (ptrdiff_t pixel = 0; pixel < count; pixel++) {
    OP(vector) sums[1][NN_VECTORS];
    NN_UNROLL for (int v = 0; v < vectors; v++)
      sums[0][v] = OP(load)(from + pixel * pitch + v * NN_LANES);
    apply_in_integers(&to, sums, 1, vectors);
    store_outputs(&to, sums, pixel, 1, vectors);
  }
}
#endif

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
    const nn_epilogue *const epilogue = panel->outputs.epilogue;
    const int is_last = run + pass.runs == window->runs;
    pass.outputs.epilogue = is_last && epilogue && !epilogue->fixed ? epilogue : NULL;
#endif
    conv_run(&pass, split, vectors);
    pass.weights = next;
    pass.starts = NULL;
  }
#if defined(EPILOGUE) && QUANTIZED
  if (panel->outputs.epilogue && panel->outputs.epilogue->fixed) {
    WITH_VECTORS(vectors, finish_in_integers(panel, pixels, v))
  }
#endif
  return pass.weights;
}

#define PANEL (NN_VECTORS * NN_LANES)

#if NN_FUSED && DEPTH == 1
/* The float sums of a few pixels in one panel would wait for each other, and memory would have only
 * one stream to fetch. So they take several panels side by side. Returns the channels that it did. */
NN_INLINE ptrdiff_t conv_panels(const conv_pass *all, ptrdiff_t channels, const int pixels,
                                const int panels) {
  const nn_window *const window = all->window;
  const ptrdiff_t length = window->runs * window->run_length, width = window->width;
  const input *windows[3];
  NN_UNROLL for (int p = 0; p < pixels; p++)
    windows[p] = all->band + (width ? p / width * window->row_step : 0) +
        (width ? p % width : p) * window->pixel_step;
#define EACH_OF_PANELS NN_UNROLL for (int n = 0; n < panels; n++) \
  NN_UNROLL for (int v = 0; v < NN_VECTORS; v++) NN_UNROLL for (int p = 0; p < pixels; p++)
  ptrdiff_t c = 0;
  for (; c + panels * PANEL <= channels; c += panels * PANEL) {
    OP(vector) sums[4][3][NN_VECTORS];
    const weight *weights = all->weights + c * length;
    EACH_OF_PANELS sums[n][p][v] = OP(load)(all->starts + c + n * PANEL + v * NN_LANES);
    for (ptrdiff_t run = 0; run < window->runs; run++)
      NN_ROLLED for (ptrdiff_t k = 0; k < window->run_length; k++, weights += PANEL)
        EACH_OF_PANELS sums[n][p][v] =
            OP(dot)(sums[n][p][v], OP(broadcast)(windows[p] + window->offsets[run] + k),
                    OP(load)(weights + n * length * PANEL + v * NN_LANES));
#ifdef EPILOGUE
    NN_UNROLL for (int n = 0; n < panels; n++) {
      const nn_outputs *const o = &all->outputs, to = outputs_from(
          c + n * PANEL, c + (n + 1) * PANEL, o->epilogue, NULL, o->residual, o->values);
      apply_epilogue(&to, sums[n], 0, pixels, NN_VECTORS);
    }
#else
    EACH_OF_PANELS
      OP(store)(all->sums + p * window->pitch + c + n * PANEL + v * NN_LANES, sums[n][p][v]);
#endif
  }
  return c;
}

NN_NOINLINE ptrdiff_t conv_few(const conv_pass *all, ptrdiff_t pixels, ptrdiff_t channels) {
  if (pixels == 1) return conv_panels(all, channels, 1, 8 / NN_VECTORS);
  if (pixels == 2 && 4 <= NN_PIXELS) return conv_panels(all, channels, 2, 2);
  if (pixels == 3 && 6 <= NN_PIXELS) return conv_panels(all, channels, 3, 2);
  return 0;
}
#else
#define conv_few(all, pixels, channels) ((void)(all), 0)
#endif

#ifndef EPILOGUE
void KERNEL(conv)(const nn_window *window, const input *band, const weight *weights,
                  const sum *starts, sum *sums, ptrdiff_t pixels, ptrdiff_t channels) {
  const conv_pass all = {
      .window = window, .band = band, .weights = weights, .starts = starts, .sums = sums};
  ptrdiff_t c = pixels < 4 ? conv_few(&all, pixels, channels) : 0;
  for (weights += c * window->runs * window->run_length; c < channels; c += PANEL) {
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
  const conv_pass all = {
      .window = window, .band = band, .weights = weights, .starts = starts,
      .outputs = outputs_from(0, channels, epilogue, scales, residual, outputs)};
  ptrdiff_t c = pixels < 4 ? conv_few(&all, pixels, channels) : 0;
  for (weights += c * window->runs * window->run_length; c < channels; c += PANEL) {
    const nn_outputs to = outputs_from(c, channels, epilogue, scales, residual, outputs);
    const conv_pass panel = {
        .window = window, .band = band, .weights = weights, .starts = starts + c, .sums = sums,
        .outputs = to};
    weights = conv_panel(&panel, pixels, to.vectors);
  }
}
#endif
