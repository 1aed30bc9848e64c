// host_gemv: int8 activations against panels of GGUF blocks. A lane is a column of the output, so no sum ever
// crosses lanes. The format's header, from formats/, comes before this one.
//
// A panel is one vector wide, and has a record for each block along K. With few rows, a tile decodes the
// records as it goes. With many, a K iteration is decoded once, and the tile does nothing but multiply.
#pragma once

#include "formats/record.h"
#include "quantise.h"
#include "walk.h"

enum {
  RECORD_BYTES = LANES * BLOCK_BYTES,
  SPANS = BLOCK_WEIGHTS / SPAN,
  SPANS_IN_GROUP = GROUP / SPAN,
  RUN_WORDS = SPAN / 4 / RUNS_IN_A_WORD
};
_Static_assert(TILE_K % BLOCK_WEIGHTS == 0, "a tile is whole blocks deep");
_Static_assert(SPANS_IN_GROUP == 1 || (SPANS_IN_GROUP == 2 && !HAS_BIAS),
               "the quantiser keeps no other sums");

_Static_assert(!RESIDUALS || (SPANS_IN_GROUP == 1 && !HAS_BIAS), "nor does it for residuals");

typedef int Word __attribute__((aligned(1), may_alias));

// One span of a panel.
typedef struct {
  Words codes[RUNS_IN_A_WORD][RUN_WORDS];
  Floats scale_and_bias[1 + HAS_BIAS];
} Decoded;

INLINE i64 panel_bytes(i64 depth) { return depth / BLOCK_WEIGHTS * RECORD_BYTES; }

INLINE void decode(const char* record, Decoded* spans) {
  EACH(span, SPANS) {
    EACH(w, RUN_WORDS) EACH(run, RUNS_IN_A_WORD) spans[span].codes[run][w] = codes_of(record, span, run, w);
    const Scaling scaling = scaling_of(record, span);
    spans[span].scale_and_bias[HAS_BIAS] = scaling.bias;
    spans[span].scale_and_bias[0] = scaling.scale;
  }
}

INLINE Panels stage_weights(const Arguments* x, const Box* stage, i64 thread) {
  const Panels stored = stored_panels(x, stage);
  if (!MANY_ROWS) return stored;
  Decoded* spans = (Decoded*)own_scratch(x, thread);
  const i64 blocks = stage->depth / BLOCK_WEIGHTS, panels = ceil_div(stage->cols, LANES);
  for (i64 first = 0; first < panels; first += VECTORS)
    for (i64 block = 0; block < blocks; ++block)
      for (i64 panel = first; panel < smaller(first + VECTORS, panels); ++panel)
        decode(stored.start + panel * stored.stride + block * RECORD_BYTES,
               spans + (panel * blocks + block) * SPANS);
  return (Panels){(const char*)spans, blocks * SPANS * sizeof(Decoded)};
}

// `from` is a record, or else the span itself.
INLINE Words codes_at(const char* from, i64 span, int run, int word) {
  return MANY_ROWS ? ((const Decoded*)from)->codes[run][word] : codes_of(from, span, run, word);
}
INLINE Scaling scaling_at(const char* from, i64 span) {
  const Floats* decoded = ((const Decoded*)from)->scale_and_bias;
  return MANY_ROWS ? (Scaling){decoded[0], decoded[HAS_BIAS]} : scaling_of(from, span);
}

// Without VNNI, small codes let this many stored words add up in 16 bits, which saves a third of the work.
#if defined(ISA_AVX512)
enum { WORDS_IN_16_BITS = 0 };
INLINE Words add_pairs(Words pairs, Words weights, Words a) { return pairs; }
INLINE Words add_halves(Words pairs) { return pairs; }
#else
enum {
  WORDS_IN_16_BITS = MOST_CODE > 63 ? 0
                                    : (MOST_CODE < 16   ? 8
                                       : MOST_CODE < 32 ? 4
                                                        : 2) /
                                          RUNS_IN_A_WORD
};
#endif
enum { CHUNK = WORDS_IN_16_BITS ? WORDS_IN_16_BITS : RUN_WORDS };
_Static_assert(WORDS_IN_16_BITS * RUNS_IN_A_WORD * 2 * 127 * MOST_CODE < 1 << 15, "the sums fit");

// Codes are decoded once for all rows.
INLINE void add_dots(int rows, const Rows* a, const char* const b[VECTORS], i64 span, int first,
                     Words dots[TILE_M][VECTORS]) {
  EACH(w, CHUNK) EACH(run, RUNS_IN_A_WORD) {
    Words codes[VECTORS];
    EACH(v, VECTORS) codes[v] = codes_at(b[v], span, run, first + w);
    EACH(r, rows) {
      const Words values = (Words){0} + ((const Word*)row_of(a, r))[run * RUN_WORDS + first + w];
      EACH(v, VECTORS) {
        dots[r][v] = WORDS_IN_16_BITS ? add_pairs(dots[r][v], codes[v], values)
                                      : dot_bytes(dots[r][v], codes[v], values);
      }
    }
    IN_ORDER();
  }
}

