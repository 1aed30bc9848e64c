# 512 tokens through an 8B Llama's gate projection.
m: 512
n: 14336
k: 4096
dtype: bf16
epilogue: [silu]
