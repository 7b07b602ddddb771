// What the runtime and the driver say about the devices, and which of them have a context.
#include "card.h"
#include <dlfcn.h>
#include <stdio.h>

struct card card = {.capacity = 79LL << 30, .link_rate = 300e9, .thread_seconds = 1e-11};

static __thread int device;

int current_device(void) { return device; }

void open_context(int index) { card.contexts |= 1 << index; }

// The runtime and the driver number these alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 64 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
  *properties = (struct cudaDeviceProp){
      .name = "Stand-in for an H100",
      .uuid = {{index + 1}},
      .totalGlobalMem = card.capacity,
      .unifiedAddressing = 1,
      .major = attribute(cudaDevAttrComputeCapabilityMajor),
      .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
      .warpSize = attribute(cudaDevAttrWarpSize),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
  };
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// Since CUDA 12, choosing a device makes its context.
cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= DEVICES) return cudaErrorInvalidDevice;
  open_context(device = index);
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = card.contexts >> index & 1;
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int index) {
  snprintf(text, length, "0000:%02x:00.0", index + 1);
  return cudaSuccess;
}

#define ANSWER(result, value) { *(result) = (value); return 0; }

cudaError_t cudaGetDevice(int *index) ANSWER(index, device)
cudaError_t cudaGetDeviceCount(int *count) ANSWER(count, DEVICES)
cudaError_t cudaDriverGetVersion(int *version) ANSWER(version, CUDA_13)
cudaError_t cudaRuntimeGetVersion(int *version) ANSWER(version, CUDA_13)
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int index)
    ANSWER(value, attribute(which))
CUresult cuDeviceGet(CUdevice *handle, int index) ANSWER(handle, index)
CUresult cuDeviceGetCount(int *count) ANSWER(count, DEVICES)
CUresult cuDriverGetVersion(int *version) ANSWER(version, CUDA_13)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice index)
    ANSWER(value, attribute(which))
CUresult cuCtxGetDevice(CUdevice *index) ANSWER(index, device)
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, (CUcontext)&card)

const char *cudaGetErrorName(cudaError_t error) { return "cudaErrorOfTheStandIn"; }
const char *cudaGetErrorString(cudaError_t error) { return "an error of the stand-in"; }
CUresult cuGetErrorString(CUresult error, const char **text) ANSWER(text, cudaGetErrorString(0))

// torch looks up driver functions by name. This library has all of them, and is preloaded.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
