// The arguments of the launches between a graph's matmuls. A block is one row.
#pragma once

typedef long long i64;

typedef struct {
  i64 rows, cols;
  struct {
    float* data;
    i64 first, stride;  // a vector has a stride of 0
  } tensors[];          // the result, then the inputs
} Arguments;

static inline float* row_of(const Arguments* x, int tensor, i64 row) {
  return x->tensors[tensor].data + x->tensors[tensor].first + row * x->tensors[tensor].stride;
}
