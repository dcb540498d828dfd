/* Convolution with so few output channels that most lanes would idle, for a model's code to inline.
 *
 * The lanes share a window's products instead, and are added up at the end. The file that includes
 * this one defines the types input, weight and sum, DEPTH, OP, ADD and sum_lanes. */

#define MOST 8 /* pixels, and channels */
#define STEP (NN_LANES * DEPTH)
#define EACH_SUM NN_UNROLL for (int p = 0; p < pixels; p++) \
  NN_UNROLL for (int c = 0; c < channels; c++)

NN_INLINE void dots_tile(const nn_window *window, const input *corner, const weight *weights,
                         const sum *starts, sum *sums, const int pixels, const int channels) {
  static const sum zeros[NN_LANES];
  const ptrdiff_t length = window->run_length, whole = length / STEP * STEP;
  const ptrdiff_t apart = window->runs * length;
  OP(vector) lanes[MOST][MOST];
  EACH_SUM lanes[p][c] = OP(load)(zeros);
  NN_ROLLED for (ptrdiff_t run = 0; run < window->runs; run++) {
    const input *const x = corner + window->offsets[run];
    NN_ROLLED for (ptrdiff_t k = 0; k < whole; k += STEP)
      EACH_SUM lanes[p][c] =
          OP(dot)(lanes[p][c], (OP(word))OP(load)(x + p * window->pixel_step + k),
                  OP(load_weights)(weights + c * apart + run * length + k));
  }

  sum totals[MOST][MOST];
  EACH_SUM totals[p][c] = ADD(starts[c], sum_lanes(lanes[p][c]));
  /* What fills no vector. Weights of zero in its place would let a NaN in from beyond the window. */
  NN_ROLLED for (ptrdiff_t run = 0; run < window->runs; run++)
    NN_ROLLED for (ptrdiff_t k = whole; k < length; k++)
      EACH_SUM totals[p][c] =
          ADD(totals[p][c], corner[window->offsets[run] + p * window->pixel_step + k] *
                                weights[c * apart + run * length + k]);
  EACH_SUM sums[p * channels + c] = totals[p][c];
}

/* Dense sums for `rows` of `width` pixels, from weights as [channel][run][element]. A row's last tile
 * overlaps the one before. */
NN_INLINE void specialized_dots(const nn_window *window, const input *band, const weight *weights,
                                const sum *starts, sum *sums, ptrdiff_t rows, ptrdiff_t width,
                                const int pixels, const int channels) {
  NN_ROLLED for (ptrdiff_t row = 0; row < rows; row++)
    NN_ROLLED for (ptrdiff_t next = 0; next < width; next += pixels) {
      const ptrdiff_t column = nn_min(next, width - pixels);
      dots_tile(window, band + row * window->row_step + column * window->pixel_step, weights, starts,
                sums + (row * width + column) * channels, pixels, channels);
    }
}
