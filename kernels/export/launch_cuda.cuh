// Launching through the CUDA runtime.
#pragma once

#include "variant.h"

static exported_status checked(cudaError_t error) {
  if (error == cudaErrorNoKernelImageForDevice) return EXPORTED_UNSUPPORTED_DEVICE;
  return error == cudaSuccess ? EXPORTED_OK : EXPORTED_CUDA_ERROR;
}

// Asking about a kernel makes CUDA load it.
static exported_status load_kernel(const void* kernel) {
  cudaFuncAttributes attributes;
  return checked(cudaFuncGetAttributes(&attributes, kernel));
}
