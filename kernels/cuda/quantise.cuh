// The launch before a quantised GEMV: activations become int8, with one f32 scale for each group of 32.
#pragma once

#include "schedule.cuh"

namespace tilesweep {

constexpr int kGroup = 32;

// Grid x is the row, y the batch, and z a run of the row. A thread takes kEach neighbouring activations.
template <int kThreads, int kEach, class In>
TS_DEVICE void quantise_kernel(const In* a, i8* values, f32* scales, const Shape& shape) {
  constexpr f32 kLeastNormal = 1.17549435e-38f;
  const i64 row = (i64(blockIdx.y) * shape.m + blockIdx.x) * shape.k;
#pragma unroll 1
  for (int run = blockIdx.z * kThreads * kEach; run < shape.k; run += gridDim.z * kThreads * kEach) {
    const int k = run + threadIdx.x * kEach;
    const bool inside = k < shape.k;  // alike for a whole group; threads outside still join the shuffles
    Vec<In, kEach> x = {};
    if (inside) x = load_vec<kEach>(a + row + k);

    // Magnitudes are compared as bits, where NaN is the largest, so that it reaches the scale and the output.
    u32 largest = 0;
#pragma unroll
    for (const In each : x.at) largest = max(largest, __float_as_uint(widen(each)) & 0x7fffffff);
#pragma unroll
    for (int lanes = 1; lanes < kGroup / kEach; lanes *= 2)
      largest = max(largest, __shfl_xor_sync(~0u, largest, lanes));

    // A true division, so that 127 gives exactly 1. The floor keeps the inverse finite.
    const f32 step = __fdiv_rn(__uint_as_float(largest), 127.0f);
    const f32 scale = step < kLeastNormal ? kLeastNormal : step;
    const f32 inverse = __frcp_rn(scale);
    Vec<i8, kEach> rounded;
#pragma unroll
    for (int i = 0; i < kEach; ++i) rounded.at[i] = i8(__float2int_rn(widen(x.at[i]) * inverse));
    if (inside) store_vec(values + row + k, rounded);
    if (inside && k % kGroup == 0) scales[(row + k) / kGroup] = largest == 0 ? 0.0f : scale;
  }
}

}  // namespace tilesweep
