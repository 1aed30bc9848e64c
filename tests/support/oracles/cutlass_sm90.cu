// CUTLASS's warp-specialised Hopper GEMM with TMA loads and stores, in half precision.
// The build defines B_LAYOUT, TILE_M, CLUSTER_M, CLUSTER_N, MAINLOOP and EPILOGUE.
//
// The kernel takes one struct, which only CUTLASS's host code can fill. `main(m, n, k)` has it do so
// for stand-in addresses, and prints the struct, the launch and each tensor map as lines of JSON.
#include <cutlass/cutlass.h>
// clang-format off: the builders need the declarations above.
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/util/packed_stride.hpp>
// clang-format on

#include <cstdio>
#include <cstdlib>
#include <cstring>

using cutlass::half_t;
using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;
using cutlass::layout::RowMajor;

using Tile = cute::Shape<cute::Int<TILE_M>, cute::_64, cute::_64>;
using Cluster = cute::Shape<cute::Int<CLUSTER_M>, cute::Int<CLUSTER_N>, cute::_1>;
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
    RowMajor, 8, half_t, RowMajor, 8, cutlass::epilogue::EPILOGUE>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, half_t, RowMajor, 8, half_t, cutlass::layout::B_LAYOUT, 8, float, Tile, Cluster,
    cutlass::gemm::collective::StageCount<3>, cutlass::gemm::MAINLOOP>::CollectiveOp;
using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

extern "C" __global__ void __cluster_dims__(CLUSTER_M, CLUSTER_N, 1)
    __launch_bounds__(Kernel::MaxThreadsPerBlock, 1) gemm(const __grid_constant__ Kernel::Params params) {
  extern __shared__ __align__(1024) char storage[];
  Kernel()(params, storage);
}

// Operand i (A, B, C) is given the address (i + 1) << 40.
static half_t* stand_in(uint64_t operand) { return reinterpret_cast<half_t*>((operand + 1) << 40); }

// Takes the driver's place. It fills the map with a marker by which to find it in the struct.
extern "C" CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank,
                                           void* address, const cuuint64_t* sizes, const cuuint64_t*,
                                           const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                           CUtensorMapFloatOOBfill) {
  const int operand = int(reinterpret_cast<uint64_t>(address) >> 40) - 1;
  std::memset(map, 0, sizeof *map);
  std::snprintf(reinterpret_cast<char*>(map), 8, "tensor%d", operand);
  if (rank != 3) return CUDA_ERROR_INVALID_VALUE;
  std::printf(R"({"operand": %d, "shape": [%lu, %lu, %lu], "box": [%u, %u, %u], "swizzle": %d})"
              "\n",
              operand, sizes[2], sizes[1], sizes[0], box[2], box[1], box[0], swizzle ? 16 << swizzle : 0);
  return CUDA_SUCCESS;
}

int main(int, char** argv) {
  const int m = std::atoi(argv[1]), n = std::atoi(argv[2]), k = std::atoi(argv[3]);
  Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {m, n, k, 1};
  arguments.mainloop = {stand_in(0), cutlass::make_cute_packed_stride(Kernel::StrideA{}, {m, k, 1}),
                        stand_in(1), cutlass::make_cute_packed_stride(Kernel::StrideB{}, {n, k, 1})};
  arguments.epilogue.ptr_D = stand_in(2);
  arguments.epilogue.dD = cutlass::make_cute_packed_stride(Kernel::StrideD{}, {m, n, 1});
  // So few SMs that each persistent block loops over several tiles.
  arguments.hw_info.sm_count = 4;
  arguments.hw_info.max_active_clusters = 4 / (CLUSTER_M * CLUSTER_N);
  if (!Kernel::can_implement(arguments)) return 1;

  const Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);
  const dim3 grid = Kernel::get_grid_shape(params);
  std::printf(R"({"grid": [%u, %u, %u], "threads": %u, "shared_bytes": %d, "params": ")", grid.x, grid.y,
              grid.z, Kernel::get_block_shape().x, int(Kernel::SharedStorageSize));
  for (size_t i = 0; i < sizeof params; ++i)
    std::printf("%02x", reinterpret_cast<const uint8_t*>(&params)[i]);
  std::puts("\"}");
}
