# One token through an 8B Llama's up projection: bound by memory.
m: 1
n: 14336
k: 4096
weights: q8_0
