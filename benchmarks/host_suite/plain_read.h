// The yardstick for a GEMV: read every byte once, and do as little else as keeps the loads alive.

typedef long long i64;
typedef int Words __attribute__((vector_size(4 * LANES)));

typedef struct {
  const char* bytes;
  int* sink;  // a cache line for each thread
  i64 size, block_bytes;
} Arguments;

// A block's bytes are read as STREAMS equal runs, side by side. `block_bytes` is a multiple of 64 * STREAMS.
void plain_read(const Arguments* x, i64 block, i64 thread) {
  const i64 start = block * x->block_bytes, left = x->size - start;
  const i64 run = (left < x->block_bytes ? left : x->block_bytes) / STREAMS / 64 * 64;
  Words seen = {0};
  for (i64 offset = 0; offset < run; offset += 64)
    for (int stream = 0; stream < STREAMS; ++stream) {
      const char* line = x->bytes + start + stream * run + offset;
      if (PREFETCH_BYTES) __builtin_prefetch(line + PREFETCH_BYTES);
      for (int v = 0; v < 16 / LANES; ++v) seen |= ((const Words*)line)[v];
    }
  for (int i = 0; i < LANES; ++i) x->sink[16 * thread] |= seen[i];
}
