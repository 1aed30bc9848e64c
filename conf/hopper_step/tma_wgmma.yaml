# @package _global_
# One warpgroup loads a 64 x 64 x 64 stage with TMA, waits for it, and multiplies it.
tiling:
  tile_size: {n: 64}
  partition_size: {m: 1, n: 1, k: 4}
  stage_size: {m: 1, n: 1}
decisions: {prefetch_memory: {distance: 0}}
schedule:
  order: row_major
  warp_specialized: false
  persistent: false
  cluster_m: 1
  cluster_n: 1
  tma_store: false
