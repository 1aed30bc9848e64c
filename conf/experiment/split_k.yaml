# @package _global_
# Split-K on skinny shapes, where the output alone cannot fill the GPU.
problem: {n: 1024, k: 16384, dtype: bf16}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      problem.m: 16,128
      decisions.enable_split_k.k_slices: 1,2,4,8,16
