# @package _global_
kernel: {name: simt}
problem: {m: 256, n: 256, k: 1024, dtype: f32}
