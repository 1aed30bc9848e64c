// Asks L2 for a buffer that a later launch will read. No thread waits for the bytes.
#pragma once

#include "types.cuh"

namespace tilesweep {

// The whole grid shares the work. With kKeep, the sectors become the last to be evicted, which needs sm_80.
template <bool kKeep>
TS_DEVICE void request_l2(const u8* data, i64 bytes) {
  constexpr int kSectorBytes = 32;
  const i64 stride = i64(gridDim.x) * blockDim.x * kSectorBytes;
#pragma unroll 1
  for (i64 at = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * kSectorBytes; at < bytes; at += stride) {
    if constexpr (kKeep) {
      asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(data + at));
    } else {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(data + at));
    }
  }
}

}  // namespace tilesweep
