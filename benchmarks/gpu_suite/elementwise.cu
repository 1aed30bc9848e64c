// What a user of cuBLAS runs after it: out = silu(out + bias) * gate, in one pass of 16-byte accesses.
#include <cuda_bf16.h>

constexpr int kSpan = 8;

struct alignas(16) Span {
  __nv_bfloat16 at[kSpan];
};

// blockIdx.y is the row; kSpan divides n.
extern "C" __global__ void bias_silu_gate(Span* __restrict__ out, const Span* __restrict__ bias,
                                          const Span* __restrict__ gate, int n) {
  const int col = blockIdx.x * blockDim.x + threadIdx.x;
  if (col >= n / kSpan) return;
  const long long place = 1LL * blockIdx.y * (n / kSpan) + col;
  const Span sums = out[place], biases = bias[col], gates = gate[place];
  Span result;
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    const float x = float(sums.at[i]) + float(biases.at[i]);
    result.at[i] = __fdividef(x, 1.0f + __expf(-x)) * float(gates.at[i]);
  }
  out[place] = result;
}
