/* Depthwise convolution, written once for nn_f32.c and nn_i8.c. */

/* One vector of channels for some neighbouring pixels, which share each tap's weights. */
NN_INLINE void depthwise_tile(const nn_window *window, const tap *band, const weight *weights,
                              OP(vector) start, sum *to, const int pixels) {
  const ptrdiff_t step = window->pixel_step, pitch = window->pitch;
  OP(vector) sums[8];
  NN_UNROLL for (int p = 0; p < pixels; p++) sums[p] = start;
  NN_ROLLED for (ptrdiff_t t = 0; t < window->runs; t++) {
    const tap *const x = band + window->offsets[t];
    const OP(taps) w = OP(load_tap_weights)(weights + t * NN_LANES);
    NN_UNROLL for (int p = 0; p < pixels; p++)
      sums[p] = OP(multiply_add)(sums[p], OP(load_taps)(x + p * step), w);
  }
  NN_UNROLL for (int p = 0; p < pixels; p++) OP(store)(to + p * pitch, sums[p]);
}

/* The last tile of a row overlaps the one before it, which costs less than a narrower one. */
NN_INLINE void depthwise_row(const nn_window *window, const tap *band, const weight *weights,
                             const sum *starts, sum *sums, ptrdiff_t channels, const int pixels) {
  for (ptrdiff_t next = 0; next < window->width; next += pixels) {
    const ptrdiff_t column = nn_min(next, window->width - pixels);
    for (ptrdiff_t c = 0; c < channels; c += NN_LANES)
      depthwise_tile(window, band + column * window->pixel_step + c, weights + c * window->runs,
                     OP(load)(starts + c), sums + column * window->pitch + c, pixels);
  }
}

void KERNEL(depthwise)(const nn_window *window, const tap *band, const weight *weights,
                       const sum *starts, sum *sums, ptrdiff_t pixels, ptrdiff_t channels) {
  nn_window w = *window; /* A copy, which no store can change. */
  /* A lone column is taken as one row, which has tiles. */
  if (w.width == 1 && pixels) w.width = (int32_t)pixels, w.pixel_step = w.row_step;
  for (ptrdiff_t row = 0; row < pixels / w.width; row++) {
    const tap *const from = band + row * w.row_step;
    sum *const to = sums + row * w.width * w.pitch;
    if (w.width >= 8) depthwise_row(&w, from, weights, starts, to, channels, 8);
    else if (w.width >= 3) depthwise_row(&w, from, weights, starts, to, channels, 3);
    else depthwise_row(&w, from, weights, starts, to, channels, 1);
  }
}
