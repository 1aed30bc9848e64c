# @package _global_
# The output head.
problem: {n: 128256, k: 4096}
