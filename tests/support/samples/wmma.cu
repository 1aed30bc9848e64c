// C = 2 A B + C through the wmma API, one warp for each tile of C. A and C are row-major.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include <cuda/std/type_traits>

using namespace nvcuda::wmma;

template <int M, int N, int K, typename Precision, typename BLayout, typename In, typename Out>
__device__ void gemm(const In* a, const In* b, Out* c, int n, int k) {
  constexpr bool b_is_kn = cuda::std::is_same_v<BLayout, row_major>;
  const int row = blockIdx.x * M, column = threadIdx.y * N;
  fragment<matrix_a, M, N, K, Precision, row_major> a_tile;
  fragment<matrix_b, M, N, K, Precision, BLayout> b_tile;
  fragment<accumulator, M, N, K, Out> sum, before;
  fill_fragment(sum, Out(0));
  for (int depth = 0; depth < k; depth += K) {
    load_matrix_sync(a_tile, a + row * k + depth, k);
    load_matrix_sync(b_tile, b + (b_is_kn ? depth * n + column : column * k + depth), b_is_kn ? n : k);
    mma_sync(sum, a_tile, b_tile, sum);
  }
  load_matrix_sync(before, c + row * n + column, n, mem_row_major);
  for (int i = 0; i < sum.num_elements; ++i) sum.x[i] = Out(2) * sum.x[i] + before.x[i];
  store_matrix_sync(c + row * n + column, sum, n, mem_row_major);
}

extern "C" __global__ void wmma_f16(const __half* a, const __half* b, float* c, int n, int k) {
  gemm<16, 16, 16, __half, col_major>(a, b, c, n, k);
}

extern "C" __global__ void wmma_f16_sums(const __half* a, const __half* b, __half* c, int n, int k) {
  gemm<32, 8, 16, __half, row_major>(a, b, c, n, k);
}

extern "C" __global__ void wmma_bf16(const __nv_bfloat16* a, const __nv_bfloat16* b, float* c, int n, int k) {
  gemm<8, 32, 16, __nv_bfloat16, row_major>(a, b, c, n, k);
}

// The inputs are already exact in tf32, so they need no conversion.
extern "C" __global__ void wmma_tf32(const float* a, const float* b, float* c, int n, int k) {
  gemm<16, 16, 8, precision::tf32, col_major>(a, b, c, n, k);
}

extern "C" __global__ void wmma_i8(const signed char* a, const signed char* b, int* c, int n, int k) {
  gemm<16, 16, 16, signed char, col_major>(a, b, c, n, k);
}
