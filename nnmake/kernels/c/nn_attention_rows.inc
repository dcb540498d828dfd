/* Attention for one query of each head, as a decoder has. A part of nn_attention_f32.c.
 *
 * Its time is that of fetching the keys and values, so the heads take turns on each small block.
 * The scratch holds each head's largest score, its total, and its sums. */

#define ROW_BLOCK 32
#define KEYS_AT_ONCE 4

/* It may lie past the matrix, so it is no pointer. */
NN_INLINE uintptr_t address(matrix x, ptrdiff_t row) {
  return (uintptr_t)x.first + (uintptr_t)(row * x.row_step) * sizeof(float);
}

/* Asks for the next line of memory. Asking for a block's all at once would wait for them. */
NN_INLINE void fetch(uintptr_t *ahead) {
  __builtin_prefetch((const void *)*ahead);
  *ahead += 64;
}

NN_INLINE void score_keys(const context *c, const float *query, range block, float *scores,
                          uintptr_t ahead) {
  const ptrdiff_t depth = c->layer->depth;
  for (ptrdiff_t key = block.first; key < block.end; key += KEYS_AT_ONCE) {
    const float *row[KEYS_AT_ONCE];
    vector sums[KEYS_AT_ONCE];
    NN_UNROLL for (int r = 0; r < KEYS_AT_ONCE; r++) {
      row[r] = c->keys.first + nn_min(key + r, block.end - 1) * c->keys.row_step;
      sums[r] = splat(0);
    }
    NN_ROLLED for (ptrdiff_t f = 0; f < depth; f += NN_LANES) {
      fetch(&ahead);
      NN_UNROLL for (int r = 0; r < KEYS_AT_ONCE; r++)
        sums[r] = nn_f32_dot(sums[r], nn_f32_load(query + f), nn_f32_load(row[r] + f));
    }
    NN_UNROLL for (int r = 0; r < KEYS_AT_ONCE; r++)
      scores[key - block.first + r] = nn_f32_sum_lanes(sums[r]) * c->layer->scale;
  }
}

NN_INLINE void add_values(const float *values, ptrdiff_t step, ptrdiff_t count,
                          const float *weights, float kept, float *y, uintptr_t ahead,
                          const int vectors) {
  vector sums[8];
  NN_UNROLL for (int v = 0; v < vectors; v++) sums[v] = splat(0);
  NN_ROLLED for (ptrdiff_t k = 0; k < count; k++) {
    fetch(&ahead), fetch(&ahead);
    const vector weight = nn_f32_broadcast(weights + k);
    NN_UNROLL for (int v = 0; v < vectors; v++)
      sums[v] = nn_f32_dot(sums[v], weight, nn_f32_load(values + k * step + v * NN_LANES));
  }
  NN_UNROLL for (int v = 0; v < vectors; v++, y += NN_LANES)
    nn_f32_store(y, nn_f32_dot(sums[v], nn_f32_load(y), splat(kept)));
}

/* Adds a block of keys to the row of one head, and meanwhile fetches those from `ahead` on. */
static void weigh_row(const context *c, range block, ptrdiff_t query, const float *features,
                      float *row, ptrdiff_t ahead) {
  const nn_attention *const layer = c->layer;
  const ptrdiff_t count = block.end - block.first, pitch = layer->mask_pitch, width = layer->width;
  float scores[ROW_BLOCK], most = row[0];
  score_keys(c, features, block, scores, address(c->values, ahead));
  if (layer->cap != 0) bound(scores, count, layer->cap);
  for (ptrdiff_t k = 0; k < count; k++) {
    const ptrdiff_t at = (block.first + k) * pitch + (pitch == 1 ? 0 : query);
    if (c->gains) scores[k] *= c->gains[at];
    if (c->biases) scores[k] += c->biases[at];
    most = scores[k] > most ? scores[k] : most;
  }
  for (ptrdiff_t k = count; k < ROW_BLOCK; k++) scores[k] = -NN_INFINITY;

  vector total = splat(0);
  for (ptrdiff_t k = 0; k < ROW_BLOCK; k += NN_LANES) {
    const vector weights = exponential(split_exponent(nn_f32_load(scores + k) - splat(most)));
    nn_f32_store(scores + k, weights);
    total += weights;
  }
  const float kept = most > row[0] ? nn_exp_f32(row[0] - most) : 1;
  row[0] = most, row[1] = row[1] * kept + nn_f32_sum_lanes(total);

  const ptrdiff_t step = c->values.row_step;
  const float *const values = c->values.first + block.first * step;
  ptrdiff_t f = 0;
  NN_UNROLL for (int vectors = 8; vectors; vectors /= 2)
    for (; f + vectors * NN_LANES <= width; f += vectors * NN_LANES)
      add_values(values + f, step, count, scores, kept, row + 2 + f, address(c->keys, ahead), vectors);
}

static void attend_in_rows(const context *c, ptrdiff_t query, const float *queries,
                           ptrdiff_t query_head_step, float *scratch, float *outputs,
                           ptrdiff_t output_head_step) {
  const nn_attention *const layer = c->layer;
  const ptrdiff_t heads = layer->heads, pitch = 2 + layer->width;
  const range seen = visible(c, query, 1);
  for (ptrdiff_t head = 0; head < heads; head++)
    for (ptrdiff_t i = 0; i < pitch; i++) scratch[head * pitch + i] = i ? 0 : LOWEST;
  for (ptrdiff_t key = seen.first; key < seen.end; key += ROW_BLOCK) {
    const range block = {key, nn_min(key + ROW_BLOCK, seen.end)};
    for (ptrdiff_t head = 0; head < heads; head++)
      weigh_row(c, block, query, queries + head * query_head_step, scratch + head * pitch,
                block.end + head * ROW_BLOCK / heads);
  }
  for (ptrdiff_t head = 0; head < heads; head++) {
    const float *const row = scratch + head * pitch;
    write_output(c, outputs + head * output_head_step, row + 2, 1, row[1]);
  }
}
