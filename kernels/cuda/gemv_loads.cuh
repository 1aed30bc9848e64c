// GEMV's loads. They give raw words: unpacking a value where it is loaded would wait for it there.
#pragma once

#include "memory.cuh"

namespace tilesweep {

// How a load meets the end of K. Whole steps need no guard.
enum class Guard { kNone, kBranch, kPredicate };

template <int kBytes>
using Words = Vec<u32, ceil_div(kBytes, 4)>;

// Zeros if guarded and not `inside`. With kOnce the bytes are the first to be evicted, so that a stream of
// weights does not push the activations out of the caches.
template <Guard kGuard, int kBytes, bool kOnce = false>
TS_DEVICE Words<kBytes> load_words(const void* from, bool inside) {
  Words<kBytes> words = {};
  u32* const w = words.at;
#define TS_GUARDED(load, flag, ...)                                         \
  if constexpr (kGuard == Guard::kPredicate) {                              \
    asm volatile("{.reg .pred p; setp.ne.u32 p, " flag ", 0; @p " load ";}" \
                 : __VA_ARGS__                                              \
                 : "l"(from), "r"(u32(inside)));                            \
  } else if (kGuard == Guard::kNone || inside) {                            \
    asm volatile(load ";" : __VA_ARGS__ : "l"(from));                       \
  }
#define TS_LOAD(operands, ...)                           \
  if constexpr (kOnce) {                                 \
    TS_GUARDED("ld.global.cs.nc." operands, __VA_ARGS__) \
  } else {                                               \
    TS_GUARDED("ld.global.nc." operands, __VA_ARGS__)    \
  }
  if constexpr (kBytes == 16) {
    TS_LOAD("v4.u32 {%0, %1, %2, %3}, [%4]", "%5", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]))
  } else if constexpr (kBytes == 8) {
    TS_LOAD("v2.u32 {%0, %1}, [%2]", "%3", "+r"(w[0]), "+r"(w[1]))
  } else if constexpr (kBytes == 4) {
    TS_LOAD("u32 %0, [%1]", "%2", "+r"(w[0]))
  } else if constexpr (kBytes == 2) {
    TS_LOAD("u16 %0, [%1]", "%2", "+r"(w[0]))
  } else {
    static_assert(kBytes == 1, "one load is 1, 2, 4, 8 or 16 bytes");
    TS_LOAD("u8 %0, [%1]", "%2", "+r"(w[0]))
  }
#undef TS_LOAD
#undef TS_GUARDED
  return words;
}

// Element i of the f32, f16 or bf16 values that the words hold.
template <class T, int N>
TS_DEVICE f32 element(const Vec<u32, N>& words, int i) {
  if constexpr (kSame<T, f32>) {
    return __uint_as_float(words.at[i]);
  } else if constexpr (kSame<T, bf16>) {
    return __uint_as_float(i % 2 ? words.at[i / 2] & 0xffff0000 : words.at[i / 2] << 16);
  } else {
    return half_of(words.at[i / 2], i % 2);
  }
}

}  // namespace tilesweep
