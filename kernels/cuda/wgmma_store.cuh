// From a warp's wgmma sums to the output: directly, or in boxes that TMA stores while the warp moves on.
//
// Of each 64 rows a warp has 16, as fragments 8 columns wide. Lane l has four sums of a fragment: columns
// 2 * (l % 4) and the next, in row l / 4 and then in row l / 4 + 8.
#pragma once

#include "barriers.cuh"
#include "memory.cuh"
#include "sink.cuh"
#include "tma.cuh"

namespace tilesweep {

constexpr int kFragmentM = 16, kFragmentN = 8;

template <class C>
struct WarpSums {
  using T = typename C::Tiles;
  static constexpr int kAcross = T::kWorkerN / kFragmentN, kFragments = T::Partition::m * kAcross;

  f32 at[kFragments * 4];

  // From the warp's corner.
  static TS_DEVICE int row(int fragment) { return fragment / kAcross * T::Tile::m; }
  static TS_DEVICE int col(int fragment) { return fragment % kAcross * kFragmentN; }
  static TS_DEVICE int lane_row(int fragment, int half) {
    return row(fragment) + half * 8 + threadIdx.x % kWarp / 4;
  }
  static TS_DEVICE int lane_col(int fragment) { return col(fragment) + threadIdx.x % 4 * 2; }

  TS_DEVICE Vec<f32, 2> pair(int fragment, int half) const {
    return {at[fragment * 4 + half * 2], at[fragment * 4 + half * 2 + 1]};
  }
};

// In both kinds of store, the row and column of `work` are the warp's corner.
template <class C, class Output>
struct DirectStore {
  using Sums = WarpSums<C>;
  const Output& output;

  TS_DEVICE void write(const Sums& sums, const Work& work) const {
#pragma unroll
    for (int f = 0; f < Sums::kFragments; ++f) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        output.write(sums.pair(f, half), work, work.row + Sums::lane_row(f, half),
                     work.col + Sums::lane_col(f));
      }
    }
  }

  TS_DEVICE void finish() const {}
};

// Both conversions in one instruction.
template <class Out>
TS_DEVICE u32 narrow_pair(Vec<f32, 2> pair) {
  u32 both;
  if constexpr (kSame<Out, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(pair.at[1]), "f"(pair.at[0]));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(pair.at[1]), "f"(pair.at[0]));
  }
  return both;
}

// Two 16-bit fragments side by side. Lane l names the 16 bytes of row l % 16 in fragment l / 16.
template <class Out>
TS_DEVICE void store_two_fragments(u32 address, const Vec<f32, 2> (*pairs)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(narrow_pair<Out>(pairs[0][0])), "r"(narrow_pair<Out>(pairs[0][1])),
               "r"(narrow_pair<Out>(pairs[1][0])), "r"(narrow_pair<Out>(pairs[1][1]))
               : "memory");
}

// Each warp has its own C::kBoxes boxes of 16 rows, which it uses in turn, so warps never wait for each
// other.
template <class C, class Out, class Steps>
struct TmaStore {
  using Sums = WarpSums<C>;
  using Operands = typename Steps::template Operands<2>;
  static constexpr int kRowBytes = C::kBoxRowBytes, kBoxBytes = kFragmentM * kRowBytes;
  static constexpr int kFragmentBytes = kFragmentN * sizeof(Out), kInBox = kRowBytes / kFragmentBytes;
  static_assert(Sums::kAcross % kInBox == 0, "a partition is whole boxes wide");
  static_assert(Sums::kFragments / kInBox % C::kBoxes == 0, "every tile starts in the first box");
  // The steps' operands are loaded this many fragments before their use, into half the spare registers.
  static constexpr int kAhead = C::kSpareRegisters / (4 * ceil_div(sizeof(Operands), 4));

  const Sink<Out, Steps>& output;
  const TensorMap& map;
  const u32 boxes;

