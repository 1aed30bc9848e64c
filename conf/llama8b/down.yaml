# @package _global_
# The down projection.
problem: {n: 4096, k: 14336}
