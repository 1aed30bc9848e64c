// What the kernels that pass over rows share. A block takes BLOCK_ROWS rows, one after another.
//
// Generated before this: `Arguments`, and for each tensor NAME a function `NAME_row(arguments, row)`.
#pragma once

#include <math.h>
#include <string.h>

#include "../vector.h"

// UNROLL vectors are taken at a time, each with an accumulator of its own.
enum { SPAN = UNROLL * LANES };

#define EACH_ROW(row, x, block) \
  for (i64 row = (block) * BLOCK_ROWS; row < smaller(((block) + 1) * BLOCK_ROWS, (x)->rows); ++row)

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats load(const float* from) { return *(const Floats*)from; }
INLINE void store(float* to, Floats values) { *(Floats*)to = values; }

// An output of this size would leave the cache anyway, so it goes past it, and its lines are never read.
enum { STREAM_FROM_BYTES = 1 << 24 };

#if defined(__AVX__) && LANES >= 8
INLINE int is_streamed(const Arguments* x) { return 4 * x->rows * x->cols >= STREAM_FROM_BYTES; }
INLINE void put(float* to, Floats values, int streaming) {
  if (streaming)
    __asm__("vmovntps %1, %0" : "=m"(*(Floats*)to) : "v"(values));
  else
    store(to, values);
}
// No lock or flag orders streaming stores.
INLINE void end_block(void) { __asm__ volatile("sfence" ::: "memory"); }
#else
INLINE int is_streamed(const Arguments* x) { return 0; }
INLINE void put(float* to, Floats values, int streaming) { store(to, values); }
INLINE void end_block(void) {}
#endif
INLINE int streams(const Arguments* x, const float* row) {
  return is_streamed(x) && (size_t)row % LINE_BYTES == 0;
}

// Lanes are folded in halves, since a short row would spend its time on a chain of LANES steps.
#define EACH_HALF(half) UNROLLED(8) for (int half = LANES / 2; half; half /= 2)

INLINE Floats swapped(Floats lanes, int by) {
  Floats moved;
  EACH(lane, LANES) moved[lane] = lanes[lane ^ by];
  return moved;
}

INLINE float sum_of(const Floats sums[UNROLL]) {
  Floats lanes = sums[0];
  EACH(i, UNROLL - 1) lanes += sums[i + 1];
  EACH_HALF(half) lanes += swapped(lanes, half);
  return lanes[0];
}

// Memory is idle during a pass over a row that is in the cache, so that pass asks for a later row.
INLINE void prefetch_span(const float* from) {
  if (PREFETCH) EACH(line, ceil_div(4 * SPAN, LINE_BYTES)) __builtin_prefetch(from + line * LINE_BYTES / 4);
}
