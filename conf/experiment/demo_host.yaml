# @package _global_
# Real timings on this CPU, beside NumPy: three heights of register tile.
kernel: {name: host_gemm}
problem: {m: 512, n: 512, k: 512, epilogue: [bias, relu]}
benchmark: {seconds: 0.5}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      tiling.tile_size.m: 2,4,6
