defaults: [custom]
source: sgemm.cu
entry: sgemm
defines: {TILE: 16, PAD: 1}
grid: ["ceil_div(n, TILE)", "ceil_div(m, TILE)"]
block: [TILE, TILE]
args: [a, b, out, m, n, k]
