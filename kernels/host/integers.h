// The integer primitives of each instruction set. A dot product adds, to each lane, the four products of that
// lane's bytes. Activations are never -128.
//
//   dot_bytes    weights are unsigned where BYTE_OFFSET is 128, and else signed
//   add_pairs    not with VNNI: weights are from 0 to 127, and each half of a lane gets two of the products
//   add_halves   not with VNNI: the two halves of each lane
//   widen_bytes  LANES unsigned bytes, one to a lane
//   look_up      x86 only: each byte, from 0 to 15, replaced by that entry of a table in every 16 bytes
//
// They are assembly because <immintrin.h> doubles the time of a build, and GCC copies a dot's accumulator.
#pragma once

#include "vector.h"

typedef signed char Bytes __attribute__((vector_size(4 * LANES)));
typedef short Shorts __attribute__((vector_size(4 * LANES)));

#if defined(ISA_AVX512) || defined(ISA_AVX2)
#define BINARY(instruction, a, b)                                       \
  ({                                                                    \
    Words result;                                                       \
    __asm__(instruction " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b)); \
    result;                                                             \
  })

INLINE Words widen_bytes(const char* bytes) { return WIDENED("vpmovzxbd", Words, bytes, 1); }
INLINE Words look_up(Bytes table, Words bytes) { return BINARY("vpshufb", table, bytes); }
#else
INLINE Words widen_bytes(const char* bytes) {
  Words lanes;
  EACH(i, LANES) lanes[i] = (unsigned char)bytes[i];
  return lanes;
}
#endif

#if defined(ISA_AVX512)
enum { BYTE_OFFSET = 128 };

INLINE Words dot_bytes(Words sums, Words weights, Words a) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(a));
  return sums;
}

#elif defined(ISA_AVX2)
enum { BYTE_OFFSET = 0 };

// The compiler sees the addition, so that it drops one to zero, but may not reorder it with the others.
INLINE Words add_pairs(Words pairs, Words weights, Words a) {
  pairs = (Words)((Shorts)pairs + (Shorts)BINARY("vpmaddubsw", weights, a));
  __asm__("" : "+x"(pairs));
  return pairs;
}
INLINE Words add_halves(Words pairs) { return BINARY("vpmaddwd", pairs, (Shorts){0} + 1); }

// A pair of products saturates at 16 bits, which 2 * 255 * 127 would pass and 2 * 128 * 127 does not.
// So the sign moves to the activation. It cannot move the other way: a weight may be -128.
INLINE Words dot_bytes(Words sums, Words weights, Words a) {
  const Words sizes = BINARY("vpsignb", weights, weights), signed_a = BINARY("vpsignb", a, weights);
  __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(add_halves(BINARY("vpmaddubsw", sizes, signed_a))));
  return sums;
}

#else
enum { BYTE_OFFSET = 0 };

typedef unsigned short UnsignedShorts __attribute__((vector_size(4 * LANES)));

INLINE Shorts low_bytes(Words bytes) { return (Shorts)((UnsignedShorts)bytes << 8) >> 8; }
INLINE Shorts high_bytes(Words bytes) { return (Shorts)bytes >> 8; }

INLINE Words add_pairs(Words pairs, Words weights, Words a) {
  return (Words)((Shorts)pairs + low_bytes(weights) * low_bytes(a) + high_bytes(weights) * high_bytes(a));
}
INLINE Words add_halves(Words pairs) { return ((Words)((UnsignedWords)pairs << 16) >> 16) + (pairs >> 16); }
INLINE Words dot_bytes(Words sums, Words weights, Words a) {
  return sums + add_halves(add_pairs((Words){0}, weights, a));
}
#endif
