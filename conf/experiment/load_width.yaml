# @package _global_
# Char4 against Int4 loads in a Q8_0 GEMV, from a few columns to an 8B Llama's vocabulary.
kernel: {name: gemv}
problem: {m: 1, k: 4096, weights: q8_0}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      problem.n: 32,256,1024,4096,14336,128256
      load_width: char4,int4
