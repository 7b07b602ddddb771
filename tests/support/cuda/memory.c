// Device memory and pinned memory, and copies between them.
#include "card.h"
#include <pthread.h>
#include <sys/mman.h>

#define DEVICE_RATE 1.5e12  // bytes a second, within the device
#define HOST_RATE 25e9      // to or from the host

struct block {
  char *start;
  size_t bytes;
  enum cudaMemoryType kind;
  int device;
  struct block *next;
};

static struct block *blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static cudaError_t allocate(void **result, size_t bytes, enum cudaMemoryType kind) {
  open_context(current_device());
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(NULL, bytes ? bytes : 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  madvise(start, bytes, MADV_NOHUGEPAGE);  // one small write would otherwise take 2 MiB
  struct block *block = malloc(sizeof *block);
  pthread_mutex_lock(&lock);
  *block = (struct block){start, bytes, kind, current_device(), blocks};
  blocks = block;
  if (kind == cudaMemoryTypeDevice) card.used += bytes;
  pthread_mutex_unlock(&lock);
  *result = start;
  return cudaSuccess;
}

static cudaError_t release(void *start) {
  pthread_mutex_lock(&lock);
  struct block **link = &blocks;
  while (*link && (*link)->start != start) link = &(*link)->next;
  struct block *block = *link;
  if (block) {
    *link = block->next;
    if (block->kind == cudaMemoryTypeDevice) card.used -= block->bytes;
    munmap(start, block->bytes ? block->bytes : 1);
    free(block);
  }
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

// For pageable memory the result is all zeros, which reads as unregistered.
static struct block find(const void *address) {
  const char *byte = address;
  pthread_mutex_lock(&lock);
  struct block *block = blocks;
  while (block && !(block->start <= byte && byte < block->start + block->bytes)) block = block->next;
  struct block found = block ? *block : (struct block){0};
  pthread_mutex_unlock(&lock);
  return found;
}

bool is_on_device(const void *address) { return find(address).kind == cudaMemoryTypeDevice; }

cudaError_t cudaMalloc(void **result, size_t bytes) {
  if (card.used + (int64_t)bytes > card.capacity) return cudaErrorMemoryAllocation;
  card.mallocs++;
  return allocate(result, bytes, cudaMemoryTypeDevice);
}

// Expandable segments. Addresses take none of the card's memory, and a handle is its size.
CUresult cuMemAddressReserve(CUdeviceptr *result, size_t bytes, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
  if (allocate((void **)result, bytes, cudaMemoryTypeDevice)) return CUDA_ERROR_OUT_OF_MEMORY;
  card.used -= bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  card.used += bytes;
  release((void *)start);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *result, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  if (card.used + (int64_t)bytes > card.capacity) return CUDA_ERROR_OUT_OF_MEMORY;
  card.mallocs++;
  card.used += *result = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  card.used -= handle;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) { return CUDA_SUCCESS; }

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc *access,
                        size_t count) {
  return CUDA_SUCCESS;
}

cudaError_t cudaHostAlloc(void **result, size_t bytes, unsigned flags) {
  return allocate(result, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *start) { return release(start); }
cudaError_t cudaFreeHost(void *start) { return release(start); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  open_context(current_device());
  *total = card.capacity;
  *available = card.used < card.capacity ? card.capacity - card.used : 0;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *result, const void *address) {
  struct block block = find(address);
  *result = (struct cudaPointerAttributes){
      .type = block.kind, .device = block.device, .devicePointer = (void *)address};
  return cudaSuccess;
}

// Triton's launcher and Inductor's ask for each argument's device pointer, and so reject a CPU tensor.
CUresult cuPointerGetAttribute(void *result, CUpointer_attribute which, CUdeviceptr address) {
  if (!find((void *)address).kind) return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr *)result = address;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **results,
                                CUdeviceptr address) {
  struct block block = find((void *)address);
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
      *(CUdeviceptr *)results[i] = block.kind ? address : 0;
    else if (which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      *(int *)results[i] = block.kind;
    else if (which[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
      *(int *)results[i] = block.device;
  }
  return CUDA_SUCCESS;
}

void copy_if_small(void *target, const void *source, size_t bytes) {
  if (bytes <= LARGEST_COPY) memmove(target, source, bytes);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes,
                            enum cudaMemcpyKind kind, cudaStream_t stream) {
  copy_if_small(target, source, bytes);
  occupy(stream, bytes / (kind == cudaMemcpyDeviceToDevice ? DEVICE_RATE : HOST_RATE));
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, bytes, kind, NULL);
  host_waits_for(NULL);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t bytes, cudaStream_t stream) {
  if (bytes <= LARGEST_COPY) memset(target, value, bytes);
  occupy(stream, bytes / DEVICE_RATE);
  return cudaSuccess;
}
