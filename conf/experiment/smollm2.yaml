# @package _global_
# The four distinct projection shapes of SmolLM2-135M, quantised to Q8_0, for one token and for 64.
problem:
  file: hf://HuggingFaceTB/SmolLM2-135M-Instruct/model.safetensors
  tensor: model.layers.*_proj.weight
  weights: q8_0
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      problem.m: 1,64
      load_width: char4,int4
      decisions.prefetch_memory.distance: 1,2
