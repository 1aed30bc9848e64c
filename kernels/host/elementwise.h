// Element-wise steps over a row. The result may be one of the inputs.
#pragma once

#include "../steps.h"
#include "rows.h"

static inline float value_at(const Arguments* x, i64 row, i64 col);  // generated

void tilesweep_elementwise(const Arguments* x, i64 row, i64 thread) {
  float* out = row_of(x, 0, row);
  for (i64 col = 0; col < x->cols; ++col) out[col] = value_at(x, row, col);
}
