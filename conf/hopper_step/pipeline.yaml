# @package _global_
# Four stages, and one group of products in flight while the next is issued.
defaults: [tile_128x128, _self_]
decisions: {prefetch_memory: {distance: 3}}
