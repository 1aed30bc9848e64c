// host_gemv: int8 activations against panels of Q8_0 or Q4_0 weights. A lane is a column of the output,
// so no sum ever crosses lanes.
//
// A panel is one vector wide, so a tile reads several at once: one core draws far more from memory in a few
// streams than in one. For each group of 32 along K, a panel has LANES f16 scales and then WORDS vectors.
// Lane j of vector w holds bytes 4w to 4w + 3 of the codes of column j's stored block.
#pragma once

#include "dot.h"
#include "walk.h"

enum { GROUP = 32, WORDS = WEIGHT_BITS, GROUP_BYTES = LANES * (2 + 4 * WORDS) };
_Static_assert(TILE_K % GROUP == 0, "a tile is whole groups deep");

typedef int Word __attribute__((aligned(1), may_alias));

INLINE i64 panel_bytes(i64 depth) { return depth / GROUP * GROUP_BYTES; }
INLINE Panels stage_weights(const Arguments* x, const Box* stage, i64 thread) {
  return packed_weights(x, stage);
}

INLINE Words in_every_lane(int word) { return (Words){0} + word; }

// `group` counts the activations' groups through all rows.
INLINE void add_group(const Arguments* x, int rows, i64 group, const char* records[VECTORS],
                      Floats sums[TILE_M][VECTORS]) {
  const int offset = WEIGHT_BITS == 8 ? BYTE_OFFSET : 8;
  EACH(r, rows) {
    const i64 own = group + r * (x->k / GROUP);
    const Word* a = (const Word*)(x->a_values + own * GROUP);
    Words dots[VECTORS];
    EACH(v, VECTORS) dots[v] = in_every_lane(-offset * x->a_sums[own]);
    UNROLLED(2)
    for (int w = 0; w < WORDS; ++w) EACH(v, VECTORS) {
        const Words weights = ((const Words*)(records[v] + 2 * LANES))[w];
        if (WEIGHT_BITS == 8) {
          dots[v] = dot_bytes(dots[v], weights, in_every_lane(a[w]));
        } else {  // byte j holds weights j and j + 16
          dots[v] = dot_nibbles(dots[v], weights & 0x0f0f0f0f, in_every_lane(a[w]));
          dots[v] = dot_nibbles(dots[v], weights >> 4 & 0x0f0f0f0f, in_every_lane(a[w + 4]));
        }
      }
    EACH(v, VECTORS) {
      const Floats scales = widen_halves(records[v]) * x->a_scales[own];
      sums[r][v] += __builtin_convertvector(dots[v], Floats) * scales;
    }
  }
}

INLINE void multiply(const Arguments* x, const Box* tile, int rows, const char* panel, Ahead ahead,
                     Floats sums[TILE_M][VECTORS]) {
  i64 group = (tile->row * x->k + tile->k) / GROUP;
  // Beyond the last panel, a vector repeats the first one's work, and its sums are never stored.
  const char* records[VECTORS];
  EACH(v, VECTORS) records[v] = v * LANES < tile->cols ? panel + v * x->panel_stride : panel;
  // GCC may ignore an unroll pragma on a loop that holds another, so the copies come from an inner one.
  const i64 end = group + tile->depth / GROUP;
  UNROLLED(1)
  while (group < end) EACH(copy, UNROLL) {
      if (group == end) break;
      prefetch_lines(&ahead, ceil_div(GROUP_BYTES, LINE_BYTES));
      add_group(x, rows, group++, records, sums);
      EACH(v, VECTORS) records[v] += GROUP_BYTES;
    }
}

typedef union {
  float value;
  int bits;
} Bits;

// The launch before the product: a block turns one row of activations into int8, with a scale and a sum a
// group.
void tilesweep_quantise(const Arguments* x, i64 row, i64 thread) {
  const float least_normal = 0x1p-126f;
  const Bits rounder = {0x1.8p23f};  // added to a small number, it leaves the nearest integer in the low bits
  const i64 groups = x->k / GROUP;
  for (i64 group = row * groups; group < (row + 1) * groups; ++group) {
    const float* restrict a = x->a + group * GROUP;
    signed char* restrict values = x->a_values + group * GROUP;
    // Magnitudes are compared as bits, where NaN is the largest, so that it reaches the scale and the output.
    int largest = 0;
    for (int i = 0; i < GROUP; ++i) {
      const int size = ((const Word*)a)[i] & 0x7fffffff;
      largest = size > largest ? size : largest;
    }
    const float step = (Bits){.bits = largest}.value / 127;
    const float scale = step < least_normal ? least_normal : step, inverse = 1 / scale;
    int sum = 0;
    for (int i = 0; i < GROUP; ++i) {
      values[i] = (signed char)(Bits){a[i] * inverse + rounder.value}.bits;
      sum += values[i];
    }
    x->a_scales[group] = largest == 0 ? 0 : scale;
    x->a_sums[group] = sum;
  }
}
