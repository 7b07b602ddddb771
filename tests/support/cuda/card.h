// One node of eight H100s on which kernels launch and do nothing. Device memory is host memory.
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DEVICES 8
#define CUDA_13 13000

// Larger copies are skipped. Pages that nothing writes take no memory, so full-size models fit.
#define LARGEST_COPY (1 << 20)

// Python reads and sets these; `card.py` declares the same fields.
struct card {
  int64_t capacity;           // bytes that cudaMalloc may hand out
  int64_t used;               // of those
  int64_t mallocs;            // calls of cudaMalloc
  int64_t modules;            // compiled kernels that were loaded
  int64_t contexts;           // a bit for each device that has one
  int64_t gathered_bytes;     // the outputs of all-gathers
  int64_t reduced_bytes;      // the inputs of reduce-scatters
  double flops;               // of matrix products
  double unaligned_flops;     // of those in 16 bits that tensor cores cannot run at full speed
  double link_rate;           // bytes a second
  double thread_seconds;      // that each thread adds to its kernel
  void (*on_wait)(void);      // the host waits until the device has nothing left to do
};
extern struct card card;

// device.c
int current_device(void);
void open_context(int device);
int attribute(int which);

// memory.c
bool is_on_device(const void *address);
void copy_if_small(void *target, const void *source, size_t bytes);

// streams.c
void occupy(void *stream, double seconds);
void host_waits_for(void *stream);
