/* The heart of every convolution and matrix product: a tile of sums in registers.
 *
 * A pass holds some runs of one panel of weights in the first-level cache while all pixels go by,
 * a tile at a time. The file that includes this one defines the types input, weight and sum, DEPTH
 * and OP, EPILOGUE if a pass may write outputs, OWN_STARTS if some pixels' sums have a head start,
 * OWN_PRODUCTS if it defines add_products, ADDS if a pass adds its own sums to those in memory, and
 * ONE_RUN if it has just one run. A window's width of 0 makes all pixels one row. */

#if NN_FUSED
/* A narrow panel leaves registers for more pixels, up to the pointers that a CPU can hold. */
#define MOST_PIXELS 8
#define PIXELS(vectors) \
  ((vectors) * MOST_PIXELS <= NN_PIXELS * NN_VECTORS ? MOST_PIXELS : NN_PIXELS)
#else
#define MOST_PIXELS NN_PIXELS
#define PIXELS(vectors) ((void)(vectors), NN_PIXELS)
#endif

_Static_assert(NN_PIXELS <= 8 && NN_VECTORS <= 4, "larger tiles are not instantiated");

typedef struct {
  const nn_window *window;
  const input *band;
  const weight *weights;
  const int32_t *offsets;
  ptrdiff_t runs;
  const sum *starts; /* null where the pass goes on from the sums */
  sum *sums;
#if OWN_STARTS
  const uint8_t *has_started; /* for each pixel, whether it goes on from its sums in any case */
  const uint8_t *stretches;   /* see nn_conv_clipped_i8 */
#endif
  /* The weights to fetch from memory meanwhile, a few bytes with each word. */
  uintptr_t ahead, ahead_step;
#ifdef EPILOGUE
  nn_outputs outputs; /* where the pass writes in place of the sums, unless its epilogue is null */
#endif
} conv_pass;

typedef struct {
  const input *window;
  ptrdiff_t pixel, column;
  uintptr_t ahead;
} conv_cursor;

#if OWN_PRODUCTS
NN_INLINE void add_products(const conv_pass *pass, conv_cursor *at, const input *const *windows,
                            OP(vector) sums[][NN_VECTORS], const int pixels, const int vectors);
#else
NN_INLINE void add_products(const conv_pass *pass, conv_cursor *at, const input *const *windows,
                            OP(vector) sums[][NN_VECTORS], const int pixels, const int vectors) {
  const ptrdiff_t length = pass->window->run_length;
#if OP(JOINS)
  /* Where a register has twice the lanes, it holds both vectors of a pixel. */
  nn_joined both[MOST_PIXELS];
  if (vectors == 2)
    NN_UNROLL for (int p = 0; p < pixels; p++) both[p] = nn_join(sums[p][0], sums[p][1]);
#endif
  const weight *weights = pass->weights;
  const int32_t *offset = pass->offsets;
  do {
    ptrdiff_t k = *offset;
    const ptrdiff_t end = k + length;
    NN_ROLLED do {
#if NN_FUSED
      __builtin_prefetch((const void *)at->ahead, 0, 2);
      at->ahead += pass->ahead_step;
#else
      (void)at;
#endif
#if ONE_RUN && defined(__x86_64__)
      __asm__("" : "+r"(k)); /* Else clang may give each pixel a pointer to advance. */
#endif
      OP(word) w[NN_VECTORS];
      NN_UNROLL for (int v = 0; v < vectors; v++, weights += NN_LANES * DEPTH)
        w[v] = OP(load_weights)(weights);
      NN_UNROLL for (int p = 0; p < pixels; p++) {
        const OP(word) x = OP(broadcast)(windows[p] + k);
#if OP(JOINS)
        if (vectors == 2) both[p] = OP(joined_dot)(both[p], nn_join(x, x), nn_join(w[0], w[1]));
        else
#endif
        NN_UNROLL for (int v = 0; v < vectors; v++) sums[p][v] = OP(dot)(sums[p][v], x, w[v]);
      }
    } while ((k += DEPTH) < end);
  } while (++offset < pass->offsets + pass->runs);
#if OP(JOINS)
  if (vectors == 2) NN_UNROLL for (int p = 0; p < pixels; p++) {
    sums[p][0] = (OP(vector))nn_low_half(both[p]);
    sums[p][1] = (OP(vector))nn_high_half(both[p]);
  }
#endif
}
#endif

