# @package _global_
# The output leaves through shared memory, half a tile at a time. This is the default.
defaults: [cluster, _self_]
schedule: {tma_store: true}