INLINE void add_all_dots(int rows, const Rows* a, const char* const b[VECTORS], i64 span,
                         Words dots[TILE_M][VECTORS]) {
  if (!WORDS_IN_16_BITS) return add_dots(rows, a, b, span, 0, dots);
  EACH(chunk, RUN_WORDS / CHUNK) {
    Words pairs[TILE_M][VECTORS];
    EACH(r, rows) EACH(v, VECTORS) pairs[r][v] = (Words){0};
    add_dots(rows, a, b, span, chunk * CHUNK, pairs);
    EACH(r, rows) EACH(v, VECTORS) dots[r][v] += add_halves(pairs[r][v]);
  }
}

// A span's dots start at what cancels CODE_OFFSET.
INLINE Words first_dots(const GroupSums* a_sums, i64 span) {
#if defined(ISA_AVX2)
  // One multiply of `part` and `whole`, with no branch and no move from a scalar register.
  const int of_part = SPANS_IN_GROUP == 1 ? 0 : span % 2 ? -1 : 1, of_whole = of_part != 1;
  const int factors = (-CODE_OFFSET * of_part & 0xffff) - CODE_OFFSET * of_whole * 0x10000;
  if (CODE_OFFSET != 0) return BINARY("vpmaddwd", (Words){0} + *(const Word*)a_sums, (Words){0} + factors);
#endif
  const GroupSums own = *a_sums;
  const int sum = SPANS_IN_GROUP == 1 ? own.whole : span % 2 ? own.whole - own.part : own.part;
  return (Words){0} + -CODE_OFFSET * sum;
}

// `group` is that of the first row's activations, and each next row's is `groups` further.
INLINE void add_span(const Arguments* x, int rows, const Rows* a, i64 group, i64 groups,
                     const char* const b[VECTORS], i64 span, Floats (*sums)[VECTORS]) {
  const GroupSums* a_sums = (const GroupSums*)x->a_sums + group;
  Words dots[TILE_M][VECTORS];
  EACH(r, rows) EACH(v, VECTORS) dots[r][v] = first_dots(a_sums + r * groups, span);
  add_all_dots(rows, a, b, span, dots);
  if (RESIDUALS) {
    const Rows residuals = rows_from(x->a_residuals + group * GROUP, x->k, rows);
    EACH(r, rows) EACH(v, VECTORS) dots[r][v] = dots[r][v] * 128 - CODE_OFFSET * a_sums[r * groups].part;
    add_all_dots(rows, &residuals, b, span, dots);
  }

  Scaling scalings[VECTORS];
  EACH(v, VECTORS) scalings[v] = scaling_at(b[v], span);
  EACH(r, rows) {
    const float a_scale = x->a_scales[group + r * groups] * (RESIDUALS ? 0x1p-7f : 1);
    const float a_sum = a_sums[r * groups].scaled;
    EACH(v, VECTORS) {
      const Floats sum = sums[r][v] + as_floats(dots[r][v]) * (scalings[v].scale * a_scale);
      sums[r][v] = HAS_BIAS ? sum + scalings[v].bias * a_sum : sum;
    }
  }
}

INLINE void move_on(const char* b[VECTORS], int bytes) {
  EACH(v, VECTORS) {
    b[v] += bytes;
    OPAQUE(b[v]);
  }
}

// Whether a span's prefetches follow its loads. One row of small codes is faster so with AVX2.
enum { PREFETCH_LAST = WORDS_IN_16_BITS != 0 };

// The registers are for the integer sums. The f32 sums change once in a span, and wait in L1.
INLINE void multiply(const Arguments* x, const Box* tile, int rows, Panels panels, Ahead ahead,
                     Floats sums[TILE_M][VECTORS]) {
  _Alignas(LINE_BYTES) Floats in_memory[TILE_M][VECTORS];
  Floats(*waiting)[VECTORS] = in_memory;
  OPAQUE(waiting);
  EACH(r, rows) EACH(v, VECTORS) waiting[r][v] = sums[r][v];
  Rows a = rows_from(x->a_values + tile->row * x->k + tile->k, x->k, rows);
  const char* b[VECTORS];
  EACH(v, VECTORS) b[v] = panel_of(panels, tile, v);

  const i64 groups = x->k / GROUP;
  i64 group = tile->row * groups + tile->k / GROUP;
  // GCC may ignore an unroll pragma on a loop that holds another, so the copies come from an inner one.
  const i64 end = group + tile->depth / GROUP;
  UNROLLED(1)
  while (group < end) EACH(copy, UNROLL) {
      if (group == end) break;
      UNROLLED(1)
      for (i64 span = 0; span < SPANS; ++span) {
        if (!PREFETCH_LAST) prefetch_ahead(&ahead, VECTORS, RECORD_BYTES / SPANS);
        add_span(x, rows, &a, group + span / SPANS_IN_GROUP, groups, b, span, waiting);
        if (PREFETCH_LAST) prefetch_ahead(&ahead, VECTORS, RECORD_BYTES / SPANS);
        advance(&a, rows, SPAN);
        if (MANY_ROWS) move_on(b, sizeof(Decoded));
      }
      group += BLOCK_WEIGHTS / GROUP;
      if (!MANY_ROWS) move_on(b, RECORD_BYTES);
    }
  EACH(r, rows) EACH(v, VECTORS) sums[r][v] = waiting[r][v];
}
