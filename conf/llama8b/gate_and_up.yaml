# @package _global_
# The gate and up projections.
problem: {n: 14336, k: 4096}
