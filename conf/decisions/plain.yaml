# No optimisation at all: a starting point from which to follow the advice.
unroll_loop: {factor: 1}
predicate_branch: false
prefetch_memory: {distance: 0}
