/* Attention for up to MOST_PANELS panels of queries. A part of nn_attention_f32.c.
 *
 * The scratch holds one block of scores, and then each panel's rows of PANEL floats: the largest
 * scores, the totals, a row for each feature of the queries, and one for each of the sums. */

#define FEW_KEYS (48 / NN_VECTORS)

/* y = x times `panel`, plus y times `kept` unless that is null. Where x has fewer rows than the
 * tile, its last one stands in for the rest. */
NN_INLINE void multiply_tile(matrix x, ptrdiff_t rows, ptrdiff_t columns, const float *panel,
                             const float *kept, float *y, const int tile, const int vectors) {
  const float *row[NN_PIXELS];
  vector sums[NN_PIXELS][NN_VECTORS];
  NN_UNROLL for (int r = 0; r < tile; r++) {
    row[r] = x.first + nn_min(r, rows - 1) * x.row_step;
    NN_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
  }
  const float *const end = panel + columns * PANEL;
  NN_ROLLED for (ptrdiff_t k = 0; panel < end; panel += PANEL, k += x.column_step) {
    vector w[NN_VECTORS];
    NN_UNROLL for (int v = 0; v < vectors; v++) w[v] = nn_f32_load(panel + v * NN_LANES);
    NN_UNROLL for (int r = 0; r < tile; r++) {
      const vector one = nn_f32_broadcast(row[r] + k);
      NN_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = nn_f32_dot(sums[r][v], one, w[v]);
    }
  }
  NN_UNROLL for (int r = 0; r < tile; r++) {
    if (r >= rows) break;
    NN_UNROLL for (int v = 0; v < vectors; v++) {
      float *const to = y + r * PANEL + v * NN_LANES;
      if (kept)
        sums[r][v] = nn_f32_dot(sums[r][v], nn_f32_load(to), nn_f32_load(kept + v * NN_LANES));
      nn_f32_store(to, sums[r][v]);
    }
  }
}

NN_INLINE void multiply(matrix x, ptrdiff_t rows, ptrdiff_t columns, const float *panel,
                        const float *kept, float *y, const int vectors) {
  for (ptrdiff_t row = 0, tile; row < rows; row += tile) {
    const matrix rest = {x.first + row * x.row_step, x.row_step, x.column_step};
    const ptrdiff_t left = rows - row;
    float *const to = y + row * PANEL;
    /* Some tiles take a row less, since a last one of few rows would wait on its own sums. */
    if (left % NN_PIXELS == 0 || left > (NN_PIXELS - 1) * (NN_PIXELS - 1))
      multiply_tile(rest, NN_PIXELS, columns, panel, kept, to, tile = NN_PIXELS, vectors);
    else multiply_tile(rest, left, columns, panel, kept, to, tile = NN_PIXELS - 1, vectors);
  }
}

NN_INLINE vector load_mask(const float *mask, ptrdiff_t pitch, ptrdiff_t key, ptrdiff_t query) {
  return pitch == 1 ? nn_f32_broadcast(mask + key) : nn_f32_load(mask + key * pitch + query);
}

/* Turns the scores of a few keys into weights, and adds these to the totals. In a single loop, a
 * CPU would not see past one key's chain of steps to the next. */
NN_INLINE void weigh_keys(float *scores, ptrdiff_t keys, const vector *most, vector *total,
                          const int vectors) {
  vector powers[FEW_KEYS][NN_VECTORS];
  NN_ROLLED for (ptrdiff_t k = 0; k < keys; k++)
    NN_UNROLL for (int v = 0; v < vectors; v++) {
      float *const at = scores + k * PANEL + v * NN_LANES;
      const split x = split_exponent(nn_f32_load(at) - most[v]);
      nn_f32_store(at, x.r), powers[k][v] = x.power;
    }
  NN_ROLLED for (ptrdiff_t k = 0; k < keys; k++)
    NN_UNROLL for (int v = 0; v < vectors; v++) {
      float *const at = scores + k * PANEL + v * NN_LANES;
      const vector weight = exponential((split){powers[k][v], nn_f32_load(at)});
      nn_f32_store(at, weight), total[v] += weight;
    }
}

