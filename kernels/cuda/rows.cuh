// The launches between a graph's matmuls: element-wise steps, and RMSNorm. Both work in f32.
//
// A launch may have more blocks than its rows need. The others are there for its requests to L2.
#pragma once

#include "../steps.h"
#include "types.cuh"

namespace tilesweep {

// A vector has a stride of 0. Nothing is `__restrict__`, since a launch may run in place.
template <class T>
struct Rows {
  T* data;
  i64 stride;

  TS_DEVICE f32 read(int row, int col) const { return widen(data[row * stride + col]); }
  TS_DEVICE void write(int row, int col, f32 value) const { data[row * stride + col] = narrow<T>(value); }
};

// A block takes kThreads * kSpan columns of a row. A thread loads all of its elements before it stores any,
// so that the loads are in flight together even though the output may be an input.
template <int kThreads, int kSpan, class Out, class Value>
TS_DEVICE void elementwise_kernel(Rows<Out> out, int rows, int cols, Value value_at) {
  const int runs = ceil_div(cols, kThreads * kSpan);
  const int row = blockIdx.x / runs, first = blockIdx.x % runs * kThreads * kSpan + threadIdx.x;
  if (row >= rows) return;
  f32 values[kSpan] = {};
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    if (first + i * kThreads < cols) values[i] = value_at(row, first + i * kThreads);
  }
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    if (first + i * kThreads < cols) out.write(row, first + i * kThreads, values[i]);
  }
}

// A block takes a row: out = x / sqrt(mean(x²) + epsilon) * scale.
template <int kThreads, class Out, class In, class Scale>
TS_DEVICE void rmsnorm_kernel(Rows<Out> out, Rows<In> x, Rows<Scale> scale, int rows, int cols, f32 epsilon) {
  __shared__ f32 warp_sums[kThreads / kWarp];
  const int row = blockIdx.x;
  if (row >= rows) return;

  f32 squares = 0;
#pragma unroll 4
  for (int col = threadIdx.x; col < cols; col += kThreads) {
    const f32 value = x.read(row, col);
    squares += value * value;
  }
#pragma unroll
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) squares += __shfl_xor_sync(~0u, squares, lanes);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = squares;
  __syncthreads();

  f32 total = 0;
#pragma unroll
  for (const f32 each : warp_sums) total += each;
  const f32 inverse = rsqrtf(total / cols + epsilon);
#pragma unroll 4
  for (int col = threadIdx.x; col < cols; col += kThreads)
    out.write(row, col, x.read(row, col) * inverse * scale.read(0, col));
}

}  // namespace tilesweep
