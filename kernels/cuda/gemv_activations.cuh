// How activations reach a GEMV lane: through L1, or through a tile in shared memory. A source has:
//   kBytes                            of shared memory for one K step;
//   stage(tile, k)                    all threads fill a tile from K index k;
//   load(tile, i, k, more, inside)    what this lane multiplies in its row i, `more` indices into step k.
#pragma once

#include "gemv_loads.cuh"
#include "gemv_worker.cuh"
#include "quantise.cuh"

namespace tilesweep {

// A (batch, m, k / kPer) array. Rows past the last repeat the last, and their sums are dropped.
template <class C, class Element, int kPer = 1>
struct ActivationPlane {
  using T = typename C::Tiles;
  static constexpr int kCount = ceil_div(C::kSpan, kPer), kWidth = T::kStageK / kPer;
  static constexpr int kLoadBytes = kCount * sizeof(Element);
  static constexpr int kBytes = C::kShared ? ceil_div(T::kStageM * kWidth * sizeof(Element), 16) * 16 : 0;
  static_assert(T::Tile::k % kPer == 0, "a tile is whole groups");
  using Loaded = Words<kLoadBytes>;

  const GemvWorker<C> worker;
  const Element* first_row;
  int pitch, last_row, k_end;

  TS_DEVICE ActivationPlane(const Element* plane, const Shape& shape, const Work& work)
      : pitch(u32(shape.k) / kPer), last_row(shape.m - 1 - work.row), k_end(work.k_end) {
    first_row = plane + (i64(work.batch) * shape.m + work.row) * pitch;
  }

  TS_DEVICE i64 offset(int row) const { return row == 0 ? 0 : i64(min(row, last_row)) * pitch; }

  TS_DEVICE void stage(u8* tile, u32 k) const {
#pragma unroll 4
    for (u32 at = threadIdx.x * kCount; at < T::kStageM * kWidth; at += C::kThreads * kCount) {
      const u32 col = k / kPer + at % kWidth;
      store_vec(
          reinterpret_cast<Element*>(tile) + at,
          load_or_zero<C::kPredicate, kCount>(first_row + offset(at / kWidth) + col, col * kPer < k_end));
    }
  }

  template <Guard kGuard>
  TS_DEVICE Loaded load(const u8* tile, int i, u32 k, int more, bool inside) const {
    const u32 mine = u32(worker.k()) / kPer;
    if constexpr (C::kShared) {
      const Element* from =
          reinterpret_cast<const Element*>(tile) + worker.row(i) * kWidth + mine + more / kPer;
      if constexpr (kLoadBytes == 2) {
        return {from->bits};
      } else {
        return *reinterpret_cast<const Loaded*>(from);
      }
    } else {
      const Element* in_first_row = settled(first_row + (k / kPer + mine));
      return load_words<kGuard, kLoadBytes>(settled(in_first_row + offset(worker.row(i))) + more / kPer,
                                            inside);
    }
  }
};

template <class C>
using DenseActivations = ActivationPlane<C, typename C::In>;

struct Int8Pointers {
  const i8* values;
  const f32* scales;
};

// What `quantise_kernel` wrote.
template <class C>
struct Int8Activations {
  using Values = ActivationPlane<C, i8>;
  using Scales = ActivationPlane<C, f32, kGroup>;
  static constexpr int kBytes = Values::kBytes + Scales::kBytes;
  static_assert(kGroup % C::kSpan == 0, "a load lies within one group");

  struct Loaded {
    typename Values::Loaded values;
    f32 scale;
  };

  const Values values;
  const Scales scales;

  TS_DEVICE Int8Activations(Int8Pointers from, const Shape& shape, const Work& work)
      : values(from.values, shape, work), scales(from.scales, shape, work) {}

  TS_DEVICE void stage(u8* tile, u32 k) const {
    values.stage(tile, k);
    scales.stage(tile + Values::kBytes, k);
  }

  template <Guard kGuard>
  TS_DEVICE Loaded load(const u8* tile, int i, u32 k, int more, bool inside) const {
    return {values.template load<kGuard>(tile, i, k, more, inside),
            element<f32>(scales.template load<kGuard>(tile + Values::kBytes, i, k, more, inside), 0)};
  }
};

}  // namespace tilesweep
