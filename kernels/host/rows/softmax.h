// y = exp(x - max) / sum, over each row.
//
// The exponentials take about as long as the memory does. So the pass that makes them also prefetches a later
// row and writes the row before, and reads, arithmetic and writes all overlap.
#pragma once

#include "tile.h"

// `b` if either is NaN.
INLINE Floats larger(Floats a, Floats b) {
#if defined(__AVX__) && LANES >= 8
  __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));
  return a;
#else
  const Words takes_a = a > b;
  return (Floats)(((Words)a & takes_a) | ((Words)b & ~takes_a));
#endif
}

// exp(x) for x <= 0, as 2^n * 2^f with |f| <= 1/2. Below 2^-126.5 it gives 0.
INLINE Floats exp_of(Floats x) {
  const float log2_e = 1.44269504f;
  const float rounder = 12582912 + 127;  // adding 1.5 * 2^23 leaves n, with its bias, in the lowest bits
  x = larger(splat(-88), x);
  const Floats biased = x * log2_e + rounder, f = x * log2_e - (biased - rounder);
  Floats series = splat(0.0013264727f);  // minimax, within 1.1e-7 of 2^f
  series = series * f + 0.009671513f;
  series = series * f + 0.055507336f;
  series = series * f + 0.24022242f;
  series = series * f + 0.693147f;
  return (series * f + 1) * (Floats)((Words)biased << 23);
}

// A row's last vector may overlap the one before. If the row is shorter than that, it follows padding.
INLINE Floats last_vector(const float* row, i64 cols) {
  if (cols >= LANES) return load(row + cols - LANES);
  Floats lanes;
  EACH(i, LANES) lanes[i] = i < LANES - cols ? -INFINITY : row[cols - LANES + i];
  return lanes;
}

INLINE Floats largest_of(const float* row, i64 cols) {
  Floats tops[UNROLL], top = last_vector(row, cols);
  EACH(i, UNROLL) tops[i] = top;
  i64 col = 0;
  for (; col + SPAN <= cols; col += SPAN)
    EACH(i, UNROLL) tops[i] = larger(tops[i], load(row + col + i * LANES));
  for (; col + LANES <= cols; col += LANES) top = larger(top, load(row + col));
  EACH(i, UNROLL) top = larger(top, tops[i]);
  EACH_HALF(half) top = larger(top, swapped(top, half));
  return top;
}

// Spans of a row that are still to be scaled and written.
typedef struct {
  const float* powers;
  float* out;
  i64 cols;
  float inverse;
} Pending;

INLINE void write_span(const Pending* row, i64 col, int streaming) {
  if (col >= row->cols) return;
  EACH(i, UNROLL) {
    const i64 at = col + i * LANES;
    put(row->out + at, load(row->powers + at) * row->inverse, streaming);
  }
}

INLINE void write_edge(float* out, const float* powers, i64 col, i64 end, float inverse) {
  for (; col + LANES <= end; col += LANES) store(out + col, load(powers + col) * inverse);
  EACH(i, LANES - 1) if (col + i < end) out[col + i] = powers[col + i] * inverse;
}

// The powers from `col` on, which are less than a span. It gives their sums.
INLINE Floats last_powers(float* powers, const float* in, i64 col, i64 cols, Floats top) {
  Floats sums = {0};
  for (; col + LANES <= cols; col += LANES) {
    store(powers + col, exp_of(load(in + col) - top));
    sums += load(powers + col);
  }
  if (col == cols) return sums;
  const Floats last = exp_of(last_vector(in, cols) - top);
  if (cols >= LANES) store(powers + cols - LANES, last);
  if (cols < LANES) EACH(i, LANES - 1) if (i < cols) powers[cols - 1 - i] = last[LANES - 1 - i];
  Words lanes;
  EACH(i, LANES) lanes[i] = i;
  return sums + (Floats)((Words)last & (lanes >= (int)(LANES - (cols - col))));
}

enum { SCRATCH_FLOATS = 8192, OUTPUT_AHEAD = 256 };

// Powers wait in their row of the output, unless that is streamed. Then all rows use `scratch`, where a span
// is written out just before the next row's replaces it.
INLINE void run_block(const Arguments* x, i64 block, int streaming, float* scratch) {
  const i64 cols = x->cols, whole = cols / SPAN * SPAN;
  Pending before = {0};
  EACH_ROW(row, x, block) {
    const i64 later = smaller(row + PREFETCH, x->rows - 1);
    const float *in = x_row(x, row), *later_in = x_row(x, later), *later_end = y_row(x, later) + cols;
    float *out = y_row(x, row), *powers = streaming ? scratch : out;
    const Floats top = largest_of(in, cols);
    Floats sums[UNROLL] = {0};
    for (i64 col = 0; col < whole; col += SPAN) {
      prefetch_span(later_in + col);
      if (!streaming) prefetch_span(out + col + OUTPUT_AHEAD);
      write_span(&before, col, streaming);
      EACH(i, UNROLL) {
        const Floats power = exp_of(load(in + col + i * LANES) - top);
        store(powers + col + i * LANES, power);
        sums[i] += power;
      }
    }
    if (whole < cols) {
      prefetch_span(later_in + whole);
      sums[0] += last_powers(powers, in, whole, cols, top);
    }

    // Streaming starts on a line. The edges take plain stores, which would wait for their lines.
    const i64 head = streaming ? smaller(-(size_t)out % LINE_BYTES / 4, cols) : 0;
    before = (Pending){powers + head, out + head, (cols - head) / SPAN * SPAN, 1 / sum_of(sums)};
    if (before.cols == cols) continue;
    if (streaming) prefetch_span(later_end - SPAN), prefetch_span(later_end - SPAN + LINE_BYTES / 4);
    write_edge(out, powers, 0, head, before.inverse);
    write_edge(out, powers, head + before.cols, cols, before.inverse);
  }
  for (i64 col = 0; col < whole; col += SPAN)
    write_span(&before, col, streaming && before.powers != before.out);
}

void tilesweep_softmax(const Arguments* shared, i64 block, i64 thread) {
  const Arguments x = *shared;  // a copy, which no store can change
  _Alignas(LINE_BYTES) float scratch[SCRATCH_FLOATS];
  float* last_row = y_row(&x, smaller((block + 1) * BLOCK_ROWS, x.rows) - 1);  // is scratch for longer rows
  if (is_streamed(&x))
    run_block(&x, block, 1, x.cols <= SCRATCH_FLOATS ? scratch : last_row);
  else
    run_block(&x, block, 0, NULL);
  end_block();
}
