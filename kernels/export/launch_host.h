// Launching on the pool of threads.
#pragma once

#include "variant.h"

typedef void (*Entry)(const void* arguments, i64 block, i64 thread);

static void run_blocks(Entry entry, i64 blocks, i64 threads, const i64* arguments, i64 words) {
  union {
    Launch launch;
    char room[sizeof(Launch) + MOST_WORDS * sizeof(i64)];
  } one;
  one.launch.entry = entry;
  one.launch.blocks = blocks;
  one.launch.threads = threads;
  one.launch.words = words;
  if (words) memcpy(one.launch.arguments, arguments, (size_t)words * sizeof(i64));
  tilesweep_run(&one.launch, 1);
}

static void do_nothing(const void* arguments, i64 block, i64 thread) {
  (void)arguments, (void)block, (void)thread;
}

static void start_threads(i64 threads) { run_blocks(do_nothing, threads, threads, NULL, 0); }
