# For mma: four warps of 32 x 32.
partition_size: {m: 2, n: 4, k: 2}
stage_size: {m: 2, n: 2}
