// Matrix products. They are timed and counted by their sizes.
#include "card.h"
#include <library_types.h>
#include <math.h>

#define HALF_RATE 600e12  // operations a second
#define SINGLE_RATE 50e12
#define LAUNCH_SECONDS 4e-6

// cuBLAS's own handles are opaque, so these may take their place.
struct handle {
  void *stream;
};

struct layout {
  cudaDataType type;
  int64_t rows, columns, stride;
};

// Tensor cores reach full speed when a matrix's contiguous runs start and end on 16 bytes.
static bool is_aligned(const void *start, int64_t run, int64_t stride) {
  return (uintptr_t)start % 16 == 0 && run % 8 == 0 && stride % 8 == 0;
}

static int multiply(void *stream, double flops, cudaDataType type, bool aligned) {
  bool is_half = type == CUDA_R_16F || type == CUDA_R_16BF;
  card.flops += flops;
  if (is_half && !aligned) card.unaligned_flops += flops;
  occupy(stream, LAUNCH_SECONDS + flops / (is_half ? HALF_RATE : SINGLE_RATE));
  return 0;
}

int cublasCreate_v2(struct handle **handle) {
  *handle = calloc(1, sizeof **handle);
  return 0;
}

int cublasLtCreate(struct handle **handle) { return cublasCreate_v2(handle); }

int cublasSetStream_v2(struct handle *handle, void *stream) {
  handle->stream = stream;
  return 0;
}

// Arguments after the last one that is read are left out, which the calling convention allows.
int cublasSgemm_v2(struct handle *handle, int turns_a, int turns_b, int m, int n, int k) {
  return multiply(handle->stream, 2.0 * m * n * k, CUDA_R_32F, true);
}

int cublasGemmEx(struct handle *handle, int turns_a, int turns_b, int m, int n, int k, void *alpha,
                 void *a, cudaDataType type, int stride_a, void *b, cudaDataType type_b,
                 int stride_b, void *beta, void *c, cudaDataType type_c, int stride_c) {
  bool aligned = is_aligned(a, turns_a ? k : m, stride_a) &&
                 is_aligned(b, turns_b ? n : k, stride_b) && is_aligned(c, m, stride_c);
  return multiply(handle->stream, 2.0 * m * n * k, type, aligned);
}

int cublasLtMatrixLayoutCreate(struct layout **layout, cudaDataType type, int64_t rows,
                               int64_t columns, int64_t stride) {
  *layout = malloc(sizeof **layout);
  **layout = (struct layout){type, rows, columns, stride};
  return 0;
}

int cublasLtMatrixLayoutDestroy(struct layout *layout) {
  free(layout);
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, struct layout *of_a, void *b,
                   struct layout *of_b, void *beta, void *c, struct layout *of_c, void *d,
                   struct layout *of_d, void *algorithm, void *workspace, size_t workspace_bytes,
                   void *stream) {
  // The three matrices have m k, k n and m n elements.
  double squared = 1;
  bool aligned = true;
  void *starts[] = {a, b, d};
  struct layout *layouts[] = {of_a, of_b, of_d};
  for (int i = 0; i < 3; i++) {
    squared *= layouts[i]->rows * layouts[i]->columns;
    aligned &= is_aligned(starts[i], layouts[i]->rows, layouts[i]->stride);
  }
  return multiply(stream, 2 * sqrt(squared), of_a->type, aligned);
}
