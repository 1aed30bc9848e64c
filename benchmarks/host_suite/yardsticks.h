// What no kernel can beat: reading every byte once, and multiplying with no memory at all.

typedef long long i64;
typedef int Words __attribute__((vector_size(4 * LANES)));

typedef struct {
  const char* bytes;
  int* sink;  // a cache line for each thread
  i64 size, block_size;
} Arguments;

// A block's bytes are read as STREAMS equal runs, side by side. `block_size` is a multiple of 64 * STREAMS.
void plain_read(const Arguments* x, i64 block, i64 thread) {
  const i64 start = block * x->block_size, left = x->size - start;
  const i64 run = (left < x->block_size ? left : x->block_size) / STREAMS / 64 * 64;
  Words seen = {0};
  for (i64 offset = 0; offset < run; offset += 64)
    for (int stream = 0; stream < STREAMS; ++stream) {
      const char* line = x->bytes + start + stream * run + offset;
      if (PREFETCH_BYTES) __builtin_prefetch(line + PREFETCH_BYTES);
      for (int v = 0; v < 16 / LANES; ++v) seen |= ((const Words*)line)[v];
    }
  for (int i = 0; i < LANES; ++i) x->sink[16 * thread] |= seen[i];
}

typedef float Floats __attribute__((vector_size(4 * LANES)));
enum { CHAINS = 12 };  // more than are needed to hide the latency of a multiply-add

// Sizes count floating-point operations here.
void only_multiply(const Arguments* x, i64 block, i64 thread) {
  const Floats half = (Floats){0} + 0.5f * (block >= 0);
  Floats sums[CHAINS];
  for (int i = 0; i < CHAINS; ++i) sums[i] = half + (float)(i + 1);
  for (i64 left = x->block_size / (2 * LANES * CHAINS); left > 0; --left)
    for (int i = 0; i < CHAINS; ++i) sums[i] = sums[i] * half + half;
  for (int i = 0; i < CHAINS; ++i) x->sink[16 * thread] |= (int)sums[i][thread % LANES];
}
