// Buffers where the kernels run, each between two guard bands, and one launch.
#pragma once

#include "test_values.h"

typedef struct {
  exported_shape shape;
  void *a, *packed, **operands, *out, *workspace;
  size_t workspace_bytes;
} Arguments;

enum { GUARD_BYTES = 4096, FILLER = 0xff };  // NaN in every float type

#ifdef FOR_CUDA
static cudaStream_t stream;

static void require(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  give_up(error == cudaErrorMemoryAllocation ? CANNOT_RUN : WRONG, what, cudaGetErrorString(error));
}

static void open_device(void) {
  const cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (error != cudaSuccess) give_up(CANNOT_RUN, "no GPU", cudaGetErrorString(error));
}

static void* allocate(size_t bytes) {
  void* memory;
  require(cudaMalloc(&memory, bytes), "cudaMalloc");
  return memory;
}

static void release(void* memory) { require(cudaFree(memory), "cudaFree"); }

static void fill(void* to, int byte, size_t bytes) {
  require(cudaMemsetAsync(to, byte, bytes, stream), "cudaMemsetAsync");
}

static void copy(void* to, const void* from, size_t bytes) {
  require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
  require(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

static exported_status launch(Arguments x) {
  return exported_launch(x.shape, x.a, x.packed, x.operands, x.out, x.workspace, x.workspace_bytes, stream);
}

// A capture fails if the launch allocates, synchronises or touches the default stream's work.
static exported_status launch_again(Arguments x) {
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "cudaStreamBeginCapture");
  const exported_status status = launch(x);
  require(cudaStreamEndCapture(stream, &graph), "capturing the launch");
  require(cudaGraphInstantiateWithFlags(&ready, graph, 0), "cudaGraphInstantiateWithFlags");
  require(cudaGraphLaunch(ready, stream), "cudaGraphLaunch");
  require(cudaStreamSynchronize(stream), "running the graph");
  require(cudaGraphExecDestroy(ready), "cudaGraphExecDestroy");
  require(cudaGraphDestroy(graph), "cudaGraphDestroy");
  return status;
}
#else
static void open_device(void) {}
static void* allocate(size_t bytes) { return host_memory(bytes); }
static void release(void* memory) { free(memory); }
static void fill(void* to, int byte, size_t bytes) { memset(to, byte, bytes); }
static void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

static exported_status launch(Arguments x) {
  const void* const* operands = (const void* const*)x.operands;
  return exported_launch(x.shape, x.a, x.packed, operands, x.out, x.workspace, x.workspace_bytes);
}

static exported_status launch_again(Arguments x) { return launch(x); }
#endif  // FOR_CUDA

// It starts on the least alignment that the header allows, and holds `content`, or else filler.
static void* new_buffer(size_t bytes, const void* content) {
  uint8_t* memory = (uint8_t*)allocate(bytes + 2 * GUARD_BYTES + EXPORTED_ALIGNMENT) + EXPORTED_ALIGNMENT;
  fill(memory, FILLER, bytes + 2 * GUARD_BYTES);
  if (content) copy(memory + GUARD_BYTES, content, bytes);
  return memory + GUARD_BYTES;
}

static void free_buffer(void* buffer) { release((uint8_t*)buffer - GUARD_BYTES - EXPORTED_ALIGNMENT); }

static int guards_hold(const void* buffer, size_t bytes) {
  uint8_t bands[2 * GUARD_BYTES];
  copy(bands, (const uint8_t*)buffer - GUARD_BYTES, GUARD_BYTES);
  copy(bands + GUARD_BYTES, (const uint8_t*)buffer + bytes, GUARD_BYTES);
  for (size_t i = 0; i < sizeof bands; ++i)
    if (bands[i] != FILLER) return 0;
  return 1;
}
