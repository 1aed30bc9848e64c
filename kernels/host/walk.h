// How a block walks its part of the output, and what becomes of a tile's sums. Both kernels share it.
//
// Only the register tile, the unrolling, the prefetch distance and the steps are compiled in. The levels
// above the tile are arguments, in elements, so that one binary serves every cache blocking.
#pragma once

#include "vector.h"

enum { VECTORS = TILE_N / LANES, PANELS = TILE_N / PANEL_N };  // across a tile
_Static_assert(TILE_N % LANES == 0, "a tile is a whole number of vectors wide");
_Static_assert(TILE_M <= 16, "run_tile has a case for each count of rows");

// One K step of a box of the output. `row` counts through all batches.
typedef struct {
  i64 batch, row, col, k;
  i64 rows, cols, depth;
  int first, last;  // K step of this slice
  float* out;       // of row 0 and column 0, in this slice's plane
} Box;

// The weights of one K step: where the first tile's start, and the bytes from there to the next tile's.
typedef struct {
  const char* start;
  i64 stride;
} Panels;

// The tiles that share a panel also share the prefetching of a later one, so that memory is never idle.
// One core draws far more from memory in several streams than in one, so a lone panel is cut into runs.
enum { RUNS = PANELS == 1 ? 8 : 1 };
typedef struct {
  const char* next;  // in the first run
  i64 pace;          // bytes to move on for each cache line of weights that the tile uses
  i64 apart;         // bytes from one stream to the next
} Ahead;

INLINE void prefetch_lines(Ahead* ahead, int lines) {
  if (PREFETCH == 0) return;
  const int turns = ceil_div(lines, RUNS);
  EACH(turn, turns) {
    EACH(stream, PANELS * RUNS) __builtin_prefetch(ahead->next + stream * ahead->apart);
    ahead->next += ceil_div(ahead->pace * lines, turns * RUNS);
    OPAQUE(ahead->next);
  }
}

// Each kernel defines these three.
INLINE i64 panel_bytes(i64 depth);
INLINE Panels stage_weights(const Arguments* x, const Box* stage, i64 thread);
INLINE void multiply(const Arguments* x, const Box* tile, int rows, const char* panel, Ahead ahead,
                     Floats sums[TILE_M][VECTORS]);

INLINE Panels packed_weights(const Arguments* x, const Box* stage) {
  const i64 panel = stage->batch * ceil_div(x->n, PANEL_N) + stage->col / PANEL_N;
  return (Panels){x->b + panel * x->panel_stride + panel_bytes(stage->k), PANELS * x->panel_stride};
}

static __attribute__((noinline)) void store_ragged(const Arguments* x, const Box* tile, const float* sums) {
  for (i64 r = 0; r < tile->rows; ++r) {
    const i64 row = tile->row + r;
    float* out = tile->out + row * x->n + tile->col;
    for (i64 j = 0; j < tile->cols; ++j) {
      const float c = tile->first ? sums[r * TILE_N + j] : sums[r * TILE_N + j] + out[j];
      out[j] = FUSED && tile->last ? apply_steps(x, c, row - tile->batch * x->m, row, tile->col + j) : c;
    }
  }
}

// The steps are scalar code. Left as a loop, this becomes single vector instructions where they exist.
INLINE Floats apply_to_lanes(const Arguments* x, Floats sums, i64 row_in_batch, i64 row, i64 col) {
  float lanes[LANES];
  *(Floats*)lanes = sums;
  UNROLLED(1)
  for (int i = 0; i < LANES; ++i) lanes[i] = apply_steps(x, lanes[i], row_in_batch, row, col + i);
  return *(Floats*)lanes;
}

// `rows` is a constant. Between K steps the sums wait in the output.
INLINE void run_rows(const Arguments* x, const Box* tile, const int rows, const char* panel, Ahead ahead) {
  const i64 n = x->n;
  float* out = tile->out + tile->row * n + tile->col;
  Floats sums[TILE_M][VECTORS];
  EACH(r, rows) {
    EACH(v, VECTORS) sums[r][v] = (Floats){0};
    EACH(line, (int)ceil_div(4 * TILE_N, LINE_BYTES)) {
      __builtin_prefetch((char*)(out + r * n + TILE_N) - 1 - line * LINE_BYTES, 1);
    }
  }
  multiply(x, tile, rows, panel, ahead, sums);

  if (tile->cols < TILE_N) {
    Floats spilled[TILE_M][VECTORS];
    EACH(r, rows) EACH(v, VECTORS) spilled[r][v] = sums[r][v];
    store_ragged(x, tile, (const float*)spilled);
    return;
  }
  if (!tile->first) EACH(r, rows) EACH(v, VECTORS) sums[r][v] += ((Floats*)(out + r * n))[v];
  if (FUSED && tile->last) {
    const i64 row = tile->row, row_in_batch = row - tile->batch * x->m, col = tile->col;
    EACH(r, rows) EACH(v, VECTORS) {
      ((Floats*)(out + r * n))[v] = apply_to_lanes(x, sums[r][v], row_in_batch + r, row + r, col + v * LANES);
    }
  } else {
    EACH(r, rows) EACH(v, VECTORS)((Floats*)(out + r * n))[v] = sums[r][v];
  }
}