  TS_DEVICE void write(const Sums& sums, const Work& work) const {
    Operands operands[Sums::kFragments][2];
    const auto fetch = [&](int f) {
      if (f >= Sums::kFragments) return;
      operands[f][0] = output.steps.fetch(nearest_span(work, f, 0));
      operands[f][1] = output.steps.fetch(nearest_span(work, f, 1));
    };
#pragma unroll
    for (int f = 0; f < kAhead; ++f) fetch(f);

#pragma unroll
    for (int first = 0; first < Sums::kFragments; first += kInBox) {
      Vec<f32, 2> pairs[kInBox][2];
#pragma unroll
      for (int i = 0; i < kInBox; ++i) {
        fetch(first + i + kAhead);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          pairs[i][half] = sums.pair(first + i, half);
          output.steps.apply(pairs[i][half], operands[first + i][half]);
        }
      }

      const u32 box = boxes + first / kInBox % C::kBoxes * kBoxBytes;
      wait_for_stores<C::kBoxes - 1>();
      __syncwarp();  // the lane that sent this box last has seen it leave
      fill(box, pairs);
      show_writes_to_tma();
      __syncwarp();  // every lane's part of the box is there
      const int plane = work.slice * output.shape.batch + work.batch;
      if (elect_one()) store_box(map, {plane, work.row + Sums::row(first), work.col + Sums::col(first)}, box);
    }
  }

  // Shared memory must outlive the stores that read it.
  TS_DEVICE void finish() const { wait_for_stores<0>(); }

  // TMA drops what lies outside the output, so such a lane takes the operands of the nearest place inside.
  // With no guards, the loads can all be in flight together.
  TS_DEVICE Span<2> nearest_span(const Work& work, int fragment, int half) const {
    const int m = output.shape.m, n = output.shape.n & ~1;  // n is even, and now the compiler knows
    const int row = min(work.row + Sums::lane_row(fragment, half), m - 1);
    const int col = min(work.col + Sums::lane_col(fragment), n - 2);
    return {row, col, (i64(work.batch) * m + row) * n + col, n};
  }

  static TS_DEVICE void fill(u32 box, const Vec<f32, 2> (&pairs)[kInBox][2]) {
    const u32 lane = threadIdx.x % kWarp;
    if constexpr (sizeof(Out) == 2 && kInBox > 1) {
#pragma unroll
      for (int i = 0; i < kInBox; i += 2) {
        store_two_fragments<Out>(box + swizzled<kRowBytes>(lane % 16, (i + lane / 16) * 16), pairs + i);
      }
    } else {
      // A 32-bit fragment is two of the swizzle's 16-byte units wide, so pairs of rows would meet in the
      // same banks. One row of each pair takes the fragments in another order.
      constexpr int kSwap = sizeof(Out) == 4 ? kInBox / 2 : 0;
      const bool swaps = lane / 4 & 128 / kRowBytes;
#pragma unroll
      for (int i = 0; i < kInBox * 2; ++i) {
        const int f = i / 2, half = i % 2;
        const auto value = [&](int e) {
          const f32 own = pairs[f][half].at[e], other = pairs[f ^ kSwap][half].at[e];
          return narrow<Out>(swaps ? other : own);
        };
        const u32 byte = (swaps ? f ^ kSwap : f) * kFragmentBytes + lane % 4 * 2 * sizeof(Out);
        void* to = __cvta_shared_to_generic(box + swizzled<kRowBytes>(lane / 4 + half * 8, byte));
        store_vec(static_cast<Out*>(to), Vec<Out, 2>{value(0), value(1)});
      }
    }
  }
};

// Asks L2 for the steps' matrix operands under this warp, so that they arrive during the product.
template <class C, class Out, class Steps>
TS_DEVICE void prefetch_operands(const Sink<Out, Steps>& output, const Work& work) {
  using T = typename C::Tiles;
  constexpr int kRun = 64 / Steps::kOperandBytes;  // elements in what memory fetches at once
  const Shape& shape = output.shape;
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < T::Partition::m; ++i) {
    const int row = work.row + i * T::Tile::m + lane / 2;
#pragma unroll
    for (int first = 0; first < T::kWorkerN; first += 2 * kRun) {
      const int col = work.col + min(first + lane % 2 * kRun, T::kWorkerN - 1);
      if (row >= shape.m || col >= shape.n) continue;
      output.steps.visit_matrices((i64(work.batch) * shape.m + row) * shape.n + col, prefetch_l2);
    }
  }
}

}  // namespace tilesweep
