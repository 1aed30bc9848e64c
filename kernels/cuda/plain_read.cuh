// Reads memory and does nothing with it: the time that no kernel which streams as many bytes can beat.
#pragma once

namespace tilesweep {

// `count` is in 16-byte vectors. All of a thread's loads are in flight together.
template <int kThreads, int kLoads>
__global__ void __launch_bounds__(kThreads)
    plain_read(const uint4* __restrict__ data, long long count, unsigned* sink) {
  const long long first = 1LL * blockIdx.x * (kThreads * kLoads) + threadIdx.x;
  uint4 loaded[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) loaded[i] = data[min(first + i * kThreads, count - 1)];

  unsigned folded = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) folded ^= loaded[i].x ^ loaded[i].y ^ loaded[i].z ^ loaded[i].w;
  // Almost never true, but the compiler cannot know that, so it keeps the loads.
  if (folded == 0x9e3779b9u) atomicAdd(sink, 1u);
}

}  // namespace tilesweep
