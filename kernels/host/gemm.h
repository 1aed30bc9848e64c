// host_gemm: an f32 register tile over panels of weights. Element (j, k) of a panel is at k * TILE_N + j.
// Activations are broadcast from where they lie: a tile's rows are a few plain streams.
#pragma once

#include "walk.h"

enum Weights { IN_PANELS, ALONG_K, ALONG_N };

INLINE i64 panel_bytes(i64 depth) { return depth * TILE_N * sizeof(float); }

typedef float Four __attribute__((vector_size(16), aligned(1)));

// Four K indices of four rows of weights, transposed into a panel.
INLINE void transpose_four(float* panel, const float* rows, i64 stride) {
  Four in[4];
  EACH(j, 4) in[j] = *(const Four*)(rows + j * stride);
  Four pairs[4];
  EACH(j, 2) {
    const Four upper = in[2 * j], lower = in[2 * j + 1];
    pairs[j] = (Four){upper[0], lower[0], upper[1], lower[1]};
    pairs[j + 2] = (Four){upper[2], lower[2], upper[3], lower[3]};
  }
  EACH(k, 2) {
    const Four left = pairs[2 * k], right = pairs[2 * k + 1];
    *(Four*)(panel + 2 * k * TILE_N) = (Four){left[0], left[1], right[0], right[1]};
    *(Four*)(panel + (2 * k + 1) * TILE_N) = (Four){left[2], left[3], right[2], right[3]};
  }
}

// Weights that come unpacked are packed a K step at a time, into the thread's own panels.
INLINE Panels stage_weights(const Arguments* x, const Box* stage, i64 thread) {
  if (WEIGHTS == IN_PANELS) return packed_weights(x, stage);
  const i64 depth = stage->depth, whole = stage->cols / TILE_N * TILE_N;
  const i64 col_stride = WEIGHTS == ALONG_K ? x->k : 1, k_stride = WEIGHTS == ALONG_K ? 1 : x->n;
  const float* b =
      (const float*)x->b + stage->batch * x->n * x->k + stage->col * col_stride + stage->k * k_stride;
  float* panels = x->panels + thread * x->stage_n * x->stage_k;

  const i64 quick = WEIGHTS == ALONG_K ? depth / 4 * 4 : depth;
  if (WEIGHTS == ALONG_K) {
    for (i64 j = 0; j < whole; j += 4)
      for (i64 k = 0; k < quick; k += 4)
        transpose_four(panels + (j - j % TILE_N) * depth + k * TILE_N + j % TILE_N, b + j * col_stride + k,
                       col_stride);
  } else {
    for (i64 k = 0; k < quick; ++k)
      for (i64 j = 0; j < whole; j += TILE_N)
        EACH(v, VECTORS)((Floats*)(panels + j * depth + k * TILE_N))[v] =
            ((const Floats*)(b + k * k_stride + j))[v];
  }
  // What is left: the last few K indices, and a last panel that is filled up with zeros.
  for (i64 j = 0; j < stage->cols; j += TILE_N)
    for (i64 k = j < whole ? quick : 0; k < depth; ++k)
      for (i64 i = 0; i < TILE_N; ++i)
        panels[j * depth + k * TILE_N + i] = j + i < stage->cols ? b[(j + i) * col_stride + k * k_stride] : 0;
  return (Panels){(const char*)panels, panel_bytes(depth)};
}

// The AVX2 tile takes 15 of 16 registers. Unless each sum is held in place, GCC spills under some tunings.
INLINE Floats multiply_add(Floats sum, float a, Floats b) {
#if defined(ISA_AVX2)
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a - (Floats){0}), "x"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

// Three rows share a pointer, because an address can hold a base and one or two strides.
typedef struct {
  const char* base[(TILE_M + 2) / 3];
  i64 stride;  // bytes
} Rows;

INLINE void add_outer_product(int rows, const Rows* a, int k, const Floats* b, Floats sums[TILE_M][VECTORS]) {
  EACH(r, rows) {
    const float* row = (const float*)(a->base[r / 3] + r % 3 * a->stride);
    EACH(v, VECTORS) sums[r][v] = multiply_add(sums[r][v], row[k], b[k * VECTORS + v]);
  }
}

INLINE void advance(int rows, Rows* a, int depth) {
  EACH(i, (rows + 2) / 3) {
    a->base[i] += depth * sizeof(float);
    OPAQUE(a->base[i]);
  }
  OPAQUE(a->stride);
}

INLINE void multiply(const Arguments* x, const Box* tile, int rows, const char* panel, Ahead ahead,
                     Floats sums[TILE_M][VECTORS]) {
  Rows a = {.stride = x->k * sizeof(float)};
  EACH(i, (rows + 2) / 3) a.base[i] = (const char*)(x->a + (tile->row + 3 * i) * x->k + tile->k);
  const Floats* b = (const Floats*)panel;
  UNROLLED(UNROLL)
  for (i64 left = tile->depth / TILE_K; left > 0; --left, b += TILE_K * VECTORS) {
    prefetch_lines(&ahead, ceil_div(panel_bytes(TILE_K), LINE_BYTES));
    EACH(k, TILE_K) add_outer_product(rows, &a, k, b, sums);
    advance(rows, &a, TILE_K);
  }
  UNROLLED(1)
  for (i64 left = tile->depth % TILE_K; left > 0; --left, b += VECTORS) {
    add_outer_product(rows, &a, 0, b, sums);
    advance(rows, &a, 1);
  }
}
