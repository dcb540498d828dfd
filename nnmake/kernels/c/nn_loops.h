/* What the loops of a model's own code use. */
#pragma once

#include "nn_config.h"
#include "nn_scalar.h"

/* Before a loop of the model's own code that is to be vectorized as it stands, `width`
 * at a time. */
#if defined(__clang__) && (defined(__AVX2__) || defined(__aarch64__) || defined(__wasm_simd128__))
#pragma clang diagnostic ignored "-Wpass-failed"
#define NN_PRAGMA(text) _Pragma(#text)
#define NN_VECTORIZE_BY(width) NN_PRAGMA(clang loop vectorize_width(width) unroll(disable))
#else
#define NN_VECTORIZE_BY(width) NN_VECTORIZE
#endif

/* The same for a loop with nn_rescale_i32, which clang thinks too costly for Helium. */
#if defined(__clang__) && defined(__ARM_FEATURE_MVE)
#pragma clang diagnostic ignored "-Wpass-failed"
#define NN_VECTORIZE_RESCALING(width) _Pragma("clang loop vectorize_width(4) unroll(disable)")
#else
#define NN_VECTORIZE_RESCALING(width) NN_VECTORIZE_BY(width)
#endif

/* The same for a short loop that ends in part of a vector. */
#if defined(__clang__) && defined(__AVX512VL__)
#define NN_VECTORIZE_RAGGED \
  NN_PRAGMA(clang loop vectorize_width(16) vectorize_predicate(enable) unroll(disable))
#else
#define NN_VECTORIZE_RAGGED NN_VECTORIZE_BY(8)
#endif

/* Asks for the cache lines of so many bytes, which may lie past the buffer. */
NN_INLINE void nn_expect(const void *buffer, ptrdiff_t offset, const int bytes) {
#if defined(__x86_64__) || defined(__aarch64__)
  NN_UNROLL for (int i = 0; i < bytes; i += 64)
    __builtin_prefetch((const void *)((uintptr_t)buffer + offset + i));
#else
  (void)buffer, (void)offset, (void)bytes;
#endif
}

/* On a pointer that a loop walks with a stride. For Helium, clang encodes a gather's or a scatter's
 * step of 512 bytes as 0, and its predicated ones have faulted. So there such a loop is scalar. */
#if defined(__clang__) && defined(__ARM_FEATURE_MVE)
#define NN_STRIDED volatile
#else
#define NN_STRIDED
#endif
