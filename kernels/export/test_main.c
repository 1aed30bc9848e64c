// Packs, launches and checks every shape: first on random values, then, on the used workspace, on whole
// numbers.
#include "test_device.h"
#include "test_reference.h"

// @cases

typedef struct {
  double worst;  // error over its bound
  size_t compared;
} Findings;

static void expect(const Case* test, exported_status found, exported_status wanted, const char* what) {
  if (found == wanted) return;
  printf("%s\n", test->name);
  give_up(found == EXPORTED_UNSUPPORTED_DEVICE ? CANNOT_RUN : WRONG, what, exported_status_text(found));
}

// In each column, every `stride`th row is compared, from a start that moves on with the column.
static Findings compare(const Case* test, const Inputs* inputs, const uint8_t* out, int whole,
                        size_t stride) {
  const size_t m = (size_t)test->shape.m, n = (size_t)test->shape.n, k = (size_t)test->shape.k;
  double* weights = (double*)host_memory(2 * k * sizeof(double));
  double* sizes = weights + k;
  float* a = (float*)host_memory(m * k * sizeof(float));
  Findings findings = {0, 0};
  for (size_t batch = 0; batch < (size_t)test->shape.batch; ++batch) {
    for (size_t i = 0; i < m * k; ++i) a[i] = (float)load(test->in, inputs->a, batch * m * k + i);
    for (size_t col = 0; col < n; ++col) {
      read_weights(test, inputs->weights, batch, col, weights, sizes);
      for (size_t row = col % stride; row < m; row += stride, ++findings.compared) {
        double sum = 0, size = 0;
        for (size_t i = 0; i < k; ++i) {
          sum += a[row * k + i] * weights[i];
          size += fabs((double)a[row * k + i]) * sizes[i];
        }
        const Expected product = {sum, whole && size <= test->exact_up_to ? 0 : test->tolerance * size};
        const Expected expected = after_epilogue(test, inputs, product, batch * m + row, col);
        const double found = load(test->out, out, (batch * m + row) * n + col);
        findings.worst = fmax(findings.worst, error_ratio(test->out, found, expected));
        if (findings.worst > 1) {
          char why[200];
          snprintf(why, sizeof why, "out[%zu][%zu][%zu] is %.7g, not %.7g within %.2g, on %s", batch, row,
                   col, found, expected.value, expected.bound, whole ? "whole numbers" : "random values");
          give_up(WRONG, test->name, why);
        }
      }
    }
  }
  for (size_t i = 0; stride > 1 && i < count_of(test->shape, MATRIX); ++i)
    if (isnan(load(test->out, out, i))) give_up(WRONG, test->name, "an element of out is NaN, or unwritten");
  free(a);
  free(weights);
  return findings;
}

static void check_refusals(const Case* test, const Arguments* right) {
  Arguments x = *right;
  x.shape.k = 0;
  expect(test, launch(x), EXPORTED_UNKNOWN_SHAPE, "a shape that was not exported must be refused");
  x = *right;
  x.out = (uint8_t*)x.out + 1;
  expect(test, launch(x), EXPORTED_MISALIGNED, "a misaligned buffer must be refused");
  x = *right;
  if (x.workspace_bytes--)
    expect(test, launch(x), EXPORTED_SMALL_WORKSPACE, "a small workspace must be refused");
}

static Findings run_once(const Case* test, Arguments x, int whole, size_t stride) {
  const exported_shape shape = test->shape;
  const size_t out_bytes = count_of(shape, MATRIX) * size_of(test->out);
  const Inputs inputs = make_inputs(test, whole);
  size_t packed_bytes = 0;
  expect(test, exported_packed_bytes(shape, &packed_bytes), EXPORTED_OK, "exported_packed_bytes");
  void* packed = host_memory(packed_bytes);
  expect(test, exported_pack_weights(shape, inputs.weights, packed), EXPORTED_OK, "exported_pack_weights");
  x.packed = new_buffer(packed_bytes, packed);
  free(packed);
  x.a = new_buffer((size_t)shape.batch * (size_t)shape.m * (size_t)shape.k * size_of(test->in), inputs.a);
  x.operands = (void**)host_memory((size_t)test->operands * sizeof(void*));
  for (int i = 0; i < test->operands; ++i)
    x.operands[i] =
        new_buffer(count_of(shape, test->extents[i]) * size_of(test->operand), inputs.operands[i]);
  x.out = new_buffer(out_bytes, NULL);
  if (is_integer(test->out)) fill(x.out, 0x55, out_bytes);  // far from zero and from saturation

  check_refusals(test, &x);
  expect(test, whole ? launch_again(x) : launch(x), EXPORTED_OK, "exported_launch");
  uint8_t* out = (uint8_t*)host_memory(out_bytes);
  copy(out, x.out, out_bytes);
  if (!guards_hold(x.out, out_bytes)) give_up(WRONG, test->name, "the launch wrote outside out");
  if (!guards_hold(x.workspace, x.workspace_bytes))
    give_up(WRONG, test->name, "the launch wrote outside the workspace");
  const Findings findings = compare(test, &inputs, out, whole, stride);

  free(out);
  for (int i = 0; i < test->operands; ++i) free_buffer(x.operands[i]);
  free(x.operands);
  free_buffer(x.out);
  free_buffer(x.a);
  free_buffer(x.packed);
  free_inputs(test, inputs);
  return findings;
}

// Odd, so that it meets every place in a tile, and small enough to meet every row and every column.
static size_t stride_for(exported_shape shape) {
  const double products = (double)count_of(shape, MATRIX) * shape.k;
  return ((size_t)fmin(ceil(products / 0x1p28), fmin(shape.m, shape.n)) - 1) / 2 * 2 + 1;
}

int main(int count, char** words) {
  const int full = count == 2 && strcmp(words[1], "--full") == 0;
  if (count > 1 && !full) give_up(CANNOT_RUN, "usage", "selftest [--full]");
  open_device();
  expect(&cases[0], exported_init(), EXPORTED_OK, "exported_init");
  for (const Case* test = cases; test < cases + EXPORTED_SHAPES; ++test) {
    Arguments x = {test->shape, NULL, NULL, NULL, NULL, NULL, 0};
    expect(test, exported_workspace_bytes(x.shape, &x.workspace_bytes), EXPORTED_OK,
           "exported_workspace_bytes");
    x.workspace = new_buffer(x.workspace_bytes, NULL);
    const size_t stride = full ? 1 : stride_for(x.shape);
    const Findings first = run_once(test, x, 0, stride), second = run_once(test, x, 1, stride);
    free_buffer(x.workspace);
    printf("ok: %s: %zu of %zu elements compared, twice; worst error %.2f of its bound\n", test->name,
           first.compared, count_of(x.shape, MATRIX), fmax(first.worst, second.worst));
    fflush(stdout);
  }
  return 0;
}
