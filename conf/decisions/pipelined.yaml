predicate_branch: true
prefetch_memory: {distance: 2}
