// Reductions, norms and scans. Unless noted, a block handles one row of `width` values.

constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kEpsilon = 1e-5f;

template <typename Combine>
__device__ float warp_reduce(float value, Combine combine) {
  for (int step = 16; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

template <typename Combine>
__device__ float block_reduce(float value, float neutral, Combine combine) {
  __shared__ float partials[32];
  const int lane = threadIdx.x % 32;
  value = warp_reduce(value, combine);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / 32 ? partials[lane] : neutral, combine);
}

template <typename Term>
__device__ float row_sum(int width, Term term) {
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += term(i);
  return block_reduce(sum, 0, [](float a, float b) { return a + b; });
}

extern "C" __global__ void softmax(const float* x, float* out, int width) {
  x += blockIdx.x * width, out += blockIdx.x * width;
  const float lowest = __uint_as_float(0xff800000);
  float top = lowest;
  for (int i = threadIdx.x; i < width; i += blockDim.x) top = fmaxf(top, x[i]);
  top = block_reduce(top, lowest, [](float a, float b) { return fmaxf(a, b); });
  const float total = row_sum(width, [&](int i) { return out[i] = expf(x[i] - top); });
  for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] /= total;
}

extern "C" __global__ void layer_norm(const float* x, float* out, int width) {
  extern __shared__ float row[];
  const float mean = row_sum(width, [&](int i) { return row[i] = x[blockIdx.x * width + i]; }) / width;
  const float variance = row_sum(width, [&](int i) { return (row[i] - mean) * (row[i] - mean); }) / width;
  // Backwards, so that each thread reads what another one wrote.
  for (int i = width - 1 - threadIdx.x; i >= 0; i -= blockDim.x)
    out[blockIdx.x * width + i] = (row[i] - mean) / sqrtf(variance + kEpsilon);
}

extern "C" __global__ void rms_norm(const float4* __restrict__ x, float4* __restrict__ out, int width) {
  x += blockIdx.x * width / 4, out += blockIdx.x * width / 4;
  const float squares = row_sum(width / 4, [&](int i) {
    const float4 v = x[i];
    return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  });
  const float scale = rsqrtf(squares / width + kEpsilon);
  for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
    const float4 v = __ldg(x + i);
    out[i] = {v.x * scale, v.y * scale, v.z * scale, v.w * scale};
  }
}

// A tree in shared memory, whose last warp goes on with __syncwarp alone.
extern "C" __global__ void tree_sum(const int* x, int* out, int width) {
  __shared__ int sums[256];
  const int thread = threadIdx.x;
  sums[thread] = thread < width ? x[blockIdx.x * width + thread] : 0;
  for (int step = 128; step >= 32; step /= 2) {
    __syncthreads();
    if (thread < step) sums[thread] += sums[thread + step];
  }
  if (thread >= 32) return;
  for (int step = 16; step > 0; step /= 2) {
    __syncwarp();
    if (thread < step) sums[thread] += sums[thread + step];
  }
  if (thread == 0) out[blockIdx.x] = sums[0];
}

// Blelloch's sweep up and down, over twice as many values as threads.
extern "C" __global__ void tree_scan(const int* x, int* out, int width) {
  extern __shared__ int tree[];
  for (int i = threadIdx.x; i < width; i += blockDim.x) tree[i] = x[blockIdx.x * width + i];
  for (int step = 1; step < width; step *= 2) {
    __syncthreads();
    const int i = (threadIdx.x + 1) * 2 * step - 1;
    if (i < width) tree[i] += tree[i - step];
  }
  for (int step = width / 4; step > 0; step /= 2) {
    __syncthreads();
    const int i = (threadIdx.x + 1) * 2 * step - 1;
    if (i + step < width) tree[i + step] += tree[i];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < width; i += blockDim.x) out[blockIdx.x * width + i] = tree[i];
}

// One warp a row; 64-bit values take two shuffles each.
extern "C" __global__ void shuffle_scan(const long long* x, long long* out, int width) {
  const int lane = threadIdx.x, row = blockIdx.x * blockDim.y + threadIdx.y;
  long long carry = 0;
  for (int i = lane; i - lane < width; i += 32) {
    long long sum = i < width ? x[row * width + i] : 0;
    for (int step = 1; step < 32; step *= 2) {
      const long long below = __shfl_up_sync(kAllLanes, sum, step);
      if (lane >= step) sum += below;
    }
    if (i < width) out[row * width + i] = carry + sum;
    carry += __shfl_sync(kAllLanes, sum, 31);
  }
}

// Sorts a row as long as the block, which is a power of two.
extern "C" __global__ void bitonic_sort(const float* x, float* out) {
  extern __shared__ float keys[];
  const int i = threadIdx.x;
  keys[i] = x[blockIdx.x * blockDim.x + i];
  for (int run = 2; run <= blockDim.x; run *= 2) {
    for (int step = run / 2; step > 0; step /= 2) {
      __syncthreads();
      if ((i & step) == 0 && (keys[i] > keys[i + step]) == ((i & run) == 0)) {
        const float moved = keys[i];
        keys[i] = keys[i + step], keys[i + step] = moved;
      }
    }
  }
  __syncthreads();
  out[blockIdx.x * blockDim.x + i] = keys[i];
}
