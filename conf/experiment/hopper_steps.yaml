# @package _global_
# From plain TMA and wgmma to the full Hopper kernel. Each step keeps the settings of those before it.
kernel: {name: wgmma}
problem: {m: 4096, n: 4096, k: 4096, dtype: bf16}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +hopper_step: >-
        tma_wgmma,tile_128x128,pipeline,warp_specialized,tile_128x256,banded,persistent,cluster,tma_store,whole_tile_store
