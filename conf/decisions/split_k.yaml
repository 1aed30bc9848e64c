enable_split_k: {k_slices: 4}
