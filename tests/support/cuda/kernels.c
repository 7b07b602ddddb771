// Loading and launching kernels: torch's own through the runtime, and Triton's through the driver.
#include "card.h"

#define LAUNCH_SECONDS 2e-6

static int launch(dim3 grid, dim3 block, void *stream) {
  double threads = (double)grid.x * grid.y * grid.z * block.x * block.y * block.z;
  occupy(stream, LAUNCH_SECONDS + threads * card.thread_seconds);
  return 0;
}

// nvcc compiles `kernel<<<...>>>()` to a push, a pop and a launch.
static __thread struct {
  dim3 grid, block;
  size_t shared;
  void *stream;
} pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pushed = (typeof(pushed)){grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
  return 0;
}

void *__cudaRegisterFatBinary(void *binary) { return binary; }

int __cudaGetKernel(void **kernel, void *function) {
  *kernel = function;
  return 0;
}

int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **args, size_t shared,
                       void *stream) {
  return launch(grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **args, size_t shared,
                             cudaStream_t stream) {
  return launch(grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **args) {
  return launch(config->gridDim, config->blockDim, config->stream);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream,
                        void **args, void **extra) {
  return launch((dim3){x, y, z}, (dim3){block_x, block_y, block_z}, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **args,
                          void **extra) {
  dim3 grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
  dim3 block = {config->blockDimX, config->blockDimY, config->blockDimZ};
  return launch(grid, block, config->hStream);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  card.modules++;
  *module = (CUmodule)&card;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *file) { return cuModuleLoadData(module, file); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

// Every kernel is light, so that none is refused or compiled again for its registers.
#define REGISTERS 32

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? attribute(cudaDevAttrMaxThreadsPerBlock)
           : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? REGISTERS
                                                            : 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *result, const void *function) {
  int version = 10 * attribute(cudaDevAttrComputeCapabilityMajor);
  *result = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .numRegs = REGISTERS,
      .ptxVersion = version,
      .binaryVersion = version,
  };
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
  *blocks = attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / threads;
  return cudaSuccess;
}
