# A gated MLP, with the sizes of SmolLM2-135M. `source` lists a parameter's names in GGUF and safetensors.
name: mlp
tokens: 1
dtype: null
weights: null
model: null
layer: 0
force: []
forbid: []
sizes: {hidden: 576, ffn: 1536}
inputs:
  x: {shape: [tokens, hidden]}
parameters:
  w_gate: {shape: [ffn, hidden], source: ["blk.{layer}.ffn_gate.weight", "model.layers.{layer}.mlp.gate_proj.weight"]}
  w_up: {shape: [ffn, hidden], source: ["blk.{layer}.ffn_up.weight", "model.layers.{layer}.mlp.up_proj.weight"]}
  w_down: {shape: [hidden, ffn], source: ["blk.{layer}.ffn_down.weight", "model.layers.{layer}.mlp.down_proj.weight"]}
nodes:
  gate: {op: matmul, inputs: [x, w_gate]}
  up: {op: matmul, inputs: [x, w_up]}
  act: {op: silu, inputs: [gate]}
  gated: {op: mul, inputs: [act, up]}
  down: {op: matmul, inputs: [gated, w_down]}
outputs: [down]
