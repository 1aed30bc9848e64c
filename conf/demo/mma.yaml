# @package _global_
kernel: {name: mma}
problem: {m: 4096, n: 4096, k: 1024, dtype: bf16, epilogue: [bias, relu]}
