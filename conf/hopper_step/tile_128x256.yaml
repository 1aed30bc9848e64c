# @package _global_
# The widest instruction.
defaults: [warp_specialized, _self_]
tiling: {tile_size: {n: 256}}
