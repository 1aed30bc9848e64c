# @package _global_
# Two warpgroups share a stage four times as large.
defaults: [tma_wgmma, _self_]
tiling: {tile_size: {n: 128}, stage_size: {m: 2}}
