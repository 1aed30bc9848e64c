# @package _global_
# A third warpgroup does the loading, and gives its registers to the other two.
defaults: [pipeline, _self_]
schedule: {warp_specialized: true}