/* Adds a block of keys to the panel that starts at `query`. */
NN_INLINE void weigh_block(const context *c, range block, ptrdiff_t query, float *scores,
                           float *panel, const int vectors) {
  const nn_attention *const layer = c->layer;
  const ptrdiff_t count = block.end - block.first, pitch = layer->mask_pitch;
  float *const largest = panel, *const totals = largest + PANEL, *const features = totals + PANEL;
  const float *const biases = c->biases, *const gains = c->gains;
  matrix keys = c->keys;
  keys.first += block.first * keys.row_step;
  multiply(keys, count, layer->depth, features, NULL, scores, vectors);
  if (layer->cap != 0)
    for (ptrdiff_t k = 0; k < count; k++) bound(scores + k * PANEL, vectors * NN_LANES, layer->cap);

  vector most[NN_VECTORS], total[NN_VECTORS];
  NN_UNROLL for (int v = 0; v < vectors; v++)
    most[v] = nn_f32_load(largest + v * NN_LANES), total[v] = splat(0);
  for (ptrdiff_t k = 0; k < count; k++)
    NN_UNROLL for (int v = 0; v < vectors; v++) {
      float *const at = scores + k * PANEL + v * NN_LANES;
      vector score = nn_f32_load(at);
      if (biases) {
        if (gains) score *= load_mask(gains, pitch, block.first + k, query + v * NN_LANES);
        score += load_mask(biases, pitch, block.first + k, query + v * NN_LANES);
        nn_f32_store(at, score);
      }
      most[v] = nn_f32_max(most[v], score);
    }
  NN_ROLLED for (ptrdiff_t k = 0; k < count; k += FEW_KEYS)
    weigh_keys(scores + k * PANEL, nn_min(FEW_KEYS, count - k), most, total, vectors);

  float kept[PANEL];
  NN_UNROLL for (int v = 0; v < vectors; v++) {
    const ptrdiff_t at = v * NN_LANES;
    const vector factor = exponential(split_exponent(nn_f32_load(largest + at) - most[v]));
    nn_f32_store(kept + at, factor);
    nn_f32_store(largest + at, most[v]);
    nn_f32_store(totals + at, nn_f32_dot(total[v], nn_f32_load(totals + at), factor));
  }
  const matrix transposed = {c->values.first + block.first * c->values.row_step,
                             c->values.column_step, c->values.row_step};
  multiply(transposed, layer->width, count, scores, kept, features + layer->depth * PANEL, vectors);
}

NN_NOINLINE void weigh_panel(const context *c, range block, ptrdiff_t query, ptrdiff_t count,
                             float *scores, float *panel) {
  if (count > 3 * NN_LANES && NN_VECTORS > 3) weigh_block(c, block, query, scores, panel, 4);
  else if (count > 2 * NN_LANES && NN_VECTORS > 2) weigh_block(c, block, query, scores, panel, 3);
  else if (count > NN_LANES && NN_VECTORS > 1) weigh_block(c, block, query, scores, panel, 2);
  else weigh_block(c, block, query, scores, panel, 1);
}

/* Fills a vector's lanes with queries. Where there are too few, the last stands in for the rest. */
NN_INLINE void transpose_queries(const nn_attention *layer, const float *queries, ptrdiff_t step,
                                 ptrdiff_t count, float *features) {
  const vector scale = splat(layer->scale);
  NN_ROLLED for (ptrdiff_t f = 0; f < layer->depth; f++) {
    float lanes[NN_LANES];
    NN_UNROLL for (int i = 0; i < NN_LANES; i++) lanes[i] = queries[nn_min(i, count - 1) * step + f];
    nn_f32_store(features + f * PANEL, nn_f32_load(lanes) * scale);
  }
}

static void attend_in_panels(const context *c, ptrdiff_t count, const float *queries,
                             ptrdiff_t query_step, float *scratch, float *outputs,
                             ptrdiff_t output_step) {
  const nn_attention *const layer = c->layer;
  const ptrdiff_t rows = 2 + layer->depth + layer->width, depth = layer->depth;
  float *const panels = scratch + layer->block * PANEL;
  range seen[MOST_PANELS];

  for (ptrdiff_t first = 0; first < count; first += PANEL) {
    float *const panel = panels + first * rows;
    const ptrdiff_t own = nn_min(PANEL, count - first);
    seen[first / PANEL] = visible(c, first, own);
    for (ptrdiff_t i = 0; i < PANEL; i++) panel[i] = LOWEST, panel[PANEL + i] = 0;
    for (ptrdiff_t i = (2 + depth) * PANEL; i < rows * PANEL; i++) panel[i] = 0;
    for (ptrdiff_t q = 0; q < own; q += NN_LANES)
      transpose_queries(layer, queries + (first + q) * query_step, query_step, own - q,
                        panel + 2 * PANEL + q);
  }
  /* A block stays in the cache while all the panels go by. */
  for (ptrdiff_t key = 0; key < c->length; key += layer->block)
    for (ptrdiff_t first = 0; first < count; first += PANEL) {
      const range own = seen[first / PANEL];
      const range block = {nn_max(key, own.first), nn_min(key + layer->block, own.end)};
      if (block.first < block.end)
        weigh_panel(c, block, first, count - first, scratch, panels + first * rows);
    }
  for (ptrdiff_t q = 0; q < count; q++) {
    const float *const lane = panels + q / PANEL * PANEL * rows + q % PANEL;
    write_output(c, outputs + q * output_step, lane + (2 + depth) * PANEL, PANEL, lane[PANEL]);
  }
}
