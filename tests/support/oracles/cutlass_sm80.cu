// CUTLASS's multistage Ampere GEMM: C (m x n, row-major) = A (m x k, row-major) times B.
// The build defines ELEMENT, ACCUMULATOR, B_LAYOUT, TILE_K and MMA_K.
#include <cutlass/gemm/device/gemm.h>

using cutlass::gemm::GemmShape;
using cutlass::layout::RowMajor;

using Gemm =
    cutlass::gemm::device::Gemm<ELEMENT, RowMajor, ELEMENT, cutlass::layout::B_LAYOUT, ACCUMULATOR, RowMajor,
                                ACCUMULATOR, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
                                GemmShape<64, 64, TILE_K>, GemmShape<32, 32, TILE_K>, GemmShape<16, 8, MMA_K>,
                                cutlass::epilogue::thread::LinearCombination<ACCUMULATOR, 4>,
                                cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>;
using Kernel = Gemm::GemmKernel;

extern "C" __global__ void __launch_bounds__(Kernel::kThreadCount)
    gemm(ELEMENT* a, ELEMENT* b, ACCUMULATOR* c, int m, int n, int k) {
  __shared__ Kernel::SharedStorage storage;
  const Kernel::Params params({m, n, k}, {int(gridDim.x), int(gridDim.y), 1}, {a, RowMajor(k)},
                              {b, Gemm::LayoutB::packed({k, n})}, {c, RowMajor(n)}, {c, RowMajor(n)},
                              {ACCUMULATOR(1), ACCUMULATOR(0)});
  Kernel()(params, storage);
}
