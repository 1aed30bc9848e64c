# @package _global_
# The query and output projections.
problem: {n: 4096, k: 4096}
