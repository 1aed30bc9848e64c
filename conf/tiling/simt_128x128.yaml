# For simt: 256 threads of 8 x 8.
tile_size: {m: 4, n: 4, k: 4}
partition_size: {m: 2, n: 2, k: 2}
stage_size: {m: 16, n: 16}
