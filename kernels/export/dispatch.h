// The public functions, over the generated table `variants`.
#pragma once

static exported_status find_variant(exported_shape wanted, const Variant** found) {
  int matches = 0;
  for (int i = 0; i < EXPORTED_SHAPES; ++i) {
    const exported_shape own = variants[i].shape;
    if (own.m == wanted.m && own.n == wanted.n && own.k == wanted.k && own.batch == wanted.batch &&
        (wanted.weights == EXPORTED_ANY || wanted.weights == own.weights)) {
      *found = &variants[i];
      ++matches;
    }
  }
  return matches == 1 ? EXPORTED_OK : matches ? EXPORTED_AMBIGUOUS_SHAPE : EXPORTED_UNKNOWN_SHAPE;
}

static exported_status check_buffer(const void* start) {
  if (!start) return EXPORTED_NULL_POINTER;
  return (uintptr_t)start % EXPORTED_ALIGNMENT ? EXPORTED_MISALIGNED : EXPORTED_OK;
}

static exported_status check_and_run(exported_shape shape, const Call* call, size_t workspace_bytes) {
  const Variant* variant = NULL;
  RETURN_ON_ERROR(find_variant(shape, &variant));
  RETURN_ON_ERROR(check_buffer(call->a));
  RETURN_ON_ERROR(check_buffer(call->packed));
  RETURN_ON_ERROR(check_buffer(call->out));
  if (variant->operands && !call->operands) return EXPORTED_NULL_POINTER;
  for (int i = 0; i < variant->operands; ++i) RETURN_ON_ERROR(check_buffer(call->operands[i]));
  if (workspace_bytes < variant->workspace_bytes) return EXPORTED_SMALL_WORKSPACE;
  if (variant->workspace_bytes) RETURN_ON_ERROR(check_buffer(call->workspace));
  return variant->run(call);
}

const char* exported_status_text(exported_status status) {
  switch (status) {
    case EXPORTED_OK:
      return "ok";
    case EXPORTED_UNKNOWN_SHAPE:
      return "no kernel was exported for this shape and format; exported.h lists those that were";
    case EXPORTED_AMBIGUOUS_SHAPE:
      return "these sizes were exported in several formats; name one in shape.weights";
    case EXPORTED_NULL_POINTER:
      return "a pointer that is needed is NULL";
    case EXPORTED_MISALIGNED:
      return "a buffer does not start on a multiple of EXPORTED_ALIGNMENT bytes";
    case EXPORTED_SMALL_WORKSPACE:
      return "the workspace is smaller than exported_workspace_bytes asks for";
    case EXPORTED_UNSUPPORTED_DEVICE:
      return "this device, or the architecture that it was built for, lacks what the kernel needs";
    case EXPORTED_CUDA_ERROR:
      return "a CUDA call failed; cudaGetLastError has the cause if it was the runtime's";
  }
  return "not a status";
}

exported_status exported_shape_at(int number, exported_shape* shape) {
  if (!shape) return EXPORTED_NULL_POINTER;
  if (number < 0 || number >= EXPORTED_SHAPES) return EXPORTED_UNKNOWN_SHAPE;
  *shape = variants[number].shape;
  return EXPORTED_OK;
}

exported_status exported_init(void) {
  for (int i = 0; i < EXPORTED_SHAPES; ++i) RETURN_ON_ERROR(variants[i].load());
  return EXPORTED_OK;
}

exported_status exported_packed_bytes(exported_shape shape, size_t* bytes) {
  const Variant* variant = NULL;
  RETURN_ON_ERROR(find_variant(shape, &variant));
  if (!bytes) return EXPORTED_NULL_POINTER;
  *bytes = variant->packed_bytes;
  return EXPORTED_OK;
}

exported_status exported_pack_weights(exported_shape shape, const void* weights, void* packed) {
  const Variant* variant = NULL;
  RETURN_ON_ERROR(find_variant(shape, &variant));
  if (!weights || !packed) return EXPORTED_NULL_POINTER;
  memset(packed, 0, variant->packed_bytes);  // padding is read, and some packers only set bits
  variant->pack((const uint8_t*)weights, (uint8_t*)packed);
  return EXPORTED_OK;
}

exported_status exported_workspace_bytes(exported_shape shape, size_t* bytes) {
  const Variant* variant = NULL;
  RETURN_ON_ERROR(find_variant(shape, &variant));
  if (!bytes) return EXPORTED_NULL_POINTER;
  *bytes = variant->workspace_bytes;
  return EXPORTED_OK;
}

#ifdef FOR_CUDA
exported_status exported_launch(exported_shape shape, const void* a, const void* packed,
                                const void* const* operands, void* out, void* workspace,
                                size_t workspace_bytes, cudaStream_t stream) {
  const Call call = {(const char*)a, (const char*)packed, operands, (char*)out, (char*)workspace, stream};
  return check_and_run(shape, &call, workspace_bytes);
}
#else
exported_status exported_launch(exported_shape shape, const void* a, const void* packed,
                                const void* const* operands, void* out, void* workspace,
                                size_t workspace_bytes) {
  const Call call = {(const char*)a, (const char*)packed, operands, (char*)out, (char*)workspace};
  return check_and_run(shape, &call, workspace_bytes);
}
#endif  // FOR_CUDA
