#ifndef EXPORTED_H_
#define EXPORTED_H_

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  EXPORTED_OK = 0,
  EXPORTED_UNKNOWN_SHAPE = 1,
  EXPORTED_AMBIGUOUS_SHAPE = 2,
  EXPORTED_NULL_POINTER = 3,
  EXPORTED_MISALIGNED = 4,
  EXPORTED_SMALL_WORKSPACE = 5,
  EXPORTED_UNSUPPORTED_DEVICE = 6,
  EXPORTED_CUDA_ERROR = 7
} exported_status;

// How the weights are stored. ANY serves wherever the sizes alone tell the shapes above apart.
typedef enum {
  EXPORTED_ANY = 0,
  EXPORTED_F32 = 1,
  EXPORTED_TF32 = 2,
  EXPORTED_F16 = 3,
  EXPORTED_BF16 = 4,
  EXPORTED_I8 = 5,
  EXPORTED_Q8_0 = 6,
  EXPORTED_Q4_0 = 7,
  EXPORTED_Q4_K = 8
} exported_format;

typedef struct {
  int m, n, k, batch;
  exported_format weights;
} exported_shape;

// @constants

const char* exported_status_text(exported_status status);

// The shapes above, by number.
exported_status exported_shape_at(int number, exported_shape* shape);

#ifdef FOR_CUDA
// Optional, once on each device: loads the kernels, which CUDA would otherwise do in the first launch, and
// checks that they were built for it.
#else
// Optional, once: starts the threads, which the first launch would otherwise do.
#endif  // FOR_CUDA
exported_status exported_init(void);

exported_status exported_packed_bytes(exported_shape shape, size_t* bytes);

// Rearranges weights into the form that this shape's kernel reads. Both pointers are host memory, of any
// alignment, and must not overlap. Where the list above says "as they are", this is a plain copy.
exported_status exported_pack_weights(exported_shape shape, const void* weights, void* packed);

// If it is 0, the workspace may be NULL.
exported_status exported_workspace_bytes(exported_shape shape, size_t* bytes);

// out = epilogue(a * weights). Every buffer is contiguous and starts on a multiple of EXPORTED_ALIGNMENT.
// `operands` is a host array of the epilogue's buffers, in the order listed above; NULL if there are none.
// The workspace need not be cleared or kept, but launches that may run at once need one each.
#ifdef FOR_CUDA
// The buffers are device memory, and `stream` is a cudaStream_t. The launch neither allocates nor
// synchronises, so a CUDA graph can capture it.
struct CUstream_st;
exported_status exported_launch(exported_shape shape, const void* a, const void* packed,
                                const void* const* operands, void* out, void* workspace,
                                size_t workspace_bytes, struct CUstream_st* stream);
#else
// The launch allocates nothing, and returns when `out` is complete.
exported_status exported_launch(exported_shape shape, const void* a, const void* packed,
                                const void* const* operands, void* out, void* workspace,
                                size_t workspace_bytes);
#endif  // FOR_CUDA

#ifdef __cplusplus
}
#endif

#endif
