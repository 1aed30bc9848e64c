# @package _global_
# Blocks that run together share operands in L2.
defaults: [tile_128x256, _self_]
schedule: {order: banded}
