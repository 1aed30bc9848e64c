// Correct uses of atomics, fences, flags and barriers: each could be mistaken for a race.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>

#include <cuda/atomic>

namespace cg = cooperative_groups;

__device__ int global_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void histogram(const unsigned char* x, int* counts, int size) {
  __shared__ int local[256];
  for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) local[bin] = 0;
  __syncthreads();
  for (int i = global_thread(); i < size; i += gridDim.x * blockDim.x) atomicAdd(&local[x[i]], 1);
  __syncthreads();
  for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) atomicAdd(&counts[bin], local[bin]);
}

// Lanes with the same byte elect one to add for them all.
extern "C" __global__ void histogram_by_match(const unsigned char* x, int* counts, int size) {
  const unsigned present = __ballot_sync(0xffffffff, global_thread() < size);
  if (global_thread() >= size) return;
  const int bin = x[global_thread()];
  const unsigned peers = __match_any_sync(present, bin);
  if (threadIdx.x % 32 == __ffs(peers) - 1) atomicAdd(&counts[bin], __popc(peers));
}

extern "C" __global__ void atomic_kinds(const int* x, int* ints, float* floats, double* sum, __half* halves) {
  const int value = x[global_thread()];
  atomicMin(&ints[0], value);
  atomicMax(&ints[1], value);
  atomicXor(&ints[2], value);
  atomicSub(&ints[3], value);
  atomicInc(reinterpret_cast<unsigned*>(&ints[4]), 99);
  atomicAdd(&floats[0], value);
  atomicAdd(sum, value);
  atomicAdd(&halves[threadIdx.x % 2], __int2half_rn(value));
  // A float maximum, by compare-and-swap.
  int* top = reinterpret_cast<int*>(&floats[1]);
  for (int seen = 0; __int_as_float(seen) < value;) seen = atomicCAS(top, seen, __float_as_int(value));
}

// Appends the positive values in any order, with one atomic for each group of converged lanes.
extern "C" __global__ void compact(const int* x, int* kept, int* count) {
  const int value = x[global_thread()];
  if (value <= 0) return;
  const auto group = cg::coalesced_threads();
  int start = 0;
  if (group.thread_rank() == 0) start = atomicAdd(count, group.size());
  kept[group.shfl(start, 0) + group.thread_rank()] = value;
}

// Split-K's pattern: every block publishes a row, and the last to finish sums the columns.
extern "C" __global__ void last_block(const int* x, int* out, int* partials, unsigned* finished) {
  __shared__ bool is_last;
  partials[global_thread()] = 2 * x[global_thread()];
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(finished, 1) == gridDim.x - 1;
  __syncthreads();
  if (!is_last) return;
  __threadfence();
  int sum = 0;
  for (int row = 0; row < gridDim.x; ++row)
    sum += __ldcg(&partials[(row + 1) * blockDim.x - 1 - threadIdx.x]);
  out[blockDim.x - 1 - threadIdx.x] = sum;
}

// A scan down the columns. Blocks take rows by ticket, so the row that one waits for is under way.
extern "C" __global__ void chained_blocks(const int* x, int* out, int* ready, int* ticket) {
  using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;
  __shared__ int row;
  if (threadIdx.x == 0) {
    row = atomicAdd(ticket, 1);
    while (row > 0 && Flag(ready[row - 1]).load(cuda::memory_order_acquire) == 0) __nanosleep(20);
  }
  __syncthreads();
  const int i = row * blockDim.x + threadIdx.x;
  out[i] = x[i] + (row > 0 ? out[i - blockDim.x] : 0);
  __syncthreads();
  if (threadIdx.x == 0) Flag(ready[row]).store(1, cuda::memory_order_release);
}

// The first warp spins on a volatile flag that the second sets, further on in the program.
extern "C" __global__ void volatile_flag(const int* x, int* out) {
  __shared__ int message[32];
  __shared__ volatile int ready;
  const int lane = threadIdx.x % 32;
  if (threadIdx.x == 0) ready = 0;
  __syncthreads();
  if (threadIdx.x < 32) {
    while (ready == 0) {
    }
    __threadfence_block();
    out[blockIdx.x * 32 + lane] = message[31 - lane];
  } else {
    message[lane] = x[blockIdx.x * 32 + lane];
    __threadfence_block();
    __syncwarp();
    if (lane == 0) ready = 1;
  }
}

