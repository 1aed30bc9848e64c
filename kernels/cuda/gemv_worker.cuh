// Where a GEMV thread stands in its block, and how the lanes of a worker add up their sums.
#pragma once

#include "memory.cuh"
#include "schedule.cuh"

namespace tilesweep {

// Written as `?:`, several of these may become one branch, with a copy of the shuffles on each side.
TS_DEVICE f32 select(bool first, f32 a, f32 b) {
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p;}" : "+f"(a) : "f"(b), "r"(u32(first)));
  return a;
}

// A worker is a group of lanes that share rows and columns and divide K. One load of weights covers
// C::kSpan indices of K in C::kColumns columns of the output.
template <class C>
struct GemvWorker {
  using T = typename C::Tiles;
  static constexpr int kLanes = T::Tile::k / C::kSpan, kWorkers = T::Stage::m * T::Stage::n;
  static constexpr int kLoads = T::kWorkerN / C::kColumns;  // side by side, at one place along K
  static constexpr int kSums = T::kWorkerM * T::kWorkerN;
  static_assert(T::Tile::k % C::kSpan == 0 && T::Tile::n % C::kColumns == 0, "a tile is whole loads");
  static_assert(C::kThreads == kLanes * kWorkers, "one group of lanes for each partition");

  // Neighbouring threads read neighbouring weights: they are lanes if those run along K, else workers.
  static constexpr int kStride = C::kWeightsAlongK ? 1 : kWorkers;
  // Shuffles join this many lanes into a part. The parts meet in shared memory.
  static constexpr int kJoined = kWarp % kStride == 0 ? gcd(kLanes, kWarp / kStride) : 1;
  static constexpr int kParts = kLanes / kJoined;
  static constexpr int kKept = kSums / gcd(kSums, kJoined);  // sums in a lane after the shuffles
  static constexpr int kSharedBytes = kParts == 1 ? 0 : kKept * C::kThreads * sizeof(f32);

  const u32 lane = threadIdx.x / kStride % kLanes;
  const u32 number = kWorkers == 1 ? 0 : C::kWeightsAlongK ? threadIdx.x / kLanes : threadIdx.x % kWorkers;

  // Within the stage.
  TS_DEVICE int k() const { return lane * C::kSpan; }
  TS_DEVICE int row(int i) const { return (T::Stage::m == 1 ? 0 : number / T::Stage::n) * T::kWorkerM + i; }
  TS_DEVICE int col(int load) const {
    const int place = number % T::Stage::n;
    return (C::kWeightsAlongK ? place * kLoads + load : load * T::Stage::n + place) * C::kColumns;
  }

  // `sums` is (row, load, column). Every thread of the block must call this.
  template <class Output>
  TS_DEVICE void write(f32 (&sums)[kSums], f32* meeting, const Output& output, const Work& work) const {
    const u32 first = join<1, kSums>(sums);
    const bool writes = lane < kSums / kKept;  // the other lanes of the first part hold copies
    if constexpr (kParts > 1) {
#pragma unroll
      for (int i = 0; i < kKept; ++i) meeting[i * C::kThreads + threadIdx.x] = sums[i];
      __syncthreads();
    }
    if (!writes) return;
#pragma unroll 8
    for (int part = 1; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < kKept; ++i)
        sums[i] += meeting[i * C::kThreads + threadIdx.x + part * kJoined * kStride];
    }

    constexpr int kRun = gcd(kKept, gcd(C::kColumns, 4));
#pragma unroll
    for (int i = 0; i < kKept; i += kRun) {
      Vec<f32, kRun> run;
#pragma unroll
      for (int j = 0; j < kRun; ++j) run.at[j] = sums[i + j];
      const u32 index = first + i, across = index % T::kWorkerN;
      output.write(run, work, work.row + row(index / T::kWorkerN),
                   work.col + col(across / C::kColumns) + across % C::kColumns);
    }
  }

 private:
  // While the count is even, two lanes each take half of the sums and hand over the other half, so all the
  // rounds together cost about one shuffle a sum. Returns the index of the first sum that this lane keeps.
  template <int kDistance, int kCount>
  TS_DEVICE u32 join(f32 (&sums)[kSums]) const {
    if constexpr (kDistance == kJoined) {
      return 0;
    } else {
      constexpr int kInLastWarp = C::kThreads % kWarp, kLeft = kCount % 2 ? kCount : kCount / 2;
      const bool whole_warp = kInLastWarp == 0 || threadIdx.x < C::kThreads - kInLastWarp;
      const u32 members = whole_warp ? ~0u : (1u << kInLastWarp) - 1;
      const bool upper = kLeft < kCount && (lane & kDistance);
#pragma unroll
      for (int i = 0; i < kLeft; ++i) {
        f32 kept = sums[i], given = sums[i];
        if constexpr (kLeft < kCount) {
          kept = select(upper, sums[i + kLeft], sums[i]);
          given = select(upper, sums[i], sums[i + kLeft]);
        }
        sums[i] = kept + __shfl_xor_sync(members, given, kDistance * kStride);
      }
      return (upper ? kLeft : 0) + join<kDistance * 2, kLeft>(sums);
    }
  }
};

}  // namespace tilesweep
