# @package _global_
# The key and value projections: 8 heads of 128.
problem: {n: 1024, k: 4096}
