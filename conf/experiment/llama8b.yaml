# @package _global_
# The five matrix shapes of an 8B Llama 3, in two formats, for one token and for 64. The weights are generated.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +llama8b: q_and_o,k_and_v,gate_and_up,down,vocabulary
      problem.m: 1,64
      problem.weights: q8_0,q4_k
