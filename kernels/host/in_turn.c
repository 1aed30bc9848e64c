// Several products as one launch: a thread runs the same block of each, one after another.
typedef long long i64;

// The next part follows the arguments, and a null entry ends the list.
typedef struct {
  void (*entry)(const void* arguments, i64 block, i64 thread);
  i64 words;
  i64 arguments[];
} Part;

void tilesweep_in_turn(const Part* part, i64 block, i64 thread) {
  for (; part->entry; part = (const Part*)(part->arguments + part->words))
    part->entry(part->arguments, block, thread);
}