// Lanes of one warp contend too, which needs independent thread scheduling.
template <typename Attempt>
__device__ void add_under_lock(const int* x, int* total, int* lock, Attempt attempt) {
  if (threadIdx.x % 8 != 0) return;
  while (!attempt(lock)) {
  }
  __threadfence();
  *total += x[global_thread()];
  __threadfence();
  atomicExch(lock, 0);
}

extern "C" __global__ void spin_lock(const int* x, int* total, int* lock) {
  add_under_lock(x, total, lock, [](int* word) { return atomicCAS(word, 0, 1) == 0; });
}

__device__ __noinline__ bool try_lock(int* lock) { return atomicCAS(lock, 0, 1) == 0; }

// As spin_lock, but the waiting loop spans two functions.
extern "C" __global__ void spin_lock_with_call(const int* x, int* total, int* lock) {
  add_under_lock(x, total, lock, try_lock);
}

// One warp produces and one consumes, through named barriers: 1 says full, and 2 empty.
extern "C" __global__ void named_barriers(const int* x, int* out, int rows) {
  __shared__ int buffer[32];
  const int lane = threadIdx.x % 32;
  for (int row = 0; row < rows; ++row) {
    if (threadIdx.x < 32) {
      if (row > 0) asm volatile("bar.sync 2, 64;" ::: "memory");
      buffer[lane] = x[row * 32 + lane];
      asm volatile("bar.arrive 1, 64;" ::: "memory");
    } else {
      asm volatile("bar.sync 1, 64;" ::: "memory");
      out[row * 32 + lane] = buffer[31 - lane];
      if (row + 1 < rows) asm volatile("bar.arrive 2, 64;" ::: "memory");
    }
  }
}

// Each half of a warp reverses its own 16 values, in its own branch and under its own mask.
extern "C" __global__ void half_warps(const int* x, int* out) {
  __shared__ int values[64];
  const int thread = threadIdx.x;
  if (thread % 32 < 16) {
    values[thread] = x[global_thread()];
    __syncwarp(0x0000ffff);
    out[global_thread()] = values[thread ^ 15];
  } else {
    out[global_thread()] = __shfl_xor_sync(0xffff0000, x[global_thread()], 15);
  }
}

// Neighbouring threads write neighbouring bytes of one word.
extern "C" __global__ void adjacent_bytes(const unsigned char* x, unsigned char* out) {
  __shared__ unsigned char bytes[128];
  const int slot = threadIdx.x % 32 * 4 + threadIdx.x / 32;
  bytes[slot] = x[blockIdx.x * 128 + slot];
  const int odd_count = __syncthreads_count(bytes[slot] & 1);
  out[blockIdx.x * 128 + slot] = bytes[127 - slot] + odd_count;
}

// Reverses each row, with the next one already on its way into the other buffer.
extern "C" __global__ void double_buffer(const int* x, int* out, int rows) {
  __shared__ int buffers[2][64];
  for (int row = -1; row < rows; ++row) {
    if (row + 1 < rows)
      __pipeline_memcpy_async(&buffers[(row + 1) % 2][threadIdx.x], &x[(row + 1) * 64 + threadIdx.x], 4);
    __pipeline_commit();
    if (row < 0) continue;
    __pipeline_wait_prior(1);
    __syncthreads();
    out[row * 64 + threadIdx.x] = buffers[row % 2][63 - threadIdx.x];
    __syncthreads();
  }
}

// Rows of 16, one tile of threads each: the scan of a row minus its maximum.
extern "C" __global__ void tile_groups(const int* x, int* out) {
  const auto tile = cg::tiled_partition<16>(cg::this_thread_block());
  const auto i = cg::this_grid().thread_rank();
  out[i] = cg::inclusive_scan(tile, x[i]) - cg::reduce(tile, x[i], cg::greater<int>());
}

// A tile of several warps, which synchronises through atomics in reserved shared memory.
extern "C" __global__ void wide_tile_sum(const int* x, int* out) {
  const auto tile = cg::tiled_partition<64>(cg::this_thread_block());
  const auto i = cg::this_grid().thread_rank();
  const int sum = cg::reduce(tile, x[i], cg::plus<int>());
  if (tile.thread_rank() == 0) out[i / 64] = sum;
}