// A tile at the lower edge gets code for just its rows, so nothing is read or multiplied beyond them.
static __attribute__((noinline)) void run_tile(const Arguments* x, const Box* tile, const char* panel,
                                               Ahead ahead) {
#define CASE(count) \
  if ((count) <= TILE_M && tile->rows == (count)) return run_rows(x, tile, count, panel, ahead);
#define FOUR_CASES(most) CASE(most) CASE(most - 1) CASE(most - 2) CASE(most - 3)
  FOUR_CASES(16) FOUR_CASES(12) FOUR_CASES(8) FOUR_CASES(4)
}

// Partitions go row by row. In a partition, tiles go column by column, so that a panel is reused from L1.
static void run_stage(const Arguments* x, const Box* stage, Panels panels) {
  const i64 bytes = panel_bytes(stage->depth);
  // What is used next lies further down the same panel if the stage is one tile wide, else in the next
  // panel.
  const i64 lead = PREFETCH * (stage->cols <= TILE_N ? bytes : panels.stride);
  Box tile = *stage;
  for (i64 top = 0; top < stage->rows; top += x->partition_m) {
    const i64 bottom = smaller(top + x->partition_m, stage->rows);
    // Rows are shared out evenly, as 16 into 6, 5 and 5: a low tile has too few sums to hide their latency.
    const i64 tiles = ceil_div(bottom - top, TILE_M), least = (bottom - top) / tiles;
    const i64 taller = (bottom - top) % tiles, pace = ceil_div(LINE_BYTES, tiles);
    for (i64 j = 0; j < stage->cols; j += TILE_N) {
      const char* panel = panels.start + j / TILE_N * panels.stride;
      Ahead ahead = {panel + lead, pace, RUNS > 1 ? bytes / RUNS : x->panel_stride};
      tile.col = stage->col + j;
      tile.cols = smaller(TILE_N, stage->cols - j);
      tile.row = stage->row + top;
      for (i64 i = 0; i < tiles; ++i, tile.row += tile.rows) {
        tile.rows = least + (i < taller);
        run_tile(x, &tile, panel, ahead);
        ahead.next += bytes * pace / (LINE_BYTES * RUNS);
      }
    }
  }
}

// Slices share out whole K steps. One that gets none still writes its zeros.
static void run_slice(const Arguments* x, Box* stage, i64 slice, i64 thread) {
  const i64 steps = ceil_div(x->k, x->stage_k);
  const i64 end = smaller(steps * (slice + 1) / x->slices * x->stage_k, x->k);
  stage->k = steps * slice / x->slices * x->stage_k;
  stage->out = x->sums + slice * x->batch * x->m * x->n;
  stage->first = 1;
  do {
    stage->depth = smaller(x->stage_k, end - stage->k);
    stage->last = stage->k + stage->depth == end;
    run_stage(x, stage, stage_weights(x, stage, thread));
    stage->k += stage->depth;
    stage->first = 0;
  } while (!stage->last);
}

// Blocks are numbered as `TileMap` says: by output tile in bands, then by group of batches, then by slice.
void tilesweep_multiply(const Arguments* x, i64 block, i64 thread) {
  const i64 down = ceil_div(x->m, x->block_m), across = ceil_div(x->n, x->block_n);
  const i64 groups = ceil_div(x->batch, x->block_batches);
  const i64 number = block % (down * across), group = block / (down * across) % groups;
  const i64 band = number / (down * x->band) * x->band, width = smaller(x->band, across - band);
  const i64 top = (number - band * down) / width * x->block_m;
  const i64 left = (band + (number - band * down) % width) * x->block_n;

  const i64 batches_end = smaller((group + 1) * x->block_batches, x->batch);
  for (i64 batch = group * x->block_batches; batch < batches_end; ++batch)
    for (i64 i = top; i < smaller(top + x->block_m, x->m); i += x->stage_m)
      for (i64 j = left; j < smaller(left + x->block_n, x->n); j += x->stage_n) {
        Box stage = {.batch = batch, .row = batch * x->m + i, .col = j};
        stage.rows = smaller(x->stage_m, x->m - i);
        stage.cols = smaller(x->stage_n, x->n - j);
        run_slice(x, &stage, block / (down * across * groups), thread);
      }
}

// After split-K: a block adds up the slices of one row, in order, and applies the steps to the whole sum.
void tilesweep_finish(const Arguments* x, i64 row, i64 thread) {
  const i64 n = x->n, row_in_batch = row % x->m;
  float* out = x->out + row * n;
  for (i64 slice = 0; slice < x->slices; ++slice) {
    const float* sums = x->sums + (slice * x->batch * x->m + row) * n;
    for (i64 j = 0; j < n; ++j) out[j] = slice ? out[j] + sums[j] : sums[j];
  }
  for (i64 j = 0; j < n; ++j) out[j] = apply_steps(x, out[j], row_in_batch, row, j);
}
