# @package _global_
kernel: {name: gemv}
problem: {m: 1, n: 14336, k: 4096, weights: q8_0}
