// out[m, n] = a[m, k] * b[n, k]^T, through TILE x TILE tiles in shared memory.
extern "C" __global__ void sgemm(const float* a, const float* b, float* out, int m, int n, int k) {
  __shared__ float a_tile[TILE][TILE];
  __shared__ float b_tile[TILE][TILE + PAD];  // read down its columns: the padding spreads the banks
  const int x = threadIdx.x, y = threadIdx.y;
  const int row = blockIdx.y * TILE + y, first_col = blockIdx.x * TILE;

  float sum = 0.0f;
  for (int first = 0; first < k; first += TILE) {
    const bool in_k = first + x < k;
    a_tile[y][x] = in_k && row < m ? a[size_t(row) * k + first + x] : 0.0f;
    b_tile[y][x] = in_k && first_col + y < n ? b[size_t(first_col + y) * k + first + x] : 0.0f;
    __syncthreads();  // the tiles are full
    for (int i = 0; i < TILE; ++i) sum += a_tile[y][i] * b_tile[x][i];
    __syncthreads();  // the tiles have been read
  }
  if (row < m && first_col + x < n) out[size_t(row) * n + first_col + x] = sum;
}
