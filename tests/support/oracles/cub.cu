// CUB's block and warp primitives. A block of 128 threads handles one row of 512 values.
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_rank.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

constexpr int kThreads = 128, kItems = 4, kWidth = kThreads * kItems;

template <typename T>
__device__ void load(const T* x, T (&items)[kItems]) {
  using Load = cub::BlockLoad<T, kThreads, kItems, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  __shared__ typename Load::TempStorage storage;
  Load(storage).Load(x + blockIdx.x * kWidth, items);
}

// Loads a row, has `change` work on it with the block-wide `Primitive`, and stores it.
template <typename Primitive, typename T, typename Change>
__device__ void transform_row(const T* x, T* out, Change change) {
  using Store = cub::BlockStore<T, kThreads, kItems, cub::BLOCK_STORE_TRANSPOSE>;
  __shared__ typename Primitive::TempStorage storage;
  __shared__ typename Store::TempStorage store_storage;
  T items[kItems];
  load(x, items);
  Primitive primitive(storage);
  change(primitive, items);
  Store(store_storage).Store(out + blockIdx.x * kWidth, items);
}

template <cub::BlockScanAlgorithm Algorithm, typename T>
__device__ void scan(const T* x, T* out) {
  transform_row<cub::BlockScan<T, kThreads, Algorithm>>(
      x, out, [](auto& scan, auto& items) { scan.InclusiveSum(items, items); });
}

extern "C" __global__ void scan_raking(const int* x, int* out) { scan<cub::BLOCK_SCAN_RAKING>(x, out); }

extern "C" __global__ void scan_warps(const long long* x, long long* out) {
  scan<cub::BLOCK_SCAN_WARP_SCANS>(x, out);
}

extern "C" __global__ void radix_sort(const float* x, float* out) {
  transform_row<cub::BlockRadixSort<float, kThreads, kItems>>(
      x, out, [](auto& sort, auto& keys) { sort.Sort(keys); });
}

extern "C" __global__ void merge_sort(const int* x, int* out) {
  transform_row<cub::BlockMergeSort<int, kThreads, kItems>>(
      x, out, [](auto& sort, auto& keys) { sort.Sort(keys, [](int a, int b) { return a < b; }); });
}

// The rank of each 5-bit key in a stable sort, found with ballots.
extern "C" __global__ void radix_rank(const unsigned* x, int* out) {
  using Rank = cub::BlockRadixRankMatch<kThreads, 5, false>;
  __shared__ Rank::TempStorage storage;
  const int i = blockIdx.x * kThreads + threadIdx.x;
  unsigned keys[] = {x[i]};
  int ranks[1];
  Rank(storage).RankKeys(keys, ranks, cub::BFEDigitExtractor<unsigned>(0, 5));
  out[i] = ranks[0];
}

template <cub::BlockReduceAlgorithm Algorithm, typename T>
__device__ void sum(const T* x, T* out) {
  using Reduce = cub::BlockReduce<T, kThreads, Algorithm>;
  __shared__ typename Reduce::TempStorage storage;
  T items[kItems];
  load(x, items);
  const T total = Reduce(storage).Sum(items);
  if (threadIdx.x == 0) out[blockIdx.x] = total;
}

extern "C" __global__ void sum_redux(const int* x, int* out) {
  sum<cub::BLOCK_REDUCE_WARP_REDUCTIONS>(x, out);
}

extern "C" __global__ void sum_shuffles(const double* x, double* out) {
  sum<cub::BLOCK_REDUCE_WARP_REDUCTIONS>(x, out);
}

extern "C" __global__ void sum_raking(const float* x, float* out) { sum<cub::BLOCK_REDUCE_RAKING>(x, out); }

// Rows of 8, each scanned by a quarter of a warp.
extern "C" __global__ void scan_part_warps(const float* x, float* out) {
  using Scan = cub::WarpScan<float, 8>;
  __shared__ Scan::TempStorage storage[kThreads / 8];
  const int i = blockIdx.x * kThreads + threadIdx.x;
  Scan(storage[threadIdx.x / 8]).InclusiveSum(x[i], out[i]);
}

extern "C" __global__ void histogram(const unsigned char* x, int* counts) {
  using Histogram = cub::BlockHistogram<unsigned char, kThreads, kItems, 256, cub::BLOCK_HISTO_SORT>;
  __shared__ Histogram::TempStorage storage;
  unsigned char items[kItems];
  load(x, items);
  Histogram(storage).Histogram(items, counts);
}