NN_INLINE void conv_tile(const conv_pass *pass, conv_cursor *at, const int pixels,
                         const int vectors) {
  const nn_window *const window = pass->window;
  const ptrdiff_t pitch = window->pitch, first_pixel = at->pixel;
  const input *windows[MOST_PIXELS];
  OP(vector) sums[MOST_PIXELS][NN_VECTORS];

  at->pixel += pixels;
  if (!window->width || at->column + pixels < window->width) {
    NN_UNROLL for (int p = 0; p < pixels; p++) windows[p] = at->window + p * window->pixel_step;
    at->window += pixels * window->pixel_step, at->column += pixels;
  } else {
    const ptrdiff_t gap = window->row_step - window->width * window->pixel_step;
    NN_UNROLL for (int p = 0; p < pixels; p++) {
      windows[p] = at->window;
      at->window += window->pixel_step;
      if (++at->column == window->width) at->column = 0, at->window += gap;
    }
  }

  if (pass->starts) {
    NN_UNROLL for (int p = 0; p < pixels; p++) {
      const sum *starts = pass->starts;
#if OWN_STARTS
      const uintptr_t own = (uintptr_t)(pass->sums + (first_pixel + p) * pitch),
          shared = (uintptr_t)starts;
      /* No branch. */
      starts = (const sum *)(shared + pass->has_started[first_pixel + p] * (own - shared));
#endif
      NN_UNROLL for (int v = 0; v < vectors; v++) sums[p][v] = OP(load)(starts + v * NN_LANES);
    }
  } else {
    const sum *const from = pass->sums + first_pixel * pitch;
    NN_UNROLL for (int p = 0; p < pixels; p++)
      NN_UNROLL for (int v = 0; v < vectors; v++)
        sums[p][v] = OP(load)(from + p * pitch + v * NN_LANES);
  }

#if defined(EPILOGUE) && !QUANTIZED
  if (pass->outputs.epilogue) expect_outputs(&pass->outputs, first_pixel, pixels, vectors);
#endif
  add_products(pass, at, windows, sums, pixels, vectors);

#ifdef EPILOGUE
  if (pass->outputs.epilogue) {
    apply_in_floats(&pass->outputs, sums, first_pixel, pixels, vectors);
    store_outputs(&pass->outputs, sums, first_pixel, pixels, vectors);
    return;
  }
#endif
  sum *const to = pass->sums + first_pixel * pitch;
  NN_UNROLL for (int p = 0; p < pixels; p++)
    NN_UNROLL for (int v = 0; v < vectors; v++) {
#if ADDS
      sums[p][v] += OP(load)(to + p * pitch + v * NN_LANES);
#endif
      OP(store)(to + p * pitch + v * NN_LANES, sums[p][v]);
    }
}

/* Tiles differ by at most one pixel: a last tile of one or two would wait on its own sums. */
typedef struct {
  int32_t tiles, fewest, with_more;
} conv_split;

NN_INLINE conv_split split_pixels(ptrdiff_t pixels, ptrdiff_t vectors) {
  const int32_t tiles = ((int32_t)pixels - 1) / PIXELS((int32_t)vectors) + 1;
  return (conv_split){tiles, (int32_t)pixels / tiles, (int32_t)pixels % tiles};
}

NN_INLINE void conv_pixels(const conv_pass *pass, conv_split split, const int vectors) {
  conv_cursor at = {.window = pass->band, .ahead = pass->ahead};
#define TILES_OF(p)                                                                  \
  if (p <= PIXELS(vectors) && (p == split.fewest || p == split.fewest + 1)) {        \
    int32_t count = p == split.fewest ? split.tiles - split.with_more : split.with_more; \
    NN_ROLLED for (; count > 0; count--) conv_tile(pass, &at, p, vectors);           \
  }
  TILES_OF(8) TILES_OF(7) TILES_OF(6) TILES_OF(5) TILES_OF(4) TILES_OF(3) TILES_OF(2) TILES_OF(1)
}

/* Runs a statement with the constant `v` equal to `vectors`. */
#define WITH_VECTORS(vectors, statement)                          \
  if (vectors == 1) { enum { v = 1 }; statement; }                \
  else if (NN_VECTORS >= 2 && vectors == 2) { enum { v = 2 }; statement; } \
  else if (NN_VECTORS >= 3 && vectors == 3) { enum { v = 3 }; statement; } \
  else if (NN_VECTORS >= 4) { enum { v = 4 }; statement; }
