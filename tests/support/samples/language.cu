// Features of CUDA C++ and its math library. Unless noted, thread i handles row i.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#define ROW (blockIdx.x * blockDim.x + threadIdx.x)

template <typename T, int N>
__device__ void store_row(T* out, const T (&row)[N]) {
  for (int i = 0; i < N; ++i) out[ROW * N + i] = row[i];
}

template <typename Pair>
__device__ void pair_arithmetic(const Pair* x, Pair* out) {
  const Pair a = x[2 * ROW], b = x[2 * ROW + 1];
  store_row(out,
            {__hadd2(a, b), __hfma2(a, b, a), __hmax2(a, b), __hgt2(a, b), __lowhigh2highlow(__habs2(a))});
}

extern "C" __global__ void half_pairs(const __half2* x, __half2* out) { pair_arithmetic(x, out); }

extern "C" __global__ void bfloat_pairs(const __nv_bfloat162* x, __nv_bfloat162* out) {
  pair_arithmetic(x, out);
}

extern "C" __global__ void conversions(const float* x, float* out) {
  const float v = x[ROW];
  store_row(out,
            {__half2float(__float2half(v)), __bfloat162float(__float2bfloat16(v)), float(__nv_fp8_e4m3(v)),
             float(__float2int_rd(v)), roundf(v), rintf(v), float((long long)v), __saturatef(v)});
}

template <typename T>
__device__ void library_functions(const T* x, T* out) {
  const T v = x[ROW];
  store_row(out, {exp(v), log(fabs(v)), sin(v * 1048576), tanh(v), erf(v), pow(fabs(v), v), cbrt(v),
                  atan2(v, T(0.5)), fmod(v, T(0.375)), 1 / v});
}

extern "C" __global__ void float_library(const float* x, float* out) { library_functions(x, out); }

extern "C" __global__ void double_library(const double* x, double* out) { library_functions(x, out); }

extern "C" __global__ void bit_tricks(const unsigned* x, unsigned* out) {
  const unsigned a = x[2 * ROW], b = x[2 * ROW + 1];
  const unsigned long long wide = (unsigned long long)a << 32 | b;
  const unsigned __int128 cube = (unsigned __int128)wide * wide * wide;
  store_row(out, {unsigned(__popc(a)), unsigned(__clz(a >> b % 32)), unsigned(__ffs(a)), __brev(a),
                  __byte_perm(a, b, 0x6240), __funnelshift_l(a, a, b), __umulhi(a, b), unsigned(int(a) / 7),
                  unsigned(wide % (b | 1)), unsigned(cube >> 80), __dp4a(a, b, 1u), __vsubss4(a, b),
                  __vcmpgtu4(a, b), __vsadu4(a, b)});
}

// Indices known only at run time keep the array in local memory.
extern "C" __global__ void insertion_sort(const int* x, int* out, int width) {
  int sorted[24];
  for (int i = 0; i < width; ++i) {
    const int value = x[ROW * width + i];
    int slot = i;
    for (; slot > 0 && sorted[slot - 1] > value; --slot) sorted[slot] = sorted[slot - 1];
    sorted[slot] = value;
  }
  for (int i = 0; i < width; ++i) out[ROW * width + i] = sorted[i];
}

struct Range {
  int low, high;
};

__device__ __noinline__ Range range_of(const int* values, int count) {
  Range range{values[0], values[0]};
  for (int i = 1; i < count; ++i) range = {min(range.low, values[i]), max(range.high, values[i])};
  return range;
}

// One function reads global, shared or local memory, by lane, through a generic pointer.
extern "C" __global__ void generic_pointers(const int* x, int* out) {
  __shared__ int shared[64][4];
  int local[4];
  for (int i = 0; i < 4; ++i) shared[threadIdx.x][i] = local[i] = x[ROW * 4 + i];
  const Range range = range_of(ROW % 3 == 0 ? x + ROW * 4 : ROW % 3 == 1 ? shared[threadIdx.x] : local, 4);
  store_row(out, {range.low, range.high});
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

extern "C" __global__ void recursion(const int* x, int* out) { out[ROW] = fibonacci(x[ROW]); }

__device__ __noinline__ int negate(int value) { return -value; }
__device__ __noinline__ int square(int value) { return value * value; }
__device__ int (*functions[])(int) = {negate, square};

extern "C" __global__ void function_pointers(const int* x, int* out) {
  out[ROW] = functions[x[ROW] & 1](x[ROW]);
}

__constant__ int kPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19};
__device__ short offsets[] = {-100, 200};

extern "C" __global__ void module_variables(const int* x, int* out) {
  out[ROW] = kPrimes[x[ROW] % 8] + offsets[x[ROW] / 8 % 2];
}

// Every lane leaves the loop at a different time.
extern "C" __global__ void collatz(const int* x, int* out) {
  int steps = 0;
  for (unsigned long long n = x[ROW]; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  out[ROW] = steps;
}

// Tiles of 32 x 32, by blocks of 32 x 8.
extern "C" __global__ void transpose(const float* x, float* out, int rows, int columns) {
  __shared__ float tile[32][33];
  const int top = blockIdx.y * 32, left = blockIdx.x * 32, lane = threadIdx.x;
  for (int i = threadIdx.y; i < 32; i += 8)
    if (top + i < rows && left + lane < columns) tile[i][lane] = x[(top + i) * columns + left + lane];
  __syncthreads();
  for (int i = threadIdx.y; i < 32; i += 8)
    if (left + i < columns && top + lane < rows) out[(left + i) * rows + top + lane] = tile[lane][i];
}
