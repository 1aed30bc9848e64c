// out = in / sqrt(mean(in²) + EPSILON) * scale, over a row.
#pragma once

#include <math.h>

#include "rows.h"

enum { PARTS = 16 };  // separate sums, which the compiler may put in vectors without reordering any

void tilesweep_rmsnorm(const Arguments* x, i64 row, i64 thread) {
  float* restrict out = row_of(x, 0, row);
  const float *in = row_of(x, 1, row), *scale = row_of(x, 2, row);
  const i64 cols = x->cols, whole = cols / PARTS * PARTS;
  float parts[PARTS] = {0}, total = 0;
  for (i64 col = 0; col < whole; col += PARTS)
    for (int i = 0; i < PARTS; ++i) parts[i] += in[col + i] * in[col + i];
  for (i64 col = whole; col < cols; ++col) total += in[col] * in[col];
  for (int i = 0; i < PARTS; ++i) total += parts[i];
  const float inverse = 1 / sqrtf(total / cols + EPSILON);
  for (i64 col = 0; col < cols; ++col) out[col] = in[col] * inverse * scale[col];
}
