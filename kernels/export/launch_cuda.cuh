// Launching through the CUDA runtime.
#pragma once

#include "variant.h"

static exported_status checked(cudaError_t error) {
  if (error == cudaErrorNoKernelImageForDevice) return EXPORTED_UNSUPPORTED_DEVICE;
  return error == cudaSuccess ? EXPORTED_OK : EXPORTED_CUDA_ERROR;
}

// Asking about a kernel makes CUDA load it. Built for another architecture, it may take too few threads.
static exported_status load_kernel(const void* kernel, int threads) {
  cudaFuncAttributes attributes;
  RETURN_ON_ERROR(checked(cudaFuncGetAttributes(&attributes, kernel)));
  return attributes.maxThreadsPerBlock < threads ? EXPORTED_UNSUPPORTED_DEVICE : EXPORTED_OK;
}
