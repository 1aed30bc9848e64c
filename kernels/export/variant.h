// What the generated code of each shape provides, and what it is given.
#pragma once

#define RETURN_ON_ERROR(expression)              \
  do {                                           \
    const exported_status status = (expression); \
    if (status != EXPORTED_OK) return status;    \
  } while (0)

typedef struct {
  const char *a, *packed;
  const void* const* operands;
  char *out, *workspace;
#ifdef FOR_CUDA
  cudaStream_t stream;
#endif  // FOR_CUDA
} Call;

typedef struct {
  exported_shape shape;
  size_t packed_bytes, workspace_bytes;
  int operands;
  exported_status (*load)(void);
  void (*pack)(const uint8_t* weights, uint8_t* packed);
  exported_status (*run)(const Call* call);
} Variant;
