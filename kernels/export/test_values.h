// Element types, and what describes a case.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum { F32, TF32, F16, BF16, I8, I32 } Type;
typedef enum { PER_ROW, PER_COL, MATRIX } Extent;
typedef enum { ZERO, AWAY, MINUS_INF, PLUS_INF, EVEN, ODD } Ties;

typedef enum {
  STEP_END,
  STEP_MIN,
  STEP_MAX,
  STEP_ADD,
  STEP_MUL,
  STEP_SUB,
  STEP_SUB_FLIPPED,
  STEP_ADD_ROW_COL_PRODUCTS,
  STEP_RELU,
  STEP_LEAKY_RELU,
  STEP_GELU,
  STEP_SILU,
  STEP_Q_SCALE,
  STEP_ROUNDING_SHIFT_RIGHT,
  STEP_SHIFT_LEFT
} Operation;

// A step takes its values from the next `operands` buffers, or else from `constants`.
typedef struct {
  Operation operation;
  int operands;
  double constants[2];
  Ties ties;
} Step;

typedef struct {
  const char* name;
  exported_shape shape;
  Type in, out, operand;
  int along_n;           // dense weights are [k][n]
  int int8_activations;  // the kernel quantises `a` in groups of 32
  double tolerance;      // of a sum, as a share of the sum of its terms' sizes
  double exact_up_to;    // the accumulator holds whole numbers up to this
  const Step* steps;
  int operands;
  const Extent* extents;
} Case;

enum { WRONG = 1, CANNOT_RUN = 2 };  // exit statuses

static void give_up(int status, const char* what, const char* why) {
  printf("%s: %s: %s\n", status == WRONG ? "FAILED" : "NOT RUN", what, why);
  exit(status);
}

static void* host_memory(size_t bytes) {
  void* memory = malloc(bytes ? bytes : 1);
  if (!memory) give_up(CANNOT_RUN, "malloc", "out of memory");
  return memory;
}

static int is_integer(Type type) { return type == I8 || type == I32; }
static size_t size_of(Type type) { return type == I8 ? 1 : type == F16 || type == BF16 ? 2 : 4; }
static int digits_of(Type type) { return type == F32 ? 24 : type == F16 || type == TF32 ? 11 : 8; }

static double load(Type type, const uint8_t* array, size_t index) {
  if (type == I8) return (int8_t)array[index];
  uint32_t bits = 0;
  memcpy(&bits, array + index * size_of(type), size_of(type));
  if (type == I32) return (int32_t)bits;
  float value;
  if (type == F16) {  // shifted into place, an f16 is an f32 that is 2^112 too small
    const int finite = (bits & 0x7c00) != 0x7c00;
    bits = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | (finite ? 0 : 0x7f800000);
    memcpy(&value, &bits, 4);
    return value * 0x1p112;
  }
  bits <<= type == BF16 ? 16 : 0;
  memcpy(&value, &bits, 4);
  return value;
}

// The type must hold the value exactly.
static void store(Type type, uint8_t* array, size_t index, double value) {
  const float single = (float)(type == F16 ? value * 0x1p-112 : value);
  uint32_t bits;
  memcpy(&bits, &single, 4);
  if (type == F16) bits = (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff);
  if (type == BF16) bits >>= 16;
  if (is_integer(type)) bits = (uint32_t)(int32_t)value;
  memcpy(array + index * size_of(type), &bits, size_of(type));
}
