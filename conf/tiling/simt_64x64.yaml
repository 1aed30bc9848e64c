# For simt: 256 threads of 4 x 4.
tile_size: {m: 4, n: 4, k: 4}
partition_size: {m: 1, n: 1, k: 4}
stage_size: {m: 16, n: 16}
