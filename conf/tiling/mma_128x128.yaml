# For mma: four warps of 64 x 64.
partition_size: {m: 4, n: 8, k: 2}
stage_size: {m: 2, n: 2}
