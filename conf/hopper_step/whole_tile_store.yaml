# @package _global_
# One stage fewer leaves room for the whole tile, so that all of the store overlaps the next one.
defaults: [tma_store, _self_]
decisions: {prefetch_memory: {distance: 2}}
