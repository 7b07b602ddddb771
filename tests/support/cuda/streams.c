// Streams and events. All work is done at once, and an invented clock says when it would have ended.
//
// The clock does not depend on the host, so fsdpc measures the same costs and makes the same plan
// in every run. Its times are no forecast.
#include "card.h"

struct moment {
  double seconds;
};

struct event {
  struct moment moment;
  int64_t launches;  // on all streams, before it was recorded
};

// Waiting for an event with this much work queued behind it leaves the device busy. fsdpc does
// that by design, to read an earlier step's times and to limit its jobs in flight.
#define ENOUGH_WORK 16
static int64_t launches;

// The host learns that a time has come only by waiting for it.
static struct moment host, latest, default_stream;

static struct moment *clock_of(void *stream) {
  bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? &default_stream : stream;
}

static void advance(struct moment *clock, const struct moment *other) {
  if (clock->seconds < other->seconds) *clock = *other;
}

void occupy(void *stream, double seconds) {
  struct moment *clock = clock_of(stream);
  open_context(current_device());
  advance(clock, &host);
  clock->seconds += seconds;
  launches += seconds > 0;
  advance(&latest, clock);
}

void host_waits_for(void *stream) {
  advance(&host, clock_of(stream));
  if (card.on_wait) card.on_wait();
}

static cudaError_t create(void *result) {
  open_context(current_device());
  *(void **)result = calloc(1, sizeof(struct event));  // a stream uses only the first field
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return create(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return create(stream);
}
cudaError_t cudaEventCreate(cudaEvent_t *event) { return create(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return create(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  occupy(stream, 0);
  *(struct event *)event = (struct event){*clock_of(stream), launches};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1e3 * (((struct moment *)end)->seconds - ((struct moment *)start)->seconds);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  advance(clock_of(stream), (struct moment *)event);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  host_waits_for(stream);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  struct event *recorded = (struct event *)event;
  advance(&host, &recorded->moment);
  if (launches - recorded->launches < ENOUGH_WORK) host_waits_for(event);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  open_context(current_device());
  host_waits_for(&latest);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}
