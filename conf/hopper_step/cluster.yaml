# @package _global_
# Pairs of blocks, each of which loads half of their weights for both.
defaults: [persistent, _self_]
schedule: {cluster_m: 2}
