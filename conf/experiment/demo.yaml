# @package _global_
# Three kernels at both load widths, on generated data.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +demo: mma,gemv,simt
      load_width: char4,int4
